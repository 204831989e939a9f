"""The standardized sphere: images with zero mean and unit norm."""

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from mlgen.core.images.ranges import IMAGE


def inverse_norm(energy: Tensor, floor: float = 1e-30) -> Tensor:
    """``energy ** -0.5``, or 0 with a zero gradient where there is none. NaN stays NaN."""
    flat = energy <= floor
    return energy.masked_fill(flat, 1).rsqrt().masked_fill(flat, 0)


def standardize(images: Tensor) -> Tensor:
    """Give each (..., C, H, W) image zero mean and unit norm. A flat one becomes zero."""
    # A flat image's mean is rounded, but its difference from one of its own pixels is not.
    images = images - images[..., :1, :1, :1]
    centred = images - images.mean(IMAGE, keepdim=True)
    tiny = torch.finfo(centred.dtype).tiny
    return centred * inverse_norm(centred.square().sum(IMAGE, keepdim=True), tiny)


def orthonormal(rows: Tensor) -> Tensor:
    """Gram-Schmidt on (..., R, D) float64 rows. The first keeps its direction."""
    products = rows @ rows.mT
    root = torch.linalg.cholesky(products + 1e-12 * torch.eye(rows.shape[-2]).to(rows))
    return torch.linalg.solve_triangular(root, rows, upper=False)


def correlations(first: Tensor, second: Tensor) -> Tensor:
    """(P, Q) correlations between (P, C, H, W) and (Q, C, H, W) images, in float64."""
    return standardize(first.double()).flatten(1) @ standardize(second.double()).flatten(1).T


def subspaces(units: Tensor, labels: Tensor, count: int, rank: int) -> Tensor:
    """(count, rank, ...) each class's mean direction, and the principal ones at right angles."""
    rows, members = units.flatten(1), one_hot(labels, count).T.to(units)
    # A class without members takes a patch.
    means = normalize(members @ rows + 1e-6 * rows[torch.arange(count) % len(rows)])
    if rank == 1:
        return means.view(count, 1, *units.shape[1:])
    bases = []
    for mean, own in zip(means, members.bool(), strict=True):
        # The other patches fill in the directions that a small class lacks.
        some = torch.cat([rows[own], 1e-3 * rows[~own][: 2 * rank]]).double()
        rest = some - (some @ mean.double())[:, None] * mean
        bases.append(torch.cat([mean[None], principal_axes(rest, rank - 1)[1].to(mean)]))
    return torch.stack(bases).view(count, rank, *units.shape[1:])


def principal_axes(rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The largest singular values of (n, D) float64 rows, and their (count, D) unit vectors."""
    rows = torch.cat([rows, rows.new_zeros(max(0, count - len(rows)), rows.shape[1])])
    is_tall = len(rows) > rows.shape[1]
    values, vectors = torch.linalg.eigh(rows.T @ rows if is_tall else rows @ rows.T)
    values, vectors = values[-count:].flip(0), vectors[:, -count:].flip(1).T
    return values.clamp(min=0).sqrt(), vectors if is_tall else normalize(vectors @ rows)
