"""The baseline of section 4.1: Gaussians with one shared covariance, against one for clutter."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from mlgen.templates.sphere import standardize

MAX_ITER = 20


@dataclass(frozen=True)
class TiedGaussians:
    """A mixture over standardized patches, in float64."""

    weights: Tensor  # (M,)
    means: Tensor  # (M, D)
    root: Tensor  # (D, D) the covariance's Cholesky factor

    @classmethod
    def fit(cls, patches: Tensor, count: int, shrinkage: float, seed: int) -> "TiedGaussians":
        """EM from k-means. The covariance is pulled towards a sphere of the same trace."""
        from sklearn.cluster import KMeans  # slow to import, and most runs need none of it

        rows = _rows(patches)
        labels = KMeans(count, n_init=1, random_state=seed % 2**32).fit_predict(rows.numpy())
        shares = one_hot(torch.from_numpy(labels).long(), count).double()
        for _ in range(MAX_ITER):
            sizes = shares.sum(0).clamp(min=1e-12)
            means = shares.T @ rows / sizes[:, None]
            covariance = (rows.T @ rows - (sizes * means.T) @ means) / len(rows)
            level = covariance.diagonal().mean().clamp(min=1e-12)
            covariance.mul_(1 - shrinkage).diagonal().add_(shrinkage * level)
            model = cls(sizes / len(rows), means, torch.linalg.cholesky(covariance))
            shares, before = model._log_joint(rows).softmax(1), shares
            if (shares - before).abs().max() < 1e-3:
                break
        return model

    def log_density(self, patches: Tensor) -> Tensor:
        return self._log_joint(_rows(patches)).logsumexp(1)

    def _log_joint(self, rows: Tensor) -> Tensor:
        whiten = partial(torch.linalg.solve_triangular, self.root.T, upper=True, left=False)
        white, centres = whiten(rows), whiten(self.means)
        constant = self.root.diagonal().log().sum() + len(self.root) / 2 * math.log(2 * math.pi)
        return self.weights.log() - 0.5 * torch.cdist(white, centres).square() - constant


def _rows(patches: Tensor) -> Tensor:
    return standardize(patches.double()).flatten(1)
