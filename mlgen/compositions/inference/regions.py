"""Dividing an image that has many points into overlapping regions."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from mlgen.compositions.primitives.elements import MAX_POINTS, Elements

SEAM = 0.1  # of the top radius: how far two regions may disagree on one thing's root
EVERYWHERE = (-math.inf, -math.inf, math.inf, math.inf)


class Piece(NamedTuple):
    """Some images in a row, or one region of an image."""

    images: slice
    points: Elements  # the copies of an image are in consecutive rows
    core: tuple[float, ...] = EVERYWHERE  # the box whose results count; the cores tile the plane

    def holds(self, xy: Tensor, slack: float = 0) -> Tensor:
        return _within(xy, _grown(self.core, slack))


def pieces_of(points: Elements, copies: int, reach: float) -> Iterator[Piece]:
    """A region has the points up to ``reach`` from its core, so that things in that are whole."""
    if points.width <= MAX_POINTS:
        start = 0
        for some in points.batches(copies):
            yield Piece(slice(start, start := start + len(some) // copies), some)
        return
    for image in range(len(points) // copies):
        for core, own in _regions(points[image * copies : (image + 1) * copies], EVERYWHERE, reach):
            yield Piece(slice(image, image + 1), own, core)


def _regions(
    points: Elements, core: tuple[float, ...], reach: float
) -> Iterator[tuple[tuple[float, ...], Elements]]:
    """Halve the core at its median point, until its surroundings have few enough."""
    inner = points.centres[points.present & _within(points.centres, core)]
    if not len(inner) and core != EVERYWHERE:
        return
    sides = inner.amax(0) - inner.amin(0) if len(inner) else torch.zeros(2)
    rim = min(reach, float(sides.max()))  # less, where the points are too dense
    own = _kept(points, points.present & _within(points.centres, _grown(core, rim)))
    axis = int(sides.argmax())
    if own.width <= MAX_POINTS or not sides.any():
        yield core, Elements(*(value[:, :MAX_POINTS] for value in vars(own).values()))
        return
    cut = float(inner[:, axis].quantile(0.5).clamp(min=inner[:, axis].min() + sides[axis] / 4))
    for side in (axis + 2, axis):
        yield from _regions(own, (*core[:side], cut, *core[side + 1 :]), reach)


def _grown(box: tuple[float, ...], rim: float) -> list[float]:
    return [edge + sign * rim for edge, sign in zip(box, (-1, -1, 1, 1), strict=True)]


def _within(xy: Tensor, box: tuple[float, ...] | list[float]) -> Tensor:
    x, y = xy.unbind(-1)
    return (x >= box[0]) & (y >= box[1]) & (x < box[2]) & (y < box[3])


def _kept(points: Elements, keep: Tensor) -> Elements:
    return Elements.of_points(
        keep.nonzero()[:, 0], len(keep), points.centres[keep], points.evidence[keep]
    )
