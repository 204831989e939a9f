"""Background models, and those of them that need no photographs."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

from mlgen.core.errors import InputError
from mlgen.core.guest import as_guest
from mlgen.core.images.patches import Shape
from mlgen.templates.backgrounds.photographs import Photographs
from mlgen.templates.sphere import standardize

# The most patches, and pixels in all, to measure a background on, and to keep in a checkpoint.
FITTING_PATCHES, FITTING_NUMBERS = 8192, 2**25
KEPT_PATCHES, KEPT_NUMBERS = 256, 2**19
MAX_MOMENT_NUMBERS = 4096  # in a template whose background's second moment is a full matrix


@dataclass(frozen=True)
class BackgroundSample:
    patches: Tensor  # (n, C, h, w), standardized
    eta: float | None = None  # the greatest roughness that a smooth background let in
    variances: Tensor | None = None  # (n,) of photographs' windows, in grey levels

    def sigmas(self, templates: Tensor) -> Tensor:
        """(M,) each template's root mean square correlation with these patches."""
        units = standardize(templates).flatten(1)
        return (self.patches.to(units).flatten(1) @ units.T).square().mean(0).sqrt()


class Background(ABC):
    """A source of background patches. Subclass it to supply your own."""

    name: ClassVar[str] = "custom"

    @property
    def source(self) -> Photographs | None:
        """The photographs that it draws from, if they are the user's own."""
        return None

    @abstractmethod
    def sample(self, count: int, shape: Shape, generator: torch.Generator) -> BackgroundSample:
        """Draw up to ``count`` patches of shape (C, h, w), on the CPU."""

    def portable(self, sample: BackgroundSample) -> "Background":
        """What a checkpoint keeps of this background, so that it can sample on its own."""
        count = min(KEPT_PATCHES, max(8, KEPT_NUMBERS // sample.patches[0].numel()))
        return Recorded(sample.patches[:count].to(torch.float16, copy=True))


def draw_for_fitting(
    background: Background, shape: Shape, generator: torch.Generator
) -> BackgroundSample:
    count = min(FITTING_PATCHES, max(64, FITTING_NUMBERS // math.prod(shape)))
    return background.sample(count, shape, generator)


@dataclass(frozen=True, eq=False)
class Recorded(Background):
    """A fixed set of (n, C, h, w) patches, such as a few of another background's."""

    name = "recorded"
    patches: Tensor = field(repr=False)

    @as_guest
    def sample(self, count: int, shape: Shape, generator: torch.Generator) -> BackgroundSample:
        if self.patches.shape[1:] != shape:
            raise InputError(
                f"the recorded background has shape {tuple(self.patches.shape)}; "
                f"give it patches of {shape}"
            )
        chosen = torch.randperm(len(self.patches), generator=generator)[:count]
        dtype = torch.promote_types(self.patches.dtype, torch.float32)
        patches = self.patches[chosen].to("cpu", dtype)
        return BackgroundSample(standardize(patches).float())


@dataclass(frozen=True, eq=False)
class DrawnOnce(Background):
    """Gives many fits the first sample of each shape that another background gave."""

    inner: Background
    drawn: dict[Shape, BackgroundSample] = field(default_factory=dict, repr=False)

    def sample(self, count: int, shape: Shape, generator: torch.Generator) -> BackgroundSample:
        if shape not in self.drawn:
            self.drawn[shape] = self.inner.sample(count, shape, generator)
        return self.drawn[shape]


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
