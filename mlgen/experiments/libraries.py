"""What is measured of a learned library: on letters, on digits and on animal heads."""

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
from mlgen.core.images.patches import Patches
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
        features, baselines = library(self.images).cpu().numpy(), _hogs(self.images)
        metrics, lines = {}, []
        for count in LABELS_A_CLASS:
            pooled = metrics[f"pooled_accuracy_{count}"] = self._accuracy(features, count)
            best = max(self._accuracy(baseline, count) for baseline in baselines)
            metrics[f"hog_accuracy_{count}"] = best
            lines.append(f"Labels a class: {count}. Pooled features {pooled:.3f}, HOG {best:.3f}.")
        return Findings("\n".join(lines), metrics)

    def _accuracy(self, features: np.ndarray, count: int) -> float:
        """On all the images that were not labelled, as a mean over draws of the labelled ones."""
        random, scores = seeded_numpy(0), []
        classes = [np.flatnonzero(self.labels == label) for label in np.unique(self.labels)]
        for _ in range(LABEL_DRAWS):
            known = np.concatenate([random.choice(rows, count, replace=False) for rows in classes])
            svm = LinearSVC(random_state=0).fit(features[known], self.labels[known])
            guesses = svm.predict(features)
            scores.append(float(np.delete(guesses == self.labels, known).mean()))
        return mean(scores)


@dataclass
class Animals(LibraryStudy):
    """The library sees only the cats; its features then have to tell all the classes apart."""

    least = FOLDS  # images in a class
    everyone: Patches
    labels: np.ndarray

    def examine(self, library: CompositionLibrary) -> Findings:
        pooled = self._accuracy(library(self.everyone).cpu().numpy())
        best = max(map(self._accuracy, _hogs(self.everyone)))
        summary = f"{len(set(self.labels))} classes, {FOLDS} folds: "
        summary += f"pooled features {pooled:.3f}, HOG {best:.3f}."
        return Findings(summary, {"pooled_accuracy": pooled, "hog_accuracy": best})

    def _accuracy(self, features: np.ndarray) -> float:
        folds = StratifiedKFold(FOLDS, shuffle=True, random_state=0)
        scores = cross_val_score(LinearSVC(random_state=0), features, self.labels, cv=folds)
        return float(scores.mean())


def _top_models(parses: list[Parse], repaired: bool) -> Tensor:
    """-1 stands for none."""
    trees = [parse.trees[0] if parse.trees else None for parse in parses]
    models = [-1 if t is None else t.root.type if repaired else t.bottom_up for t in trees]
    return torch.tensor(models)


def _share(right: Tensor) -> float:
    return float(right.double().mean())


def _hogs(images: Patches) -> list[np.ndarray]:
    pixels = images.stack()[:, 0].double().numpy()
    sides = sorted({max(2, min(images.smallest) // cells) for cells in HOG_CELLS})
    return [np.stack([hog(image, 9, (side, side), (2, 2)) for image in pixels]) for side in sides]
