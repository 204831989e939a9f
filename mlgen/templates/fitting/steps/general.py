"""EM for subspaces and for frames: the E step's statistics are the likelihood's own gradients.

Each term is convex in the posed directions, so its tangent is a lower bound. The M step raises it.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mlgen.templates.fitting.steps.m_step import EMPTY_COUNT, new_priors, probabilities, step_rates
from mlgen.templates.scoring.chunks import Chunks
from mlgen.templates.scoring.densities import solve_rate
from mlgen.templates.scoring.parameters import Parameters
from mlgen.templates.scoring.score import Score
from mlgen.templates.scoring.terms import posed_for, terms_of
from mlgen.templates.scoring.windows import PosedTemplates
from mlgen.templates.sphere import orthonormal, standardize

STEPS = (1.0, 0.5, 0.2, 0.05)  # of the way to the directions that the tangent alone would choose
LEAST_SPREAD, MOST_SPREAD = 1.01, 1e3


@dataclass(frozen=True)
class Gradients:
    """Float64 sums over patches, with responsibilities r and first correlations s."""

    log_ratio: Tensor  # ()
    counts: Tensor  # (V, M) r
    correlations: Tensor  # (M,) r * s
    pull: Tensor  # in the posed directions
    unfit_counts: Tensor  # (V, M) as in ``Statistics``


def gradients_of(score: Score, posed: PosedTemplates, chunks: Chunks) -> Gradients:
    given = score.offsets, score.rates, posed.canvases
    sums = [torch.zeros_like(v, dtype=torch.float64) for v in (score.rates[0], *given, given[0])]
    inputs = offsets, rates, canvases = [value.clone().requires_grad_() for value in given]
    own = replace(score, offsets=offsets, rates=rates), replace(posed, canvases=canvases)
    for chunk in chunks:
        with torch.enable_grad():
            total = (ratios := (terms := terms_of(*own, chunk)).log_ratios()).double().sum()
        unfit = torch.zeros_like(offsets)
        if (fits := getattr(chunk, "fits", None)) is not None:
            draws = (terms.log_joint - ratios).exp().sum((0, 2, 3)).T
            unfit = score.unfit_draws(fits.T.expand(len(draws), -1), draws)
        parts = total, *torch.autograd.grad(total, inputs), unfit
        sums = [old + new for old, new in zip(sums, parts, strict=True)]
    return Gradients(*sums)


def general_step(old: Parameters, sums: Gradients, chunks: Chunks, moves: bool) -> Parameters:
    new, counts = old.map(Tensor.double), sums.counts.sum(0)
    alive, bases = counts > EMPTY_COUNT, new.orthonormal_bases
    pull, means = _by_direction(sums.pull, bases), (sums.correlations / counts).nan_to_num()
    before = after = _posed(chunks, bases)
    if moves:
        bases, after = _stepped(bases, pull, chunks)
    gains = (pull * (after - before)).sum((0, 2, 3)) / counts.clamp(min=EMPTY_COUNT)
    distances = (after - before)[:, :, 0].norm(dim=2).amax(0)
    rates = step_rates(new.rates, solve_rate(means.clamp(min=0)), means, gains, distances)
    if new.spreads is not None:
        spreads = _spreads(new.spreads, (pull * after).sum((0, 3))[:, 1:] / counts[:, None])
        new = replace(new, spreads=spreads.where(alive[:, None], new.spreads))
    priors = new_priors(new, sums.counts + sums.unfit_counts, chunks.poses)
    new = replace(new, **priors, weights=probabilities(counts), rates=rates.where(alive, new.rates))
    return new.with_bases(bases).map(lambda value: value.to(old.templates.dtype))


def _by_direction(posed: Tensor, bases: Tensor) -> Tensor:
    """(Z, M, R, D)"""
    return posed.flatten(2).unflatten(1, bases.shape[:2])


def _posed(chunks: Chunks, bases: Tensor) -> Tensor:
    return _by_direction(posed_for(chunks, bases, torch.float64).canvases, bases)


def _stepped(bases: Tensor, pull: Tensor, chunks: Chunks) -> tuple[Tensor, Tensor]:
    """The best of some steps for each component, as it is and posed. One of them is no step."""
    with torch.enable_grad():
        inputs = bases.clone().requires_grad_()
        posed = _posed(chunks, inputs)
        tangent = torch.autograd.grad((posed * pull).sum(), inputs)[0].flatten(2)
    # Posing normalizes, which takes the part along the directions out of the gradient.
    along = torch.einsum("zmrd,zmsd->mrs", pull, posed.detach())
    along = along.tril() + along.tril(-1).mT
    left, _, right = torch.linalg.svd(
        tangent + (along + 1e-9 * _eye(along)) @ bases.flatten(2), False
    )
    target = (left @ right).view_as(bases)
    candidates = torch.stack([bases, *(bases.lerp(target, step) for step in STEPS)])
    candidates = _orthonormal(candidates)
    posed = _posed(chunks, candidates.flatten(0, 1)).unflatten(1, candidates.shape[:2])
    best = torch.einsum("zcmrd,zmrd->cm", posed, pull).argmax(0)
    each = torch.arange(len(best), device=best.device)
    return candidates[best, each], posed[:, best, each]


def _orthonormal(bases: Tensor) -> Tensor:
    return orthonormal(standardize(bases).flatten(-3)).view_as(bases)


def _eye(like: Tensor) -> Tensor:
    return torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)


def _spreads(old: Tensor, slopes: Tensor) -> Tensor:
    """With ``b² = 1 - spread ** -2``, it raises ``slope * b / b_old + log(1 - b * b) / 2``."""
    slopes = (slopes / (1 - old**-2).sqrt()).clamp(min=0)
    best = 2 * slopes / (1 + (1 + 4 * slopes**2).sqrt())
    return (1 - best**2).rsqrt().clamp(LEAST_SPREAD, MOST_SPREAD)
