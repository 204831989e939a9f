"""Sections 4.1, 4.7 and 4.8: how well each kind of model tells a part from natural patches."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor
from tqdm import tqdm

from mlgen.core.errors import InputError
from mlgen.core.images.patches import as_patches
from mlgen.core.seeds import seeded
from mlgen.data.faces.parts import Crops
from mlgen.data.windows import RandomWindows
from mlgen.experiments.gaussian_mixture import TiedGaussians
from mlgen.experiments.roc_curves import FALSE_ALARMS, Curve, folds_by_person, outscored
from mlgen.experiments.study import PAPER_BACKGROUNDS, Findings, Fitted, Study
from mlgen.reporting.figures import panels
from mlgen.templates.backgrounds.simple import Background, Recorded, draw_for_fitting
from mlgen.templates.models.principal import PrincipalTemplates

# All are reported, so that the baseline is seen at its best. Templates come from the middle one.
SHRINKAGES = (0.1, 0.5, 0.9)
MAX_PIXELS = 4096  # the Gaussian mixture has a full covariance


@dataclass
class Roc(Study):
    """Cross-validation by person, or training on ``crops`` and testing on ``test_crops``."""

    crops: Crops
    test_crops: Crops | None
    negatives: RandomWindows
    folds: int

    def __post_init__(self) -> None:
        tested = self.test_crops or self.crops
        for face in tested.faces:
            if face.person is None:
                raise InputError(f"{face.source} has no subject; experiment=roc splits by it")
        self.people = np.array([face.person for face in tested.faces])
        count = len(set(self.people))
        if self.test_crops is None and not 2 <= self.folds <= count:
            raise InputError(
                f"study.folds={self.folds}: give from 2 to {count}, the people's count"
            )
        if self.test_crops is not None:
            images = {face.image.resolve() for face in self.crops.faces}
            if any(face.image.resolve() in images for face in self.test_crops.faces):
                raise InputError("study.test_root shares faces with data.root; name another set")
        if self.crops.patches[0].numel() > MAX_PIXELS:
            raise InputError(f"experiment=roc takes at most {MAX_PIXELS} pixels; lower data.size")

    @torch.no_grad()
    def examine(self, fitted: Fitted) -> Findings:
        seed, photographs = fitted.options.seed, self.negatives.photographs.numpy()
        contest = Contest(fitted, self.crops.patches.shape[1:], self.negatives.patches)
        counts, people = defaultdict(list), []
        splits = list(self._splits(seed))
        for training, test, tested in tqdm(splits, "folds", leave=False, disable=None):
            people.append(tested)
            for name, scores in contest.scores(training, test):
                positives, negatives = np.split(scores.cpu().numpy(), [len(test)])
                counts[name].append(outscored(positives, negatives, photographs))
        tested = np.concatenate(people)
        curves = {k: Curve(np.concatenate(v), tested, photographs) for k, v in counts.items()}
        results = {name: curve.summary(seed) for name, curve in curves.items()}
        metrics = {"roc": results, "folds": len(splits), "n_people": len(set(self.people))}
        metrics |= {"n_positives": len(self.people), "n_negatives": len(photographs)}
        return Findings(_table(results), metrics, _figure(curves))

    def _splits(self, seed: int) -> Iterator[tuple[Tensor, Tensor, np.ndarray]]:
        """Training patches, test patches, and the people in the test."""
        if self.test_crops is not None:
            yield self.crops.patches, self.test_crops.patches, self.people
            return
        folds = folds_by_person(self.people, self.folds, seed)
        for held in (folds == fold for fold in range(self.folds)):
            yield self.crops.patches[~held], self.crops.patches[held], self.people[held]


class Contest:
    """Every method, with what the folds can share: background patches, and their Gaussians."""

    def __init__(self, fitted: Fitted, shape: torch.Size, negatives: Tensor) -> None:
        self.fitted, self.negatives, self.seed = fitted, negatives, fitted.options.seed
        draw = partial(draw_for_fitting, shape=(1, shape[1], shape[2]))
        drawn = {
            k: draw(v, generator=seeded(self.seed)).patches for k, v in fitted.backgrounds.items()
        }
        self.backgrounds: dict[str, Background] = {name: Recorded(drawn[name]) for name in drawn}
        self.backgrounds["iid"] = fitted.backgrounds["iid"]
        self.nulls = {s: TiedGaussians.fit(drawn["clutter"], 1, s, self.seed) for s in SHRINKAGES}
        self.null_scores = {s: null.log_density(negatives) for s, null in self.nulls.items()}

    def scores(self, training: Tensor, test: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Each method's name, and its scores for the test patches and then the negatives."""
        fitted, patches = self.fitted, as_patches(training)
        everything, natural = torch.cat([test, self.negatives]), self.backgrounds["natural"]
        count = len(fitted.model.templates)
        for name in PAPER_BACKGROUNDS:
            yield name, fitted.refit(patches, self.backgrounds[name])(everything)

        principal = PrincipalTemplates(count, training.shape[2:], 1, fitted.model.one_sided)
        principal.fit_(patches, natural, self.seed, fitted.options.device)
        yield "pca", principal(everything)

        mixtures = {s: TiedGaussians.fit(training, count, s, self.seed) for s in SHRINKAGES}
        for shrinkage, mixture in mixtures.items():
            null = torch.cat([self.nulls[shrinkage].log_density(test), self.null_scores[shrinkage]])
            yield f"gmm_shrunk_{shrinkage}", mixture.log_density(everything) - null

        start = mixtures[SHRINKAGES[1]].means.view(count, *training.shape[1:])
        yield "gmm_means", fitted.refit(patches, natural, start=start, schedule="fixed")(everything)
        yield "gmm_start", fitted.refit(patches, natural, start=start)(everything)


def _table(results: dict[str, Any]) -> str:
    lines = [f"{'':<16}{'AUC (95%)':<26}missed at {FALSE_ALARMS:.0%} false alarms (95%)"]
    for name, result in results.items():
        auc, missed = (
            "{:.{n}f} ({:.{n}f}-{:.{n}f})".format(result[key], *result[f"{key}_interval"], n=digits)
            for key, digits in (("auc", 4), ("miss_rate", 3))
        )
        lines.append(f"{name:<16}{auc:<26}{missed}")
    return "\n".join(lines)


def _figure(curves: dict[str, Curve]) -> Figure:
    groups = {
        "Backgrounds": PAPER_BACKGROUNDS,
        "Other models": ("natural", "pca", *(f"gmm_shrunk_{s}" for s in SHRINKAGES)),
        "Other training": ("natural", "gmm_means", "gmm_start"),
    }
    figure, axes = panels(3, 3, (3.7, 3.6))
    rates = np.geomspace(2e-4, 1, 300)
    for axis, (title, names) in zip(axes, groups.items(), strict=True):
        for name in names:
            detected = (curves[name].false_alarms() <= rates[:, None]).mean(1)
            axis.semilogx(rates, detected, f"C{list(curves).index(name)}", label=name)
        axis.axvline(FALSE_ALARMS, color="0.8", zorder=0)
        axis.set(title=title, xlabel="false-alarm rate", ylabel="detection rate", ylim=(0, 1.02))
        axis.legend(loc="lower right", fontsize=9)
    return figure
