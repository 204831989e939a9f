"""Labelled boxes, and how well found ones match them. Coordinates are pixel edges."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mlgen.core.errors import InputError

HIT = 0.5  # the intersection over union at which a box counts as found
DEFAULT_LABEL = "thing"


@dataclass(frozen=True)
class Boxes:
    """Boxes in named images.

    Attributes:
        corners: (n, 4) left, top, right and bottom. The image's top left corner is (0, 0).
        images: each annotated image, also if it has no box, with its (height, width) if known.
        lists_empty: whether the format lists the images that have no box, as COCO does.
    """

    names: Sequence[str]
    labels: Sequence[str]
    corners: Tensor
    images: Mapping[str, tuple[int, int] | None]
    lists_empty: bool = False

    def __len__(self) -> int:
        return len(self.names)

    def by_image(self, names: Sequence[str]) -> dict[int, tuple[str, list[int]]]:
        """For each annotated one of these images, by index: its name here, and its boxes' rows."""
        index, rows = NameIndex(names), defaultdict(list)
        for row, name in enumerate(self.names):
            rows[name].append(row)
        matched: dict[int, tuple[str, list[int]]] = {}
        for name in self.images:
            found = index.find(name)
            if not found and not rows[name]:
                continue
            if len(found) != 1 or found[0] in matched:
                trouble = "is not among the images" if not found else "could be more than one image"
                raise InputError(
                    f"the `boxes` name {name}, which {trouble}; check its name, and `patches`"
                )
            matched[found[0]] = name, rows[name]
        return dict(sorted(matched.items()))

    def check_size(self, name: str, rows: list[int], size: Sequence[int]) -> None:
        (height, width), corners = size, self.corners[rows]
        if self.images[name] not in (None, (height, width)):
            raise InputError(
                f"{name} is {height}x{width}, but its boxes were drawn on an image of "
                f"{'x'.join(map(str, self.images[name] or ()))}; annotate the image as it is now"
            )
        if (corners[:, 2:] <= 0).any() or (corners[:, :2] >= torch.tensor([width, height])).any():
            raise InputError(f"a box lies outside {name} ({height}x{width}); give pixels, x first")


class NameIndex:
    """Annotation tools write a path from another root, a bare name, or another ending."""

    def __init__(self, names: Sequence[str]) -> None:
        self.exact = {name: [index] for index, name in enumerate(names)}
        self.endings: dict[str, list[int]] = defaultdict(list)
        for index, name in enumerate(names):
            for key in _keys(name):
                self.endings[key].append(index)

    def find(self, name: str) -> list[int]:
        """The names that share the longest ending with this one."""
        return self.exact.get(name) or next(filter(None, map(self.endings.get, _keys(name))), [])


def _keys(name: str) -> list[str]:
    """The name's endings, longest first, each with and without its suffix."""
    parts = unicodedata.normalize("NFC", name).replace("\\", "/").casefold().split("/")
    whole = ["/".join(parts[start:]) for start in range(len(parts))]
    return list(dict.fromkeys(k for key in whole for k in (key, os.path.splitext(key)[0])))  # noqa: PTH122


def overlaps(first: Tensor, second: Tensor) -> Tensor:
    """(n, m) intersections over unions."""
    sides = first[:, None, 2:].minimum(second[:, 2:]) - first[:, None, :2].maximum(second[:, :2])
    shared = sides.clamp(min=0).prod(2)
    return shared / (areas(first)[:, None] + areas(second) - shared).clamp(min=1e-12)


def areas(corners: Tensor) -> Tensor:
    return (corners[:, 2:] - corners[:, :2]).prod(1)


def assign(found: Tensor, truth: Tensor) -> Tensor:
    """(n,) the true box that each found one hits, or -1. As in COCO, the best choose first."""
    taken, free = torch.full((len(found),), -1), np.ones(len(truth), bool)
    for start in range(0, len(found) if len(truth) else 0, 1024):
        table = overlaps(found[start : start + 1024].double(), truth.double()).numpy()
        for row in np.flatnonzero(table.max(1) >= HIT):
            if (own := table[row] * free).max() >= HIT:
                taken[start + row], free[own.argmax()] = int(own.argmax()), False
    return taken


class Ranking:
    """One class's found boxes, over all images.

    Args:
        weights: how many boxes each stands for, where only some of an image was scanned.
    """

    def __init__(
        self, scores: Tensor, hits: Tensor, n_true: float, weights: Tensor | None = None
    ) -> None:
        self.scores, order = scores.double().sort(descending=True, stable=True)
        self.weights = torch.ones_like(self.scores) if weights is None else weights.double()[order]
        self.hits, self.n_true = hits[order], n_true
        found = (self.hits * self.weights).cumsum(0)
        self.precision, self.recall = found / self.weights.cumsum(0), found / max(n_true, 1e-12)

    def average_precision(self) -> float:
        """COCO's: the mean, over 101 recalls, of the best precision at that recall or more."""
        best = torch.cat([self.precision, self.precision.new_zeros(1)]).flip(0).cummax(0)[0].flip(0)
        return float(best[torch.searchsorted(self.recall, torch.arange(101).double() / 100)].mean())

    def best_f1(self) -> float:
        f1 = 2 * self.precision * self.recall / (self.precision + self.recall).clamp(min=1e-12)
        return float(f1.max()) if len(f1) else 0.0

    def summary(self, threshold: float) -> dict[str, float]:
        above = self.weights * (self.scores > threshold)
        count, right = float(above.sum()), float(above[self.hits].sum())
        return {
            "ap50": self.average_precision(),
            "precision": right / count if count else 0.0,
            "recall": right / max(self.n_true, 1e-12),
            "f1": 2 * right / max(count + self.n_true, 1e-12),
            "best_f1": self.best_f1(),
        }
