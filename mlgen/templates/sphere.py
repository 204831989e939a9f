"""The standardized sphere: images with zero mean and unit norm."""

import torch
from torch import Tensor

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


def correlations(first: Tensor, second: Tensor) -> Tensor:
    """(P, Q) correlations between (P, C, H, W) and (Q, C, H, W) images, in float64."""
    return standardize(first.double()).flatten(1) @ standardize(second.double()).flatten(1).T
