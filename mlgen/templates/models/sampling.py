"""Sampling by projection (section 4.6): a background patch is moved to the drawn correlations."""

import math

import torch
from torch import Tensor

from mlgen.core.errors import check_range
from mlgen.core.images.patches import Patches, Shape
from mlgen.core.images.ranges import IMAGE
from mlgen.templates.backgrounds.simple import Background
from mlgen.templates.front_ends.extractor import Extractor
from mlgen.templates.sphere import standardize

MAX_SAMPLE_NUMBERS = 2**26
BLENDS, MOST_ATTEMPTS = 16, 200


def draw_backgrounds(
    background: Background, n: int, shape: Shape, generator: torch.Generator
) -> Tensor:
    """(n, C, H, W) float64 patches. A background that has fewer repeats them."""
    check_range("n", n, 1, MAX_SAMPLE_NUMBERS // math.prod(shape))
    patches = background.sample(n, shape, generator).patches
    return patches[torch.arange(n) % len(patches)].double()


def draw_correlations(rates: Tensor, generator: torch.Generator) -> Tensor:
    """One draw from each rate's feature density, by inverting its distribution function."""
    rates = rates.double()
    uniform = torch.rand(rates.shape, generator=generator, dtype=torch.float64)
    return (1 + torch.log1p(uniform * torch.expm1(-2 * rates)) / rates).clamp(-1, 1)


def draw_in_ball(
    first: Tensor, rates: Tensor, deviations: Tensor, generator: torch.Generator
) -> Tensor:
    """(n, R) a subspace's correlations. Draws that no unit vector can have are made again."""
    drawn = torch.cat([first[:, None], torch.ones_like(deviations)], 1)
    for attempt in range(MOST_ATTEMPTS):
        if not (again := drawn.norm(dim=1) >= 1).any():
            break
        noise = torch.randn(deviations[again].shape, generator=generator, dtype=torch.float64)
        first = draw_correlations(rates[again], generator) if attempt else first
        drawn[again] = torch.cat([first[:, None], noise * deviations[again]], 1)
    return drawn / drawn.norm(dim=1, keepdim=True).clamp(min=1)


def project(patches: Tensor, templates: Tensor, correlations: Tensor) -> Tensor:
    """The nearest patches with these correlations, and with their old mean and norm.

    Args:
        patches: (n, C, h, w).
        templates: (n, K, C, h, w), or (1, K, C, h, w) for all.
        correlations: (n, K).
    """
    basis = standardize(templates).flatten(2)
    dual = torch.linalg.solve(basis @ basis.mT, basis)
    units = standardize(patches).flatten(1)[:, None]
    along = correlations[:, None] @ dual
    across = standardize((units - units @ basis.mT @ dual).view_as(patches))
    room = (1 - along.square().sum(2)).clamp(min=0).sqrt()
    moved = along.view_as(patches) + room[:, :, None, None] * across
    mean = patches.mean(IMAGE, keepdim=True)
    return mean + moved * (patches - mean).square().sum(IMAGE, keepdim=True).sqrt()


def blend_with_means(
    patches: Tensor, means: Tensor, templates: Tensor, wanted: Tensor, extractor: Extractor
) -> Tensor:
    """In place of ``project``, for features that cannot be turned back into pixels.

    Each patch is blended with its mean, as far as brings its correlation nearest to the wanted one.
    """
    best = patches = standardize(extractor.resized(patches))
    templates, least = standardize(templates), torch.full((len(patches), 1, 1, 1), torch.inf)
    for share in torch.linspace(0, 0.85, BLENDS):  # some of the background always stays
        blends = torch.lerp(patches, means.to(patches), share.to(patches))
        maps = standardize(extractor.maps_of(Patches.of_stack(blends)).stack())
        errors = ((maps * templates).sum(IMAGE) - wanted).abs().view_as(least)
        best, least = blends.where(errors < least, best), torch.minimum(errors, least)
    return best
