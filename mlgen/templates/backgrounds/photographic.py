"""Backgrounds that are windows of photographs."""

import math
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

from mlgen.core.errors import InputError
from mlgen.core.guest import as_guest
from mlgen.core.images.patches import Shape
from mlgen.templates.backgrounds.photographs import Photographs, as_photographs, rotated_windows
from mlgen.templates.backgrounds.simple import Background, BackgroundSample
from mlgen.templates.sphere import standardize


@dataclass(frozen=True)
class _Photographic(Background):
    photographs: Photographs | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.photographs is not None:
            object.__setattr__(self, "photographs", as_photographs(self.photographs))

    @property
    def source(self) -> Photographs | None:
        return self.photographs

    def _sample_of(self, windows: Tensor, eta: float | None = None) -> BackgroundSample:
        return BackgroundSample(standardize(windows), eta, windows.flatten(1).var(1, correction=0))


@dataclass(frozen=True)
class Clutter(_Photographic):
    """All patches of randomly rotated photographs, but for flat ones.

    Args:
        photographs: whole images in any form; left out, scikit-image's bundled ones.
    """

    name = "clutter"

    @as_guest
    def sample(self, count: int, shape: Shape, generator: torch.Generator) -> BackgroundSample:
        found = rotated_windows(self.photographs, shape, generator)
        return self._sample_of(found.draw(math.inf, count, generator))


@dataclass(frozen=True)
class Natural(_Photographic):
    """Smooth patches of randomly rotated photographs.

    Args:
        photographs: whole images in any form; left out, scikit-image's bundled ones.
        fraction: the share of windows, smoothest first, that count as smooth.
        eta: the paper's fixed bound on roughness (equation 3.5), instead of ``fraction``.
    """

    name = "natural"
    fraction: float = 0.02
    eta: float | None = None

    MIN_WINDOWS: ClassVar[int] = 100

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.fraction <= 1:
            raise InputError(f"`fraction={self.fraction}`: give a share, 0 < share <= 1")

    @as_guest
    def sample(self, count: int, shape: Shape, generator: torch.Generator) -> BackgroundSample:
        found = rotated_windows(self.photographs, shape, generator)
        usable = found.roughness[found.roughness.isfinite()]
        if self.eta is None:
            rank = max(self.MIN_WINDOWS, math.ceil(self.fraction * len(usable)))
            eta = float(usable.kthvalue(min(rank, len(usable))).values)
        else:
            eta = self.eta
            if (passed := int((usable <= eta).sum())) < self.MIN_WINDOWS:
                raise InputError(
                    f"`eta={eta}` passes only {passed} windows of the photographs; "
                    "raise it, or leave it out to take the smoothest `fraction`"
                )
        return self._sample_of(found.draw(eta, count, generator), eta)
