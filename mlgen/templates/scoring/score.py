"""The score. Fitting, scoring, scanning and export all take it from here."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mlgen.templates.poses.table import PoseTable
from mlgen.templates.scoring.densities import background_log_density, feature_log_density
from mlgen.templates.scoring.parameters import Parameters

CONE = math.radians(55)  # from its axis to its surface


@dataclass(frozen=True)
class Score:
    """The log of ``p(patch, template, pose) / p0(patch)``, from the correlation s at that pose.

    Template m has a weight e, a rate r, and a background deviation sigma over its n numbers. For
    a window of k numbers, whose warp has the prior p and can take any of P places, the ratio is::

        e * (p / P) * feature_density(s; r) / normal(s; 0, sigma^2 * n / k)

    Its log is ``offset - log(k) / 2 - log(P) + (r + curvature * k * max(s, lowest)) * s``. With
    ``lowest`` at 0, being unlike the background earns a negative correlation nothing. At -1 it is
    the paper's score.

    A subspace's further correlations are normal too, but ``spread`` times wider under the template
    than under the background. Each adds ``curvature * k * (gain * s) ** 2 - log(spread)``. The
    squares are then those of the part of all correlations that lies in a cone around the first
    direction, as ``max(s, 0)`` is the part of one that lies on a half-line.
    """

    priors: Tensor  # (V, M)
    offsets: Tensor  # (V, M)
    rates: Tensor  # (M,)
    curvatures: Tensor  # (V, M)
    lowest: float
    null: Tensor | None  # the variance component, which stands beside the templates
    gains: Tensor | None = None  # (M, R - 1), at a rank above 1

    @classmethod
    def of(
        cls,
        parameters: Parameters,
        table: PoseTable,
        lowest: float,
        features_only: bool = False,
        shares: Tensor | None = None,
    ) -> "Score":
        """With ``features_only``, nothing is divided by the background's density (section 4.2).

        ``shares`` are ``Warps.shares``, by which each warp's k is multiplied.
        """
        exact, priors = parameters.map(Tensor.double), table.priors
        numbers = exact.templates[0].numel()
        deviations = exact.sigmas * numbers**0.5
        offsets = priors.log() + exact.weights.log() + feature_log_density(0.0, exact.rates)
        if features_only:
            offsets, curvatures = offsets + 0.5 * math.log(numbers), torch.zeros_like(deviations)
        else:
            offsets = offsets - background_log_density(0.0, deviations)
            curvatures = 0.5 / deviations**2
        shares = (torch.ones_like(priors[:, 0]) if shares is None else shares).double()[:, None]
        offsets, curvatures, gains = offsets - 0.5 * shares.log(), shares * curvatures, None
        dtype = torch.promote_types(parameters.templates.dtype, torch.float32)
        if exact.spreads is not None and exact.direction_sigmas is not None:
            offsets = offsets - exact.spreads.log().sum(1)
            gains = (1 - exact.spreads**-2).sqrt() * exact.sigmas[:, None] / exact.direction_sigmas
            gains = gains.to(dtype)
        priors, offsets, curvatures = (v.to(dtype) for v in (priors, offsets, curvatures))
        return cls(
            priors, offsets, exact.rates.to(dtype), curvatures, lowest, parameters.null, gains
        )

    def __call__(
        self, correlations: Tensor, counts: Tensor, log_priors: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The log ratios of (V, M, Y, X, n) correlations, and the factor that s has in each.

        For subspaces they are (V, M * R, Y, X, n), and the first direction's are returned.

        Args:
            counts: k, for each window.
            log_priors: from ``window_log_priors``.
        """
        each = (..., None, None, None)  # window
        if self.gains is not None:
            first, rest = correlations.unflatten(1, (len(self.rates), -1)).tensor_split([1], 2)
            first, rest = first[:, :, 0], (rest * self.gains[each]).square().sum(2)
            squares = first.square() + rest if self.lowest < 0 else _in_cone(first, rest)
            evidence = squares * counts * self.curvatures[each] + self.rates[each] * first
            return evidence + log_priors + self.offsets[each], first
        gains = correlations.clamp(min=self.lowest).mul_(counts).mul_(self.curvatures[each])
        gains += self.rates[each]
        return torch.addcmul(log_priors, gains, correlations).add_(self.offsets[each]), gains

    def part(self, warp: int, templates: slice) -> "Score":
        own = {"offsets": self.offsets[warp, templates], "rates": self.rates[templates]}
        gains = None if self.gains is None else self.gains[templates]
        return replace(self, **own, curvatures=self.curvatures[warp, templates], gains=gains)  # type: ignore[arg-type]

    def in_reach(self, fits: Tensor) -> Tensor:
        """(n, M) the prior of the warps that (n, V) patches fit. They share all of it."""
        return fits @ self.priors.to(fits.dtype)

    def unfit_draws(self, fits: Tensor, counts: Tensor) -> Tensor:
        """(V, M) expected draws of warps that did not fit, beside the (n, M) ones that did."""
        return self.priors * ((1 - fits).T @ (counts / self.in_reach(fits)))


def _in_cone(first: Tensor, rest: Tensor) -> Tensor:
    """The squared length of a projection onto the cone. It is convex, which EM relies on."""
    cos, sin, across = math.cos(CONE), math.sin(CONE), (rest + 1e-12).sqrt()
    on_surface = (cos * first + sin * across).relu().square()
    return (first.square() + rest).where(cos * across <= sin * first, on_surface)


def window_log_priors(counts: Tensor, places: Tensor) -> Tensor:
    """``-log(k) / 2 - log(P)``"""
    return -0.5 * counts.log() - places.log()


def lowest_correlation(one_sided: bool) -> float:
    return 0.0 if one_sided else -1.0
