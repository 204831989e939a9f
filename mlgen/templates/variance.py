"""The variance component of section 4.5, which claims patches that have no structure.

Its statistic is a window's variance in 8-bit grey levels. That is exponential under the component,
and log-normal under the background. The component is one tensor, so that it travels with the
other parameters.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist

import torch
from torch import Tensor

from mlgen.errors import InputError
from mlgen.patches import Patches
from mlgen.templates.correlation import Windows
from mlgen.templates.layout import Chunk

FIELDS = ("weight", "rate", "log_mean", "log_deviation")
# The background's lowest variances count as one value: its density there is a guess, and a flat
# window would have an infinite ratio.
FLOOR_SHARE = 0.01
FLOOR_DEVIATIONS = NormalDist().inv_cdf(FLOOR_SHARE)
LOWEST_WEIGHT = 1e-6


def initial_component(background_variances: Tensor) -> Tensor:
    deviation, mean = torch.std_mean(background_variances.double().log())
    return torch.stack([mean.new_tensor(0.5), (-mean).exp(), mean, deviation.clamp(min=0.1)])


def _floor(component: Tensor) -> Tensor:
    return (component[2] + FLOOR_DEVIATIONS * component[3]).exp()


@dataclass(frozen=True)
class NullTerms:
    """(n,) each."""

    log_ratio: Tensor  # of the whole model
    share: Tensor  # the component's posterior
    variance: Tensor  # its windows' variance, averaged over their posterior


def add_component(component: Tensor, mixture: Tensor, windows: Windows, chunk: Chunk) -> NullTerms:
    """Join the component to the templates' (n,) log ratios. Its poses are equally likely."""
    weight, rate, log_mean, log_deviation = component.to(mixture.dtype)
    floor = _floor(component).to(mixture.dtype)
    flat = windows.inverse_norms == 0
    energy = windows.inverse_norms.masked_fill(flat, 1).pow(-2).masked_fill(flat, 0)
    variance = (energy / windows.counts * chunk.gains**2).clamp(min=floor).flatten(0, 3)
    normal = (variance.log() - log_mean) / log_deviation
    log_background = -0.5 * normal**2 - (variance * log_deviation * math.sqrt(2 * math.pi)).log()
    allowed = windows.allowed.flatten(0, 3)
    above, below = variance > floor, -torch.expm1(-rate * floor)
    terms = (rate.log() - rate * variance - log_background).where(
        above, (below / FLOOR_SHARE).log()
    )
    terms = terms.where(allowed, -torch.inf)
    variance = variance.where(above, 1 / rate - floor * (1 - below) / below)  # its expectation
    own = weight.log() + terms.logsumexp(0) - allowed.sum(0).log()
    total = torch.logaddexp(own, mixture + torch.log1p(-weight))
    return NullTerms(total, (own - total).exp(), (terms.softmax(0) * variance).sum(0))


def step_component(component: Tensor, count: Tensor, variance: Tensor, others: Tensor) -> Tensor:
    """The M step, from the patches that it and the templates hold, and its summed variance."""
    weight = (count / (count + others)).clamp(LOWEST_WEIGHT, 1 - LOWEST_WEIGHT)
    rate = (count / variance).where(count > LOWEST_WEIGHT, component[1])
    # Left free, it moves to the patches of highest contrast, which the background lacks too.
    rate = rate.clamp((-component[2]).exp(), 20 / _floor(component))
    return torch.cat([torch.stack([weight, rate]).to(component.dtype), component[2:]])


def check_grey_levels(patches: Patches) -> None:
    """Unlike a correlation, a variance depends on the pixels' units."""
    peak = max(float(group.pixels.detach().max()) for group in patches.groups)
    if peak > 256 or (peak <= 1 and any(g.pixels.double().frac().any() for g in patches.groups)):
        raise InputError(
            f"the brightest pixel is {peak:g}, but a model with a variance component takes grey "
            "levels from 0 to 255; rescale the patches, or save them in 8 bits"
        )
