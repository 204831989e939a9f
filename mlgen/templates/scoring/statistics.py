"""The E step: the reducer whose statistics add up across chunks."""

from dataclasses import dataclass, fields

import torch
from torch import Tensor

from mlgen.templates.scoring.terms import Terms


@dataclass(frozen=True)
class Statistics:
    """Float64 sums over patches and places, with responsibilities r and correlations s.

    A term is convex in s, so its tangent is a lower bound. ``c`` is r times the slope of that
    tangent, and the M step raises the sum of ``c * s``.
    """

    log_ratio: Tensor  # ()
    counts: Tensor  # (V, M) r
    unfit_counts: Tensor  # (V, M) expected draws of warps that a patch was too small to take
    correlations: Tensor  # (M,) r * s
    pull: Tensor  # (V, M, C * canvas pixels) c * window / both norms
    pull_means: Tensor  # (V, M, J) c * the window's mean / both norms, by overlap
    alignment: Tensor  # (V, M, J) c * s, by overlap
    mass: Tensor  # (V, M, J) |c|, by overlap
    null_count: Tensor  # () the variance component's responsibility
    null_variance: Tensor  # () that times the variance

    def __add__(self, other: "Statistics") -> "Statistics":
        return Statistics(*(getattr(self, f.name) + getattr(other, f.name) for f in fields(self)))


@torch.no_grad()
def statistics_of(terms: Terms) -> Statistics:
    """The terms' tensors are used up."""
    score, chunk, windows = terms.score, terms.chunk, terms.windows
    whole, shares, totals = terms.summed()
    scales = ((1 - whole.share) / totals).expand_as(chunk.anchors).contiguous()
    responsibilities = shares.mul_(scales)

    counts = responsibilities.flatten(2).sum(2)
    unfit_counts = torch.zeros_like(counts)
    if chunk.fits is not None:
        draws = responsibilities.sum(0).sum((1, 2)).T
        unfit_counts = score.unfit_draws(chunk.fits.T.expand(len(draws), -1), draws)

    slopes = torch.add(-score.rates.view(-1, 1, 1, 1), terms.gains, alpha=2, out=terms.gains)
    slopes *= responsibilities
    correlation_sums = responsibilities.mul_(terms.correlations).flatten(2).sum(2).sum(0)

    spare = responsibilities
    alignment = windows.sum_by_overlap(terms.correlations.mul_(slopes), chunk)
    mass = windows.sum_by_overlap(torch.abs(slopes, out=spare), chunk)
    slopes *= terms.factors
    torch.mul(slopes, windows.sums / windows.counts, out=spare)
    pull = slopes.flatten(2).flatten(0, 1) @ windows.pixels.T

    return Statistics(
        **whole.totals(),
        counts=counts.double(),
        unfit_counts=unfit_counts.double(),
        correlations=correlation_sums.double(),
        pull=pull.unflatten(0, counts.shape).double(),
        pull_means=windows.sum_by_overlap(spare, chunk),
        alignment=alignment,
        mass=mass,
    )
