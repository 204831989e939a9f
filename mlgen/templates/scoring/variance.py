"""The variance component of section 4.5, which claims patches that have no structure.

Its statistic is a window's variance in 8-bit grey levels. That is exponential under the component,
and log-normal under the background. The component is one tensor, so that it travels with the
other parameters.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor

from mlgen.core.errors import InputError
from mlgen.core.images.outliers import ordinary_range
from mlgen.core.images.patches import Patches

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


class Constants(NamedTuple):
    """Above the floor, a window of variance v has the log ratio

    ``offset + log v + ((log v - log_mean) * log_precision) ** 2 / 2 - rate * v``.
    """

    log_weight: Tensor
    log_rest: Tensor  # of the templates' weight
    rate: Tensor
    log_mean: Tensor
    log_precision: Tensor
    offset: Tensor
    log_floor: Tensor
    floor_term: Tensor  # the log ratio of any window below the floor
    floor_variance: Tensor  # and its expected variance

    @classmethod
    def of(cls, component: Tensor) -> "Constants":
        weight, rate, log_mean, log_deviation = component = component.double()
        floor = _floor(component)
        below = -torch.expm1(-rate * floor)
        return cls(
            log_weight=weight.log(),
            log_rest=torch.log1p(-weight),
            rate=rate,
            log_mean=log_mean,
            log_precision=1 / log_deviation,
            offset=(rate * log_deviation * math.sqrt(2 * math.pi)).log(),
            log_floor=floor.log(),
            floor_term=(below / FLOOR_SHARE).log(),
            floor_variance=1 / rate - floor * (1 - below) / below,
        )


@dataclass(frozen=True)
class NullTerms:
    """(n,) each."""

    log_ratio: Tensor  # of the whole model
    share: Tensor  # the component's posterior
    variance: Tensor  # its windows' variance, averaged over their posterior

    def totals(self) -> dict[str, Tensor]:
        """As ``Statistics`` names them."""
        rows = torch.stack([self.log_ratio, self.share, self.share * self.variance]).double()
        return dict(zip(("log_ratio", "null_count", "null_variance"), rows.sum(1), strict=True))


def add_component(
    component: Tensor | None, mixture: Tensor, variances: Callable[[], Tensor]
) -> NullTerms:
    """Join the component, if any, to the templates' (n,) log ratios. Its poses are equally likely.

    ``variances`` gives (poses, n) in the patches' own units, negative where a warp may not sit.
    """
    if component is None:
        return NullTerms(mixture, torch.zeros_like(mixture), torch.zeros_like(mixture))
    null = Constants(*(value.to(mixture.dtype) for value in Constants.of(component)))
    floor, variance = null.log_floor.exp(), variances()
    allowed, variance = variance >= 0, variance.clamp(min=floor)
    logs, above = variance.log(), variance > floor
    normal = (logs - null.log_mean) * null.log_precision
    terms = null.offset + logs + 0.5 * normal**2 - null.rate * variance
    terms = terms.where(above, null.floor_term)
    terms, variance = terms.where(allowed, -torch.inf), variance.where(above, null.floor_variance)
    own = null.log_weight + terms.logsumexp(0) - allowed.sum(0).log()
    total = torch.logaddexp(own, mixture + null.log_rest)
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
    peak = max(ordinary_range(batch.numpy(force=True))[1] for batch in patches.batches())
    if peak > 256 or (peak <= 1 and any(b.double().frac().any() for b in patches.batches())):
        raise InputError(
            f"the brightest pixel is {peak:g}, but a model with a variance component takes grey "
            "levels from 0 to 255; rescale the patches, or save them in 8 bits"
        )
