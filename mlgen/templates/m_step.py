"""The M step. It reads only the E step's statistics, and never lowers the likelihood.

docs/model.md derives the two bounds that are used here.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from mlgen.templates.correlation import PosedTemplates, pose_templates
from mlgen.templates.density import bound_rate, feature_log_density, solve_rate
from mlgen.templates.e_step import Statistics
from mlgen.templates.layout import Layout
from mlgen.templates.parameters import Parameters
from mlgen.templates.sphere import IMAGE, inverse_norm, standardize
from mlgen.templates.variance import step_component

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
    parameters: Parameters, statistics: Statistics, layout: Layout, move_templates: bool = True
) -> Parameters:
    old = parameters.map(Tensor.double)
    counts = statistics.counts.sum(0)
    alive = counts > EMPTY_COUNT
    means = statistics.correlations / counts

    if move_templates:
        step = step_templates(old.templates, statistics, layout)
        rates = step_rates(old.rates, means, step.gains / counts, step.distances)
        # Negating a template and its rate changes no score, and undoes a photographic negative.
        templates, rates = step.templates * rates.sign()[:, None, None, None], rates.abs()
    else:
        templates, rates = old.templates, solve_rate(means.clamp(min=0))

    draws = (statistics.counts + statistics.unfit_counts).T
    draws = draws.unflatten(1, (old.scale_priors.shape[1], -1))
    null = old.null
    if null is not None:
        null = step_component(null, statistics.null_count, statistics.null_variance, counts.sum())
    new = Parameters(
        templates=templates.where(alive[:, None, None, None], old.templates),
        weights=_probabilities(counts),
        rates=rates.where(alive, old.rates),
        sigmas=old.sigmas,
        scale_priors=_probabilities(draws.sum(2)).where(alive[:, None], old.scale_priors),
        rotation_priors=_probabilities(draws.sum(1)).where(alive[:, None], old.rotation_priors),
        null=null,
    )
    return new.map(lambda value: value.to(parameters.templates.dtype))


def _probabilities(counts: Tensor) -> Tensor:
    shares = (counts / counts.sum(-1, keepdim=True)).nan_to_num().clamp(min=LOWEST_PROBABILITY)
    return shares / shares.sum(-1, keepdim=True)


def template_gradient(
    templates: Tensor, statistics: Statistics, layout: Layout
) -> tuple[Tensor, Tensor, PosedTemplates]:
    """The bound's gradient in the standardized templates, and in their warps, with those."""
    old = pose_templates(templates, layout)
    radial = statistics.alignment * old.inverse_norms**2
    posed_gradient = (
        statistics.pull.reshape_as(old.canvases) * layout.warps.support[:, None, None]
        - layout.paint_overlaps(statistics.pull_means - radial * old.means)
        - layout.paint_overlaps(radial) * old.canvases
    )
    (gradient,) = torch.func.vjp(layout.warps, templates)[1](posed_gradient)
    return gradient, posed_gradient, old


def step_templates(templates: Tensor, statistics: Statistics, layout: Layout) -> TemplateStep:
    """Move each template along the sphere, by the best of several steps up the gradient."""
    templates = standardize(templates)
    gradient, posed_gradient, old = template_gradient(templates, statistics, layout)

    # With one pose this angle reaches the maximum; with more, it sets the scale of the search.
    angle = torch.atan2(gradient.flatten(1).norm(dim=1), statistics.alignment.sum((0, 2)))
    angles = (_step_sizes(angle, largest=2, count=6)[:, None] * angle)[..., None, None, None]
    candidates = standardize(angles.cos() * templates + angles.sin() * standardize(gradient))

    new = pose_templates(candidates.flatten(0, 1), layout)

    def by_step(values: Tensor) -> Tensor:
        return values.unflatten(1, candidates.shape[:2]).transpose(0, 1)

    canvases, new_inverse_norms = by_step(new.canvases), by_step(new.inverse_norms)
    products = layout.sum_over_overlaps((canvases * old.canvases).transpose(0, 1).flatten(1, 2))
    products = by_step(products) - layout.overlap_counts[None] * by_step(new.means) * old.means
    cosines = (products * new_inverse_norms * old.inverse_norms).clamp(-1, 1)
    stretch = old.inverse_norms * inverse_norm(new_inverse_norms**2)

    gains = ((canvases - old.canvases) * posed_gradient).sum((1, *IMAGE))
    gains += (statistics.alignment * (cosines - 1)).sum((1, 3))
    gains -= (statistics.mass * (1 - cosines**2).sqrt() * (1 - stretch).abs()).sum((1, 3))
    distances = (2 - 2 * cosines).sqrt().amax((1, 3))

    gain, best = gains.max(0)
    each, rises = torch.arange(len(best), device=best.device), gain > 0
    return TemplateStep(
        templates=candidates[best, each].where(rises[:, None, None, None], templates),
        gains=gain * rises,
        distances=distances[best, each] * rises,
    )


def step_rates(rates: Tensor, means: Tensor, gains: Tensor, distances: Tensor) -> Tensor:
    """Move each rate to the best one for ``means``, or as far towards it as is safe.

    ``means`` were measured before the templates moved, so they may be off by ``distances``.
    ``gains`` is what that move is known to have earned per patch.
    """
    fractions = _step_sizes(rates, largest=1, count=8)[:, None]
    candidates = bound_rate(rates + fractions * (solve_rate(means) - rates))
    rise = feature_log_density(means, candidates) - feature_log_density(means, rates)
    safe = gains + rise >= (candidates - rates).abs() * distances
    longest = candidates.gather(0, safe.int().argmax(0, keepdim=True))[0]
    return longest.where(safe.any(0), rates)


def _step_sizes(like: Tensor, largest: float, count: int) -> Tensor:
    return largest * 0.5 ** torch.arange(count, dtype=like.dtype, device=like.device)
