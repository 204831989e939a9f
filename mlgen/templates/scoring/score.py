"""The score. Fitting, scoring, scanning and export all take it from here."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mlgen.templates.poses.table import PoseTable
from mlgen.templates.scoring.densities import background_log_density, feature_log_density
from mlgen.templates.scoring.parameters import Parameters


@dataclass(frozen=True)
class Score:
    """The log of ``p(patch, template, pose) / p0(patch)``, from the correlation s at that pose.

    Template m has a weight e, a rate r, and a background deviation sigma over its n numbers. For
    a window of k numbers, whose warp has the prior p and can take any of P places, the ratio is::

        e * (p / P) * feature_density(s; r) / normal(s; 0, sigma^2 * n / k)

    Its log is ``offset - log(k) / 2 - log(P) + (r + curvature * k * max(s, lowest)) * s``. With
    ``lowest`` at 0, being unlike the background earns a negative correlation nothing. At -1 it is
    the paper's score.
    """

    priors: Tensor  # (V, M)
    offsets: Tensor  # (V, M)
    rates: Tensor  # (M,)
    curvatures: Tensor  # (M,)
    lowest: float
    null: Tensor | None  # the variance component, which stands beside the templates

    @classmethod
    def of(
        cls, parameters: Parameters, table: PoseTable, lowest: float, features_only: bool = False
    ) -> "Score":
        """With ``features_only``, nothing is divided by the background's density (section 4.2)."""
        exact, priors = parameters.map(Tensor.double), table.priors
        numbers = exact.templates[0].numel()
        deviations = exact.sigmas * numbers**0.5
        offsets = priors.log() + exact.weights.log() + feature_log_density(0.0, exact.rates)
        if features_only:
            offsets, curvatures = offsets + 0.5 * math.log(numbers), torch.zeros_like(deviations)
        else:
            offsets = offsets - background_log_density(0.0, deviations)
            curvatures = 0.5 / deviations**2
        dtype = torch.promote_types(parameters.templates.dtype, torch.float32)
        priors, offsets, curvatures = (v.to(dtype) for v in (priors, offsets, curvatures))
        return cls(priors, offsets, exact.rates.to(dtype), curvatures, lowest, parameters.null)

    def __call__(
        self, correlations: Tensor, counts: Tensor, log_priors: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The log ratios of (V, M, Y, X, n) correlations, and the factor that s has in each.

        Args:
            counts: k, for each window.
            log_priors: from ``window_log_priors``.
        """
        each = (..., None, None, None)  # window
        gains = correlations.clamp(min=self.lowest).mul_(counts).mul_(self.curvatures[each])
        gains += self.rates[each]
        return torch.addcmul(log_priors, gains, correlations).add_(self.offsets[each]), gains

    def part(self, warp: int, templates: slice) -> "Score":
        own = {"offsets": self.offsets[warp, templates], "rates": self.rates[templates]}
        return replace(self, **own, curvatures=self.curvatures[templates])  # type: ignore[arg-type]

    def in_reach(self, fits: Tensor) -> Tensor:
        """(n, M) the prior of the warps that (n, V) patches fit. They share all of it."""
        return fits @ self.priors.to(fits.dtype)

    def unfit_draws(self, fits: Tensor, counts: Tensor) -> Tensor:
        """(V, M) expected draws of warps that did not fit, beside the (n, M) ones that did."""
        return self.priors * ((1 - fits).T @ (counts / self.in_reach(fits)))


def window_log_priors(counts: Tensor, places: Tensor) -> Tensor:
    """``-log(k) / 2 - log(P)``"""
    return -0.5 * counts.log() - places.log()


def lowest_correlation(one_sided: bool) -> float:
    return 0.0 if one_sided else -1.0
