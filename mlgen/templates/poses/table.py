"""The poses that a model mixes over, and their priors. Training and scanning share the table."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, product

import torch
from torch import Tensor

from mlgen.core.errors import InputError, check_range

SCALE_RANGE = (0.25, 4.0)
MAX_WARPS = 1024
Axes = tuple[Sequence[float], ...]  # the scales, the rotations, and (False,) or (False, True)


@dataclass(frozen=True)
class Poses:
    """Every combination of a scale, a rotation and a whole-pixel shift. The default has one pose.

    Args:
        scales: factors by which a template is enlarged.
        rotations: degrees by which it is turned, counter-clockwise as displayed.
        shifts: whether it visits every place in a patch, or only the centre.
        overhang: how many pixels a warped template may reach past each edge of the patch.
        tidy: whether angles that are the same turn, such as -180 and 180, count once, and
            whether, with shifts, a template that is turned on its side lands on whole pixels.
        mirror: whether a template may also be flipped from left to right, before it is turned.
        circle: every angle and small shifts, on the disc that fills a square template. The model
            fills in ``rotations``, more finely for a larger template.
        max_shift: under ``circle`` and for clusters, how far a centre may lie from the patch's, as
            a share of the template's side.
        refine: whether ``match`` and ``align`` look between the grid's steps.
        paper_scales: a larger scale covers more pixels and so weighs more, as in the paper.
            Otherwise all scales are compared on the pixels that the smallest covers.
    """

    scales: Sequence[float] = (1.0,)
    rotations: Sequence[float] = (0.0,)
    shifts: bool = False
    overhang: int = 0
    tidy: bool = True
    mirror: bool = False
    circle: bool = False
    max_shift: float = 0.09
    refine: bool = True
    paper_scales: bool = False

    def __post_init__(self) -> None:
        for key in ("scales", "rotations"):
            values = tuple(float(value) for value in getattr(self, key))
            if not values or len(set(values)) < len(values) or not all(map(math.isfinite, values)):
                raise InputError(f"`{key}={list(values)}`: give distinct, finite numbers")
            object.__setattr__(self, key, values)
        if self.tidy:
            object.__setattr__(self, "rotations", distinct_turns(self.rotations))
        low, high = SCALE_RANGE
        if not all(low <= scale <= high for scale in self.scales):
            raise InputError(f"`scales={list(self.scales)}`: keep them from {low} to {high}")
        if math.prod(map(len, self.axes)) > MAX_WARPS * (1 + 3 * self.circle):
            raise InputError(f"`scales` and `rotations` make over {MAX_WARPS} warps; give fewer")
        if self.overhang < 0 or self.overhang != int(self.overhang):
            raise InputError(f"`overhang={self.overhang}`: give a whole number, 0 or more")
        check_range("max_shift", self.max_shift, 0, 0.25)
        if self.circle and (self.overhang or self.paper_scales):
            raise InputError("`circle` has its own shifts, and no `overhang` or `paper_scales`")
        vars(self).update(shifts=bool(self.shifts or self.circle), mirror=bool(self.mirror))
        vars(self).update(overhang=int(self.overhang))

    @classmethod
    def nose(cls) -> "Poses":
        """The scales and rotations of the paper's section 4.3, with all shifts."""
        return cls(scales=(0.83, 1.0, 1.17), rotations=(-6.7, 0.0, 6.7), shifts=True, overhang=1)

    def with_angles(self, count: int) -> "Poses":
        """A circle with so many steps, unless its rotations were given."""
        if not self.circle or self.rotations != (0,):
            return self
        return replace(self, rotations=[180 - (180 - 360 * n / count) % 360 for n in range(count)])

    @property
    def steps(self) -> tuple[float, float]:
        """The widest gaps between log scales and between rotations. One value alone has none."""
        turns = sorted(angle % 360 for angle in self.rotations)
        gaps = sorted(b - a for a, b in pairwise([*turns, turns[0] + 360]))[:-1]
        ratios = [math.log(b / a) for a, b in pairwise(sorted(self.scales))]
        # Quarter turns are no grid over the angles between them.
        return max(ratios, default=0), max((gap for gap in gaps if gap < 90), default=0)

    @property
    def axes(self) -> Axes:
        return self.scales, self.rotations, (False, True)[: 1 + self.mirror]

    @property
    def warps(self) -> list[tuple[float, ...]]:
        """Every (scale, rotation, mirrored). The last varies fastest."""
        return list(product(*self.axes))

    @property
    def is_unwarped(self) -> bool:
        return self.warps == [(1, 0, False)]


@dataclass(frozen=True)
class PoseTable:
    """A row for each (scale, rotation, mirrored), with its prior under each template.

    Attributes:
        factors: for each axis, (M, values) priors. A row's prior is their product.
        is_chosen: training chose these poses for a scan, which then adds none of its own.
    """

    axes: Axes
    factors: Sequence[Tensor]
    is_chosen: bool = False

    @property
    def rows(self) -> list[tuple[float, ...]]:
        return list(product(*self.axes))

    @property
    def priors(self) -> Tensor:
        """(V, M)"""
        return torch.einsum("mz,ma,mf->zafm", *self.factors).flatten(0, 2)


def distinct_turns(angles: Iterable[float]) -> tuple[float, ...]:
    """Of angles that are the same turn, as -180 and 180 are, only the first."""
    firsts: dict[float, float] = {}
    for angle in angles:
        firsts.setdefault(round(angle % 360, 9) % 360, float(angle))
    return tuple(firsts.values())
