"""The poses that a scan searches. What is left out follows the poses that training used."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from mlgen.core.errors import InputError, check_range
from mlgen.templates.poses.table import PoseTable, distinct_turns

SCALES_PER_OCTAVE = 4
SCALE_LIMITS = (0.25, 64.0)
MAX_ROTATIONS = 72
MIN_SCALE, MAX_SCALE, ROTATIONS = 0.5, 2.0, (-15.0, 0.0, 15.0)
DOUBT = 0.1  # the share of a learned prior that is spread evenly, so that no pose is ruled out


@dataclass(frozen=True)
class Scan:
    """The poses to search, at every position. A detector has chosen its own for what is left out.

    Args:
        min_scale, max_scale: relative to the training crops, in steps of about a fifth. Left out,
            they are 0.5 and 2, or the training's scales where those go further.
        rotations: degrees, counter-clockwise as displayed. Left out, -15, 0, 15 and the training's.
        overlap: of two boxes whose intersection is above this share of their union, one is kept.
            Left out, 0.3 for a detector and otherwise 0.2.
        tile: the most positions along a side that are worked on at once; it changes no result.
        mirror: whether to look for mirror images too. Left out, as in training.
    """

    min_scale: float | None = None
    max_scale: float | None = None
    rotations: Sequence[float] | None = None
    overlap: float | None = None
    tile: int | None = None
    mirror: bool | None = None

    def __post_init__(self) -> None:
        (low, high), (least, most) = SCALE_LIMITS, self._span(())
        if not low <= least <= most <= high:
            raise InputError(f"give {low} <= `min_scale` <= `max_scale` <= {high:g}")
        if (angles := self.rotations) is not None:
            if not 0 < len(angles) <= MAX_ROTATIONS or not all(map(math.isfinite, angles)):
                raise InputError(f"`rotations`: give 1 to {MAX_ROTATIONS} finite angles")
            object.__setattr__(self, "rotations", distinct_turns(angles))
        check_range("overlap", self.overlap, 0, 1)
        check_range("tile", self.tile, 8)

    def table(self, trained: PoseTable) -> PoseTable:
        """On an axis that is left out, a pose has the prior of the nearest trained one.

        Each prior is relative to an even one. So a score is that of one pose, whatever the others.
        """
        if trained.is_chosen:
            return self._of_chosen(trained)
        least, most = self._span(trained.axes[0])
        axes = (
            _scales(least, most),
            self.rotations or distinct_turns([*ROTATIONS, *trained.axes[1]]),
            trained.axes[2] if self.mirror is None else (False, True)[: 1 + self.mirror],
        )
        given, factors = (self.min_scale or self.max_scale, self.rotations, self.mirror), []
        for axis, (known, priors) in enumerate(zip(trained.axes, trained.factors, strict=True)):
            apart = (np.subtract.outer(np.array(axes[axis], float), known) + 180) % 360 - 180
            learned = DOUBT + (1 - DOUBT) * len(known) * priors[:, abs(apart).argmin(1)]
            factors.append(learned if given[axis] is None else torch.ones_like(learned))
        return PoseTable(axes, factors)

    def _of_chosen(self, trained: PoseTable) -> PoseTable:
        scales, ones = trained.axes[0], torch.ones_like(trained.factors[0][:, :1])
        if is_given := self.min_scale or self.max_scale:
            least = self.min_scale or min(scales[0], self.max_scale or math.inf)
            scales = _steps_of(scales, least, self.max_scale or max(scales[-1], least))
        axes = scales, self.rotations or (0.0,), (False, True)[: 1 + bool(self.mirror)]
        factors = [ones.expand(-1, len(axis)) for axis in axes]
        return PoseTable(axes, factors if is_given else [trained.factors[0], *factors[1:]])

    def _span(self, trained: Sequence[float]) -> tuple[float, float]:
        least = min([MIN_SCALE, *trained]) if self.min_scale is None else self.min_scale
        return least, max([MAX_SCALE, *trained]) if self.max_scale is None else self.max_scale


def _steps_of(trained: Sequence[float], least: float, most: float) -> list[float]:
    """A detector's own scales, continued as far as needed, with the outermost kept in range."""
    first, ratio = trained[0], trained[1] / trained[0]
    low, high = (round(math.log(end / first, ratio)) for end in (least, most))
    return [min(max(first * ratio**step, least), most) for step in range(low, high + 1)]


def _scales(least: float, most: float) -> list[float]:
    steps = math.ceil(SCALES_PER_OCTAVE * math.log2(most / least) - 1e-9)
    return [least * (most / least) ** (step / max(1, steps)) for step in range(steps + 1)]
