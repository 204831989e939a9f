"""The one resizer. It is anti-aliased, differentiable, and can be exported."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from mlgen.core.devices import repeatable_device

MAX_CUDA_REDUCTION = 32


def resize(
    pixels: Tensor, size: Sequence[int], area: bool = False, dtype: torch.dtype = torch.float64
) -> Tensor:
    """Resize (n, C, H, W) pixels. The result is float32, unless that cannot hold their values.

    Args:
        area: average the pixels that each new one covers, in place of bilinear interpolation.
        dtype: to compute in.
    """
    if pixels.shape[2:] == tuple(size):
        return pixels
    corner = pixels[:, :1, :1, :1].to(dtype)  # resizing around it keeps a flat patch exactly flat
    source = pixels.to(dtype) - corner
    if area:
        down, across = (area_shares(source, size[i], pixels.shape[2 + i]) for i in (0, 1))
        resized = down @ source @ across.T
    else:
        if max(pixels.shape[2] / size[0], pixels.shape[3] / size[1]) > MAX_CUDA_REDUCTION:
            source = source.cpu()  # on CUDA the filter must fit in shared memory
        source = source.to(repeatable_device(source)) if source.requires_grad else source
        resized = interpolate(source, list(size), mode="bilinear", antialias=True)
        resized = resized if resized.device == pixels.device else resized.to(pixels.device)
    is_wide = pixels.dtype in (torch.float64, torch.int32, torch.int64)
    return (resized + corner).to(torch.float64 if is_wide else torch.float32)


def area_shares(like: Tensor, coarse: int, fine: int) -> Tensor:
    """(coarse, fine) the share of each coarse pixel that a fine one covers."""
    # Not arange, which would name a device in an exported graph.
    edges, starts = (like.new_ones(n).cumsum(0) - 1 for n in (coarse + 1, fine))
    covered = (edges[:, None] * fine / coarse - starts).clamp(0, 1)
    return (covered[1:] - covered[:-1]) * coarse / fine
