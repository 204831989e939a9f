"""The E step: one pass over the patches, giving statistics that add up across chunks."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from functools import reduce

import torch
from torch import Tensor

from mlgen.templates.scoring.chunks import Chunk, Layout
from mlgen.templates.scoring.terms import (
    LOWEST_EXPONENT,
    Coefficients,
    chunk_terms,
    per_patch_maximum,
)
from mlgen.templates.scoring.variance import add_component, window_variances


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


def e_step(coefficients: Coefficients, chunks: Iterable[Chunk], layout: Layout) -> Statistics:
    return reduce(Statistics.__add__, (_statistics(coefficients, c, layout) for c in chunks))


@torch.no_grad()
def _statistics(coefficients: Coefficients, chunk: Chunk, layout: Layout) -> Statistics:
    terms = chunk_terms(coefficients, chunk, layout)
    windows, correlations = terms.windows, terms.correlations

    best = per_patch_maximum(terms.log_joint)
    shares = terms.log_joint.sub_(best).clamp_(min=LOWEST_EXPONENT).exp_()
    totals = shares.flatten(0, 1).sum(0).sum((0, 1))
    log_ratios, scales = best[0, 0].double() + totals.log(), totals.reciprocal()
    null_shares = null_variances = torch.zeros_like(totals)
    if coefficients.null is not None:
        variances = window_variances(windows, chunk)
        null = add_component(coefficients.null, log_ratios.to(layout.dtype), variances)
        log_ratios, null_shares, null_variances = null.log_ratio.double(), null.share, null.variance
        scales *= 1 - null_shares
    responsibilities = shares.mul_(scales.expand_as(best).contiguous())

    counts = responsibilities.flatten(2).sum(2)
    unfit_counts = torch.zeros_like(counts)
    if chunk.fits is not None:
        priors = coefficients.warp_priors
        draws = responsibilities.sum(0).sum((1, 2)) / (priors.T @ chunk.fits)
        unfit_counts = priors * ((1 - chunk.fits).expand(-1, draws.shape[1]) @ draws.T)

    slopes = torch.add(-coefficients.rates, terms.gains, alpha=2, out=terms.gains)
    slopes *= responsibilities
    correlation_sums = responsibilities.mul_(correlations).flatten(2).sum(2).sum(0)

    n_overlaps = layout.overlap_counts.shape[2]
    spare = responsibilities
    alignment = windows.sum_by_overlap(correlations.mul_(slopes), chunk, n_overlaps)
    mass = windows.sum_by_overlap(torch.abs(slopes, out=spare), chunk, n_overlaps)
    slopes *= terms.factors
    torch.mul(slopes, windows.sums / windows.counts, out=spare)
    pull = (windows.pixels @ slopes.flatten(2).flatten(0, 1).T).T

    return Statistics(
        log_ratio=log_ratios.sum(),
        counts=counts.double(),
        unfit_counts=unfit_counts.double(),
        correlations=correlation_sums.double(),
        pull=pull.unflatten(0, counts.shape).double(),
        pull_means=windows.sum_by_overlap(spare, chunk, n_overlaps),
        alignment=alignment,
        mass=mass,
        null_count=null_shares.sum().double(),
        null_variance=(null_shares * null_variances).sum().double(),
    )
