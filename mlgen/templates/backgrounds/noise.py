"""Backgrounds that need no photographs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mlgen.core.errors import InputError
from mlgen.core.guest import as_guest
from mlgen.core.images.patches import Shape
from mlgen.templates.backgrounds.interface import Background, BackgroundSample
from mlgen.templates.sphere import standardize


@dataclass(frozen=True)
class IID(Background):
    """Independent pixels. Over n of them, every correlation has variance 1 / n."""

    name = "iid"

    @as_guest
    def sample(self, count: int, shape: Shape, generator: torch.Generator) -> BackgroundSample:
        return BackgroundSample(standardize(torch.randn(count, *shape, generator=generator)))

    def portable(self, sample: BackgroundSample) -> Background:
        return self if type(self) is IID else super().portable(sample)


@dataclass(frozen=True)
class GRF(Background):
    """A Gaussian random field: white noise under a Gaussian blur of ``bandwidth`` pixels."""

    name = "grf"
    bandwidth: float = 5.0

    def __post_init__(self) -> None:
        if not 0 < self.bandwidth <= 1000:
            raise InputError(f"`bandwidth={self.bandwidth}`: give 0 < pixels <= 1000")
        object.__setattr__(self, "bandwidth", float(self.bandwidth))

    @as_guest
    def sample(self, count: int, shape: Shape, generator: torch.Generator) -> BackgroundSample:
        noise = torch.randn(count, *shape, generator=generator).double()
        field = self._covariance_root(shape[1]) @ noise @ self._covariance_root(shape[2])
        return BackgroundSample(standardize(field).float())

    def portable(self, sample: BackgroundSample) -> Background:
        return self if type(self) is GRF else super().portable(sample)

    def _covariance_root(self, length: int) -> Tensor:
        """Blurred noise has this separable covariance, so no padding or kernel is needed."""
        pixels = torch.arange(length, dtype=torch.float64)
        covariance = torch.exp(-((pixels[:, None] - pixels) ** 2) / (4 * self.bandwidth**2))
        values, vectors = torch.linalg.eigh(covariance)
        return vectors * values.clamp(min=0).sqrt() @ vectors.T
