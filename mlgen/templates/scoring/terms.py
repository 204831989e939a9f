"""The likelihood ratio of a chunk of patches, term by term. Pure and differentiable."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from mlgen.templates.scoring.chunks import Chunk, Layout
from mlgen.templates.scoring.parameters import Parameters
from mlgen.templates.scoring.score import background_log_density, feature_log_density
from mlgen.templates.scoring.variance import add_component, window_variances
from mlgen.templates.scoring.windows import (
    PosedTemplates,
    Windows,
    correlate,
    cut_windows,
    pose_templates,
)

# Terms this far below a patch's best count as exp(-40): smaller ones turn into slow denormals.
LOWEST_EXPONENT = -40.0


@dataclass(frozen=True)
class Coefficients:
    """What every chunk needs of the parameters. For correlation s over k pixels, a term is

    ``offset + rate * s + curvature * k * max(s, lowest) * s - log(k) / 2 - log(places)``,

    where ``lowest`` is the layout's.
    """

    posed: PosedTemplates
    warp_priors: Tensor  # (V, M)
    offsets: Tensor  # (V, M, 1, 1, 1)
    rates: Tensor  # (M, 1, 1, 1)
    curvatures: Tensor  # (M, 1, 1, 1)
    null: Tensor | None

    @classmethod
    def of(
        cls, parameters: Parameters, layout: Layout, features_only: bool = False
    ) -> "Coefficients":
        """With ``features_only``, nothing is divided by the background's density (section 4.2)."""
        exact = parameters.map(Tensor.double)
        # Over k pixels the background's variance is sigma^2 n / k, or this deviation squared / k.
        pixels = exact.templates[0].numel()
        deviations = exact.sigmas * pixels**0.5
        offsets = (
            exact.warp_priors.log() + exact.weights.log() + feature_log_density(0.0, exact.rates)
        )
        if features_only:
            offsets, curvatures = offsets + 0.5 * math.log(pixels), torch.zeros_like(deviations)
        else:
            offsets = offsets - background_log_density(0.0, deviations)
            curvatures = 0.5 / deviations**2

        def per_window(values: Tensor) -> Tensor:
            return values[..., None, None, None].to(layout.dtype)

        return cls(
            posed=pose_templates(exact.templates, layout).to(layout.dtype),
            warp_priors=exact.warp_priors.to(layout.dtype),
            offsets=per_window(offsets),
            rates=per_window(exact.rates),
            curvatures=per_window(curvatures),
            null=parameters.null,
        )


@dataclass(frozen=True)
class Terms:
    """One chunk's mixture terms; each tensor is (V, M, Y, X, n) or broadcasts to it."""

    windows: Windows
    correlations: Tensor
    factors: Tensor  # from inner product to correlation
    gains: Tensor  # which times s is the part of a term that depends on s
    log_joint: Tensor  # log p(patch, template, pose) / p0(patch); -inf where a warp may not sit


def chunk_terms(coefficients: Coefficients, chunk: Chunk, layout: Layout) -> Terms:
    windows = cut_windows(chunk, layout)
    correlations, factors = correlate(coefficients.posed, windows)
    bent = correlations.clamp(min=layout.lowest).mul_(windows.counts)
    gains = bent.mul_(coefficients.curvatures).add_(coefficients.rates)

    places = windows.allowed.sum((2, 3), keepdim=True, dtype=layout.dtype)
    per_window = -0.5 * windows.counts.log() - places.log()
    log_joint = torch.addcmul(per_window.where(windows.allowed, -torch.inf), gains, correlations)
    log_joint += coefficients.offsets
    if chunk.fits is not None:  # the warps that fit a patch share all of the prior
        lost = (coefficients.warp_priors.T @ chunk.fits).log()[:, None, None]
        log_joint -= lost.expand(log_joint.shape[1:]).contiguous()
    return Terms(windows, correlations, factors, gains, log_joint)


def per_patch_maximum(log_joint: Tensor) -> Tensor:
    """Each patch's best term, repeated as (Y, X, n) so that subtracting it vectorizes."""
    best = log_joint.detach().flatten(0, 1).amax(0)
    return best.amax((0, 1)).expand_as(best).contiguous()


def log_ratios(coefficients: Coefficients, terms: Terms, chunk: Chunk) -> tuple[Tensor, Tensor]:
    """(n,) log ratios of the whole model, and (n,) posteriors of its variance component."""
    best = per_patch_maximum(terms.log_joint)
    shares = (terms.log_joint - best).clamp(min=LOWEST_EXPONENT).exp()
    mixture = best[0, 0] + shares.flatten(0, 1).sum(0).sum((0, 1)).log()
    if coefficients.null is None:
        return mixture, torch.zeros_like(mixture)
    joined = add_component(coefficients.null, mixture, window_variances(terms.windows, chunk))
    return joined.log_ratio, joined.share
