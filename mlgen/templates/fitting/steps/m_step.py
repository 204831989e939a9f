"""The M step. It reads only the E step's statistics, and never lowers the likelihood.

docs/model.md derives the two bounds that are used here.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mlgen.core.images.ranges import IMAGE
from mlgen.templates.poses.places import Places
from mlgen.templates.poses.table import Poses
from mlgen.templates.poses.warps import FLAT_WARP_ENERGY
from mlgen.templates.scoring.densities import bound_rate, feature_log_density, solve_rate
from mlgen.templates.scoring.parameters import Parameters
from mlgen.templates.scoring.statistics import Statistics
from mlgen.templates.scoring.variance import step_component
from mlgen.templates.scoring.windows import FLAT_TEMPLATE_ENERGY, PosedTemplates, pose_canvases
from mlgen.templates.sphere import inverse_norm, standardize

# Keeps every weight and prior positive, so that no score is -inf.
LOWEST_PROBABILITY = 1e-10
# A component that holds less than this many patches has no statistics worth following.
EMPTY_COUNT = 1e-6


@dataclass(frozen=True)
class TemplateStep:
    templates: Tensor  # (M, C, h, w)
    gains: Tensor  # (M,) the least that the step adds to the expected log likelihood
    distances: Tensor  # (M,) the most that it changes any correlation


def m_step(
    parameters: Parameters,
    statistics: Statistics,
    places: Places,
    lowest: float,
    moves: bool = True,
) -> Parameters:
    old = parameters.map(Tensor.double)
    counts = statistics.counts.sum(0)
    alive = counts > EMPTY_COUNT
    means = statistics.correlations / counts

    if moves:
        step = step_templates(old.templates, statistics, places)
        best = solve_rate(means.clamp(min=lowest))
        rates = step_rates(old.rates, best, means, step.gains / counts, step.distances)
        # Only the published score lets a rate fall below 0. There, negating a template and its
        # rate changes no score, and undoes a photographic negative.
        templates, rates = step.templates * rates.sign()[:, None, None, None], rates.abs()
    else:
        templates, rates = old.templates, solve_rate(means.clamp(min=0))

    priors = new_priors(old, statistics.counts + statistics.unfit_counts, places.warps.poses)
    null = old.null
    if null is not None:
        null = step_component(null, statistics.null_count, statistics.null_variance, counts.sum())
    templates = templates.where(alive[:, None, None, None], old.templates)
    weights, rates = probabilities(counts), rates.where(alive, old.rates)
    new = Parameters(templates, weights, rates, old.sigmas, **priors, null=null)
    return new.map(lambda value: value.to(parameters.templates.dtype))


def new_priors(old: Parameters, draws: Tensor, poses: Poses) -> dict[str, Tensor]:
    """From (V, M) draws. A circle's angles stay equally likely."""
    if len(draws) == 1:
        return old.priors
    alive, draws = draws.sum(0) > EMPTY_COUNT, draws.T.unflatten(1, list(map(len, poses.axes)))
    return {
        name: probabilities(draws.movedim(axis, 1).sum((2, 3))).where(alive[:, None], own)
        for axis, (name, own) in enumerate(old.priors.items(), 1)
        if not (poses.circle and name == "rotation_priors")
    }


def probabilities(counts: Tensor) -> Tensor:
    shares = (counts / counts.sum(-1, keepdim=True)).nan_to_num().clamp(min=LOWEST_PROBABILITY)
    return shares / shares.sum(-1, keepdim=True)


class Gradient(NamedTuple):
    """Of the bound, at standardized templates."""

    templates: Tensor
    canvases: Tensor  # in the standardized warps; it means nothing off their supports
    posed: PosedTemplates  # those warps
    norms: Tensor  # (V, M, 1) what they were divided by


def template_gradient(templates: Tensor, statistics: Statistics, places: Places) -> Gradient:
    centred = places.warps.centred(templates)
    energy = torch.linalg.vector_norm(centred, dim=IMAGE, keepdim=True).square()
    inverse = inverse_norm(energy, FLAT_WARP_ENERGY)
    old = pose_canvases(centred.mul_(inverse), places)
    radial = statistics.alignment * old.inverse_norms**2
    # A warp's mean and norm over each overlap follow its pixels, which makes this tangent.
    means = places.paint_overlaps(statistics.pull_means - radial * old.means)
    posed = statistics.pull.reshape_as(centred) - means
    posed.addcmul_(places.paint_overlaps(radial), old.canvases, value=-1)
    gradient = places.warps.transposed(posed * inverse)
    return Gradient(gradient, posed, old, (energy * inverse).flatten(2))


