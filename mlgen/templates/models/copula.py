"""A joint density for a few correlations: smooth marginals, tied by a Gaussian copula."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

N_KNOTS = 64
LOWEST_TAIL = 1e-12
LOWEST_WIDTH = 1e-3


class GaussianCopula(nn.Module):
    """Each marginal is an even mixture of logistic bumps, centred on quantiles of the data.

    Their tails fall slowly enough that a ratio of two such densities is tame far from the data.
    """

    knots: Tensor  # (K, N_KNOTS)
    widths: Tensor  # (K,)
    correlation: Tensor  # (K, K) of the normal scores

    def __init__(self, dimensions: int) -> None:
        super().__init__()
        self.register_buffer("knots", torch.zeros(dimensions, N_KNOTS))
        self.register_buffer("widths", torch.full((dimensions,), 0.05))
        self.register_buffer("correlation", torch.eye(dimensions))

    @torch.no_grad()
    def fit_(self, values: Tensor) -> None:
        """Estimate everything from (N, K) values."""
        values = values.to(self.knots.device, torch.float64)
        count, dimensions = values.shape
        levels = (torch.arange(N_KNOTS).to(values) + 0.5) / N_KNOTS
        self.knots.copy_(values.quantile(levels, dim=0).T)
        # Silverman's rule, for a kernel whose deviation is pi / sqrt(3) times its width.
        widths = 0.9 * values.std(0) * min(count, 4 * N_KNOTS) ** -0.2 * math.sqrt(3) / math.pi
        self.widths.copy_(widths.clamp(min=LOWEST_WIDTH))
        scores = self._normal_scores(values)
        # As if K further, independent samples had been seen: it stays invertible with few.
        moments = scores.T @ scores + dimensions * torch.eye(dimensions).to(scores)
        scale = moments.diagonal().rsqrt()
        self.correlation.copy_(moments * scale * scale[:, None])

    def forward(self, values: Tensor) -> Tensor:
        """(N,) the log density of (N, K) float64 values."""
        scores, root = self._normal_scores(values), self._root()
        white = torch.linalg.solve_triangular(root, scores.T, upper=False).T
        coupling = 0.5 * (scores.square() - white.square()).sum(1) - root.diagonal().log().sum()
        return self.log_marginals(values).sum(1) + coupling

    def log_marginals(self, values: Tensor) -> Tensor:
        offsets = self._offsets(values)
        bumps = logsigmoid(offsets) + logsigmoid(-offsets)
        return bumps.logsumexp(2) - (N_KNOTS * self.widths.double()).log()

    def sample(self, n: int, generator: torch.Generator) -> Tensor:
        """(n, K) values in [-1, 1], found by bisection."""
        noise = torch.randn(n, len(self.widths), generator=generator, dtype=torch.float64)
        scores = noise.to(self.knots.device) @ self._root().T
        values = torch.zeros_like(scores)
        for halving in range(1, 25):
            values += (scores - self._normal_scores(values)).sign() * 0.5**halving
        return values

    def _root(self) -> Tensor:
        return torch.linalg.cholesky(self.correlation.double())

    def _offsets(self, values: Tensor) -> Tensor:
        return (values[..., None] - self.knots) / self.widths[:, None]

    def _normal_scores(self, values: Tensor) -> Tensor:
        below = self._offsets(values).sigmoid().mean(2)
        return torch.special.ndtri(below.clamp(LOWEST_TAIL, 1 - LOWEST_TAIL))
