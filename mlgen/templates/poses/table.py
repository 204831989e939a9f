"""The set of poses that a model mixes over."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from mlgen.core.errors import InputError
from mlgen.templates.poses.angles import distinct_turns

SCALE_RANGE = (0.25, 4.0)
MAX_WARPS = 1024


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
    """

    scales: Sequence[float] = (1.0,)
    rotations: Sequence[float] = (0.0,)
    shifts: bool = False
    overhang: int = 0
    tidy: bool = True

    def __post_init__(self) -> None:
        for key in ("scales", "rotations"):
            values = tuple(float(value) for value in getattr(self, key))
            if not values or len(set(values)) < len(values) or not all(map(math.isfinite, values)):
                raise InputError(f"poses.{key}={list(values)}: give distinct, finite numbers")
            object.__setattr__(self, key, values)
        if self.tidy:
            object.__setattr__(self, "rotations", distinct_turns(self.rotations))
        low, high = SCALE_RANGE
        if not all(low <= scale <= high for scale in self.scales):
            raise InputError(f"poses.scales={list(self.scales)}: keep them from {low} to {high}")
        if len(self.scales) * len(self.rotations) > MAX_WARPS:
            raise InputError(
                f"poses.scales and poses.rotations make more than {MAX_WARPS} warps; give fewer"
            )
        if self.overhang < 0 or self.overhang != int(self.overhang):
            raise InputError(f"poses.overhang={self.overhang}: give a whole number, 0 or more")
        object.__setattr__(self, "overhang", int(self.overhang))
        object.__setattr__(self, "shifts", bool(self.shifts))

    @classmethod
    def nose(cls) -> "Poses":
        """The scales and rotations of the paper's section 4.3, with all shifts."""
        return cls(scales=(0.83, 1.0, 1.17), rotations=(-6.7, 0.0, 6.7), shifts=True, overhang=1)

    @property
    def warps(self) -> list[tuple[float, float]]:
        """Every (scale, rotation); the rotation varies fastest."""
        return [(scale, rotation) for scale in self.scales for rotation in self.rotations]
