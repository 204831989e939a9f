"""What a scan looks for, and what it finds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mlgen.core.errors import InputError
from mlgen.templates.poses.angles import distinct_turns

SCALES_PER_OCTAVE = 4
SCALE_LIMITS = (0.25, 64.0)
MAX_ROTATIONS = 72


@dataclass(frozen=True)
class Scan:
    """The poses to search, at every position.

    Args:
        min_scale, max_scale: relative to the training crops, in steps of about a fifth.
        rotations: degrees, counter-clockwise as displayed.
        overlap: of two boxes whose intersection is above this share of their union, one is kept.
        tile: the most positions along a side that are worked on at once; it changes no result.
    """

    min_scale: float = 0.5
    max_scale: float = 2.0
    rotations: Sequence[float] = (-15.0, 0.0, 15.0)
    overlap: float = 0.2
    tile: int | None = None

    def __post_init__(self) -> None:
        low, high = SCALE_LIMITS
        if not low <= self.min_scale <= self.max_scale <= high:
            raise InputError(f"give {low} <= scan.min_scale <= scan.max_scale <= {high:g}")
        if not 0 < len(self.rotations) <= MAX_ROTATIONS or not all(
            map(math.isfinite, self.rotations)
        ):
            raise InputError(f"scan.rotations: give 1 to {MAX_ROTATIONS} finite angles")
        object.__setattr__(self, "rotations", distinct_turns(self.rotations))
        if not 0 <= self.overlap <= 1:
            raise InputError(f"scan.overlap={self.overlap}: give a share from 0 to 1")
        if self.tile is not None and self.tile < 8:
            raise InputError(f"scan.tile={self.tile}: give 8 or more, or leave it out")

    @property
    def scales(self) -> list[float]:
        ratio = self.max_scale / self.min_scale
        steps = math.ceil(SCALES_PER_OCTAVE * math.log2(ratio) - 1e-9)
        return [self.min_scale * ratio ** (step / max(1, steps)) for step in range(steps + 1)]


@dataclass(frozen=True)
class Detections:
    """One image's boxes, best first. Each field is (n,), and on the CPU.

    ``x`` and ``y`` give the centre, with (0, 0) at the centre of the top left pixel. ``width`` and
    ``height`` are those of the box before it is turned.
    """

    log_ratio: Tensor
    template: Tensor
    scale: Tensor
    rotation: Tensor
    x: Tensor
    y: Tensor
    width: Tensor
    height: Tensor
    correlation: Tensor

    def __len__(self) -> int:
        return len(self.log_ratio)

    def __getitem__(self, rows: Tensor | slice) -> "Detections":
        return Detections(*(value[rows] for value in vars(self).values()))

    @property
    def boxes(self) -> Tensor:
        """(n, 4) unturned, as torchvision's left, top, right, bottom, from the image's corner."""
        centres = torch.stack([self.x, self.y], 1) + 0.5
        halves = torch.stack([self.width, self.height], 1) / 2
        return torch.cat([centres - halves, centres + halves], 1)

    @property
    def corners(self) -> Tensor:
        """(n, 4, 2) of the turned boxes, in the coordinates of ``x`` and ``y``."""
        cos, sin = self.rotation.deg2rad().cos()[:, None], self.rotation.deg2rad().sin()[:, None]
        across = self.width[:, None] * self.x.new_tensor([-0.5, 0.5, 0.5, -0.5])
        down = self.height[:, None] * self.x.new_tensor([-0.5, -0.5, 0.5, 0.5])
        x, y = (
            self.x[:, None] + cos * across + sin * down,
            self.y[:, None] - sin * across + cos * down,
        )
        return torch.stack([x, y], 2)
