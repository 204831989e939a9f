"""Batches of 2x2 matrices, in closed form: LAPACK's loops are slow at this size."""

import torch
from torch import Tensor


def by_entry(values: Tensor) -> Tensor:
    """(B, M, ...) values laid out by entry, so that operations on them vectorize."""
    return values.movedim((0, 1), (-2, -1)).contiguous().movedim((-2, -1), (0, 1))


def determinant(matrix: Tensor) -> Tensor:
    return matrix[..., 0, 0] * matrix[..., 1, 1] - matrix[..., 0, 1] * matrix[..., 1, 0]


def inverse(matrix: Tensor) -> Tensor:
    a, b, c, d = matrix.flatten(-2).unbind(-1)
    adjugate = torch.stack([d, -b, -c, a]).movedim(0, -1).unflatten(-1, (2, 2))
    return adjugate / determinant(matrix)[..., None, None]


def times(matrix: Tensor, vector: Tensor) -> Tensor:
    return matrix[..., 0] * vector[..., :1] + matrix[..., 1] * vector[..., 1:]


def product(first: Tensor, second: Tensor) -> Tensor:
    return first[..., :1] * second[..., :1, :] + first[..., 1:] * second[..., 1:, :]


def outer(vector: Tensor) -> Tensor:
    return vector[..., :, None] * vector[..., None, :]


def identity(like: Tensor) -> Tensor:
    return torch.eye(2, dtype=like.dtype, device=like.device)


def clip_axes(covariance: Tensor, low: float, high: float) -> Tensor:
    """Bring the deviation along each principal axis into [low, high]."""
    variances, axes = torch.linalg.eigh(covariance)
    return product(axes * variances.clamp(low**2, high**2)[..., None, :], axes.mT)
