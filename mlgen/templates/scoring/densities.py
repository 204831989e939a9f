"""The feature density, an exponential on [-1, 1], and the background's, a centred normal."""

import math

import torch
from torch import Tensor

# One patch alone in a component sends its rate to infinity; the bounds keep scores finite.
MIN_RATE = 1e-3
MAX_RATE = 1e3


def feature_log_density(correlation: Tensor | float, rate: Tensor) -> Tensor:
    """The log of ``rate / (2 sinh rate) * exp(rate * correlation)``, for rates of either sign."""
    size = rate.abs()
    return torch.log(size / -torch.expm1(-2 * size)) - size + rate * correlation


def background_log_density(correlation: Tensor | float, sigma: Tensor) -> Tensor:
    return -0.5 * (correlation / sigma) ** 2 - sigma.log() - 0.5 * math.log(2 * math.pi)


def mean_correlation(rate: Tensor) -> Tensor:
    return 1 / torch.tanh(rate) - 1 / rate


def bound_rate(rate: Tensor) -> Tensor:
    return rate.abs().clamp(MIN_RATE, MAX_RATE).copysign(rate)


def solve_rate(mean: Tensor) -> Tensor:
    """The most likely rate for correlations with this float64 mean. It takes the mean's sign."""
    target = mean.abs().clamp(MIN_RATE / 3, 1 - 1 / MAX_RATE)
    rate = target * (3 - target**2) / (1 - target**2)  # within 5%, which Newton's method finishes
    for _ in range(4):
        slope = 1 / rate**2 - 1 / torch.sinh(rate) ** 2
        rate = rate - (mean_correlation(rate) - target) / slope
    return bound_rate(rate.copysign(mean))
