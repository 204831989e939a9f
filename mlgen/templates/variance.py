"""The variance component of section 4.5, which claims patches that have no structure.

Its statistic is a window's variance in 8-bit grey levels. That is exponential under the component,
and log-normal under the background. The component is one tensor, so that it travels with the
other parameters.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from mlgen.errors import InputError
from mlgen.patches import Patches
from mlgen.templates.correlation import Windows
from mlgen.templates.layout import Chunk

FIELDS = ("weight", "rate", "log_mean", "log_deviation", "floor")
# Below this share of the background's variances its density is a guess, so variances stop there.
FLOOR_QUANTILE = 0.01
LOWEST_WEIGHT = 1e-6


def initial_component(background_variances: Tensor) -> Tensor:
    variances = background_variances.double()
    logs, floor = variances.log(), variances.quantile(FLOOR_QUANTILE)
    half = variances.new_tensor(0.5)
    return torch.stack(
        [half, 1 / variances.median(), logs.mean(), logs.std().clamp(min=0.1), floor]
    )


@dataclass(frozen=True)
class NullTerms:
    """(n,) each."""

    log_ratio: Tensor  # of the whole model
    share: Tensor  # the component's posterior
    variance: Tensor  # its windows' variance, averaged over their posterior


def add_component(component: Tensor, mixture: Tensor, windows: Windows, chunk: Chunk) -> NullTerms:
    """Join the component to the templates' (n,) log ratios. Its poses are equally likely."""
    weight, rate, log_mean, log_deviation, floor = component.to(mixture.dtype)
    flat = windows.inverse_norms == 0
    energy = windows.inverse_norms.masked_fill(flat, 1).pow(-2).masked_fill(flat, 0)
    variance = (energy / windows.counts * chunk.gains**2).clamp(min=floor).flatten(0, 3)
    normal = (variance.log() - log_mean) / log_deviation
    log_background = -0.5 * normal**2 - (variance * log_deviation * math.sqrt(2 * math.pi)).log()
    allowed = windows.allowed.flatten(0, 3)
    terms = (rate.log() - rate * variance - log_background).where(allowed, -torch.inf)
    own = weight.log() + terms.logsumexp(0) - allowed.sum(0).log()
    total = torch.logaddexp(own, mixture + torch.log1p(-weight))
    return NullTerms(total, (own - total).exp(), (terms.softmax(0) * variance).sum(0))


def step_component(component: Tensor, count: Tensor, variance: Tensor, others: Tensor) -> Tensor:
    """The M step, from the patches that it and the templates hold, and its summed variance."""
    weight = (count / (count + others)).clamp(LOWEST_WEIGHT, 1 - LOWEST_WEIGHT)
    rate = (count / variance).where(count > LOWEST_WEIGHT, component[1])
    return torch.cat([torch.stack([weight, rate]).to(component.dtype), component[2:]])


def check_grey_levels(patches: Patches) -> None:
    """Unlike a correlation, a variance depends on the pixels' units."""
    peak = max(float(group.pixels.detach().max()) for group in patches.groups)
    if peak > 256 or (peak <= 1 and any(g.pixels.double().frac().any() for g in patches.groups)):
        raise InputError(
            f"the brightest pixel is {peak:g}, but a model with a variance component takes grey "
            "levels from 0 to 255; rescale the patches, or save them in 8 bits"
        )
