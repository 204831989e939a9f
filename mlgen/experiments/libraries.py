"""What is measured of a learned library: on letters, on digits and on animal heads."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean

import numpy as np
import torch
from skimage.feature import hog
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.svm import LinearSVC
from torch import Tensor

from mlgen.compositions.inference.parses import Parse
from mlgen.compositions.library import CompositionLibrary
from mlgen.core.images.forms import Reader
from mlgen.core.images.patches import Patches, as_patches
from mlgen.core.seeds import seeded_numpy
from mlgen.data.letters import LETTERS, render_letters
from mlgen.experiments.study import Findings

JITTERED_ALPHABETS = 20
LABELS_A_CLASS = (1, 5, 10)
LABEL_DRAWS = 10
FOLDS = 5
HOG_CELLS = (4, 6, 7, 10)  # along a side; HOG is given its best


@dataclass
class LibraryStudy:
    """Images, with nothing to measure beyond the fit. Each study adds its own ``examine``."""

    images: Patches

    def examine(self, library: CompositionLibrary) -> Findings:
        return Findings()


@dataclass
class Letters(LibraryStudy):
    font: str
    seed: int

    def examine(self, library: CompositionLibrary) -> Findings:
        side, seeds = self.images.smallest[0], range(JITTERED_ALPHABETS)
        alphabets = [render_letters(self.font, side, len(seeds) * self.seed + n) for n in seeds]
        clean, fresh = library.parse(self.images), library.parse(torch.cat(alphabets))
        truth = torch.arange(len(LETTERS)).repeat(len(alphabets))
        asked, known = (torch.stack([p.features for p in each]) for each in (fresh, clean))
        metrics = {"pooled_accuracy": _share(torch.cdist(asked, known).argmin(1) == truth)}
        for name, repaired in (("bottom_up", False), ("top_model", True)):
            own, found = _top_models(clean, repaired), _top_models(fresh, repaired)
            right = (found == own[truth]) & (found >= 0)
            sharers = (own[:, None] == own).sum(1)
            metrics[f"{name}_accuracy"] = _share(right)
            metrics[f"{name}_naming"] = _share(right / sharers[truth])

        users = {model: "" for model in own.tolist() if model >= 0}
        for letter, model in zip(LETTERS, own.tolist(), strict=True):
            if model >= 0:
                users[model] += letter
        shared = [letters for letters in users.values() if len(letters) > 1]
        counts = {"with_top_model": int((own >= 0).sum()), "distinct": len(users), "shared": shared}
        summary = (
            f"{counts['with_top_model']} letters have a top model, and {len(users)} are distinct"
            f"{' (shared: ' + ', '.join(shared) + ')' if shared else ''}.\n"
            f"Jittered letters get their own top model {metrics['top_model_accuracy']:.1%} of the "
            f"time, and {metrics['bottom_up_accuracy']:.1%} without repair. "
            f"Pooled features name {metrics['pooled_accuracy']:.1%}."
        )
        return Findings(summary, metrics | counts)


@dataclass
class Digits(LibraryStudy):
    least = max(LABELS_A_CLASS) + 1  # images in a class
    labels: np.ndarray

    def examine(self, library: CompositionLibrary) -> Findings:
        return _compared(library, self.images, self.labels, LABELS_A_CLASS)


@dataclass
class Animals(LibraryStudy):
    """The library's features have to tell all the classes apart, whichever of them it saw."""

    least = FOLDS  # images in a class
    everyone: Patches
    labels: np.ndarray

    def examine(self, library: CompositionLibrary) -> Findings:
        fewest = np.unique(self.labels, return_counts=True)[1].min()
        counts = [None, *(count for count in LABELS_A_CLASS if count < fewest)]
        return _compared(library, self.everyone, self.labels, counts)


def _compared(
    library: CompositionLibrary, images: Patches, labels: np.ndarray, counts: Sequence[int | None]
) -> Findings:
    """With so many labels a class, or for None by cross-validation."""
    features, lines = library(images).cpu().numpy(), []
    metrics: dict[str, float] = {}
    kinds = {"pooled": [features], "primitives": [features[:, : library.feature_counts[0]]]}
    kinds["hog"] = _hogs(images)
    for count in counts:
        found = {name: max(_accuracy(f, labels, count) for f in own) for name, own in kinds.items()}
        metrics |= {f"{name}_accuracy{f'_{count}' * bool(count)}": v for name, v in found.items()}
        lines.append(
            f"{f'Labels a class: {count}' if count else f'{FOLDS} folds'}. Pooled features "
            "{pooled:.3f}, the primitives' alone {primitives:.3f}, HOG {hog:.3f}.".format(**found)
        )
    return Findings("\n".join(lines), metrics)


def _accuracy(features: np.ndarray, labels: np.ndarray, count: int | None) -> float:
    if count is None:
        folds = StratifiedKFold(FOLDS, shuffle=True, random_state=0)
        return float(cross_val_score(LinearSVC(random_state=0), features, labels, cv=folds).mean())
    random, scores = seeded_numpy(0), []
    classes = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    for _ in range(LABEL_DRAWS):
        known = np.concatenate([random.choice(rows, count, replace=False) for rows in classes])
        guesses = LinearSVC(random_state=0).fit(features[known], labels[known]).predict(features)
        scores.append(float(np.delete(guesses == labels, known).mean()))
    return mean(scores)


def _top_models(parses: list[Parse], repaired: bool) -> Tensor:
    """-1 stands for none."""
    trees = [parse.trees[0] if parse.trees else None for parse in parses]
    models = [-1 if t is None else t.root.type if repaired else t.bottom_up for t in trees]
    return torch.tensor(models)


def _share(right: Tensor) -> float:
    return float(right.double().mean())


def _hogs(images: Patches) -> list[np.ndarray]:
    pixels = as_patches(images, Reader(1)).stack()[:, 0].double().numpy()
    sides = sorted({max(2, min(images.smallest) // cells) for cells in HOG_CELLS})
    return [np.stack([hog(image, 9, (side, side), (2, 2)) for image in pixels]) for side in sides]
