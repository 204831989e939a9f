"""Miss rates on crops, at 1% false alarms."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch
from skimage.feature import hog
from sklearn.svm import LinearSVC
from torch import Tensor

from comparisons.tasks import Split
from mlgen.core.images.patches import Size
from mlgen.core.images.resizing import resize
from mlgen.core.seeds import seeded
from mlgen.data.windows import random_windows
from mlgen.experiments.roc_curves import FALSE_ALARMS
from mlgen.templates.backgrounds.photographic import Clutter, Natural
from mlgen.templates.backgrounds.photographs import Photographs
from mlgen.templates.backgrounds.simple import Background, DrawnOnce
from mlgen.templates.fitting.em import EM
from mlgen.templates.fitting.fit import fit
from mlgen.templates.fitting.options import FitOptions
from mlgen.templates.models.detector import Detector
from mlgen.templates.models.mixture import TemplateMixture

Scores = Callable[[Tensor], np.ndarray]


class Methods:
    """Each way to turn crops of one size into scores. Only HOG is given negatives."""

    def __init__(
        self, size: Size, background: Photographs, negatives: Photographs, count: int = 4740
    ) -> None:
        self.size, self.photographs = size, background
        self.natural, self.clutter = DrawnOnce(Natural(background)), DrawnOnce(Clutter(background))
        self.training_negatives = random_windows(background, size, count, seeded(0, 1)).patches
        self.negatives = random_windows(negatives, size, count, seeded(0, 2)).patches
        self.hog = cache(_hog)  # tensors hash by identity

    def train(self, crops: Tensor) -> dict[str, Scores]:
        resolution = (blank := Detector(size=self.size)).extractor.pixels(blank.size)
        published = partial(TemplateMixture, 8, self.size, one_sided=False)
        return {
            "correlation": _fit(published(), crops, self.natural, "distinct"),
            "correlation, exact": _fit(published(), crops, self.clutter, "exact"),
            "detector, plain EM": _fit(Detector(size=self.size), crops, self.clutter, "exact"),
            "detector": self._detector(crops),
            "HOG": self._svm(crops, self.size),
            # At the detector's own resolution, in case 5 px cells do not suit the crops' size.
            "HOG, resized": self._svm(crops, resolution),
        }

    def miss_rates(self, splits: list[Split]) -> dict[str, np.ndarray]:
        """For each method, (splits, 2): against photographs' windows, and the hard negatives."""
        trained, rates = cache(self.train), dict[str, list[list[float]]]()
        for split in splits:
            for name, scores in trained(split.training).items():
                found = scores(split.test)
                cuts = (
                    np.quantile(scores(n), 1 - FALSE_ALARMS) for n in (self.negatives, split.others)
                )
                rates.setdefault(name, []).append([float((found <= cut).mean()) for cut in cuts])
        return {name: np.array(rows) for name, rows in rates.items()}

    def _detector(self, crops: Tensor) -> Scores:
        fit(model := Detector(), crops, Clutter(self.photographs))
        model.requires_grad_(False)
        return cache(lambda patches: model(patches).numpy())

    def _svm(self, crops: Tensor, size: Size) -> Scores:
        rows = [self.hog(patches, size) for patches in (self.training_negatives, crops)]
        labels = np.repeat([0, 1], list(map(len, rows)))
        svm = LinearSVC(C=0.1, random_state=0).fit(np.concatenate(rows), labels)
        return lambda patches: svm.decision_function(self.hog(patches, size))


def _fit(model: TemplateMixture, crops: Tensor, background: Background, schedule: str) -> Scores:
    EM(model, crops, background, FitOptions(schedule=schedule)).finish(calibrate=False)
    model.requires_grad_(False)
    return cache(lambda patches: model(patches).numpy())


def _hog(patches: Tensor, size: Size) -> np.ndarray:
    images = resize(patches.to(torch.float32), size)[:, 0].numpy()
    return np.stack([hog(image, 9, (5, 5), (2, 2)) for image in images])