def step_templates(templates: Tensor, statistics: Statistics, places: Places) -> TemplateStep:
    """Move each template along the sphere, by the best of several steps up the gradient."""
    templates = standardize(templates)
    if places.warps.poses.is_unwarped and not places.rows.overhang:
        return _step_to_maximum(templates, statistics)
    gradient = template_gradient(templates, statistics, places)
    old, direction = gradient.posed, standardize(gradient.templates)

    # This angle would reach the maximum of a linear bound; here it sets the scale of the search.
    angle = torch.atan2(gradient.templates.flatten(1).norm(dim=1), statistics.alignment.sum((0, 2)))
    angles = _step_sizes(angle, largest=2, count=6)[:, None] * angle

    # Warps are linear, so a candidate's is a * u + b * v, and inner products of u and v say all.
    u, v = old.canvases, places.warps.centred(direction)
    v_sums, uu = places.sum_over_overlaps(v), inverse_norm(old.inverse_norms**2) ** 2
    uv = places.sum_over_overlaps(u * v) - old.means * v_sums
    vv = places.sum_over_overlaps(v * v) - v_sums**2 / places.overlap_counts
    a, b = angles.cos()[:, None, :, None] * gradient.norms, angles.sin()[:, None, :, None]
    energies = a * (a * uu + 2 * b * uv) + b * b * vv  # (steps, V, M, J); overlap 0 is the whole
    inverse = inverse_norm(energies[..., :1], FLAT_WARP_ENERGY)
    a, b, energies = a * inverse, b * inverse, energies * inverse**2

    new_inverse_norms = inverse_norm(energies, FLAT_TEMPLATE_ENERGY)
    cosines = ((a * uu + b * uv) * new_inverse_norms * old.inverse_norms).clamp(-1, 1)
    stretch = old.inverse_norms * energies * new_inverse_norms

    along_u, along_v = ((w * gradient.canvases).sum(IMAGE)[..., None] for w in (u, v))
    gains = ((a - 1) * along_u + b * along_v).sum((1, 3))
    gains += (statistics.alignment * (cosines - 1)).sum((1, 3))
    gains -= (statistics.mass * (1 - cosines**2).sqrt() * (1 - stretch).abs()).sum((1, 3))
    distances = (2 - 2 * cosines).sqrt().amax((1, 3))

    gain, best = gains.max(0)
    rises = gain > 0
    angle, distance = (values.gather(0, best[None])[0] for values in (angles, distances))
    turn = angle.where(rises, 0)[:, None, None, None]
    moved = standardize(turn.cos() * templates + turn.sin() * direction)
    return TemplateStep(moved, gain * rises, distance * rises)


def _step_to_maximum(templates: Tensor, statistics: Statistics) -> TemplateStep:
    """Without warps or overhang the bound is linear in a template, and peaks along the pull."""
    pull = statistics.pull.reshape_as(templates) - statistics.pull_means.reshape(-1, 1, 1, 1)
    best = standardize(pull)
    gains = ((best - templates) * pull).sum(IMAGE)
    moved = best.where((gains > 0)[:, None, None, None], templates)
    return TemplateStep(moved, gains.clamp(min=0), (moved - templates).flatten(1).norm(dim=1))


def step_rates(
    rates: Tensor, best: Tensor, means: Tensor, gains: Tensor, distances: Tensor
) -> Tensor:
    """Move each rate to the ``best`` one for ``means``, or as far towards it as is safe.

    ``means`` were measured before the templates moved, so they may be off by ``distances``.
    ``gains`` is what that move is known to have earned per patch.
    """
    fractions = _step_sizes(rates, largest=1, count=8)[:, None]
    candidates = bound_rate(rates + fractions * (best - rates))
    rise = feature_log_density(means, candidates) - feature_log_density(means, rates)
    safe = gains + rise >= (candidates - rates).abs() * distances
    longest = candidates.gather(0, safe.int().argmax(0, keepdim=True))[0]
    return longest.where(safe.any(0), rates)


def _step_sizes(like: Tensor, largest: float, count: int) -> Tensor:
    return largest * 0.5 ** torch.arange(count, dtype=like.dtype, device=like.device)
