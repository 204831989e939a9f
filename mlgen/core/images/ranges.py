"""Bringing pixels to a range of about 1, since correlation ignores offset and gain."""

import torch
from torch import Tensor

IMAGE = (-3, -2, -1)


def stretch(
    pixels: Tensor, low: Tensor | float | None = None, reach: Tensor | float | None = None
) -> Tensor:
    """``(pixels - low) / reach``, for (..., C, H, W) floats.

    Left out, they are each image's own, which then runs from 0 to 1. A flat one becomes 0.
    """
    pixels = pixels - (pixels.amin(IMAGE, keepdim=True) if low is None else low)
    reach = pixels.amax(IMAGE, keepdim=True) if reach is None else reach
    return pixels.div(reach + (reach == 0))


def stretch_losslessly(pixels: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """(n, C, H, W) patches within [-1, 1], and the (n,) gains that they were divided by.

    Magnitudes only shrink and a gain is a power of two, so whole numbers stay exact in float32.
    """
    if pixels.dtype == torch.uint8:  # exact as they are
        return pixels.to(dtype).mul_(1 / 256), pixels.new_full((len(pixels),), 256, dtype=dtype)
    pixels = pixels if pixels.dtype == dtype else pixels.double()
    low, high = pixels.detach().amin(IMAGE, True), pixels.detach().amax(IMAGE, True)
    offset = torch.zeros_like(low).clamp(low, high)
    reach = torch.maximum(high - offset, offset - low)
    gain = (reach + (reach == 0)).log2().ceil().exp2().clamp(max=torch.finfo(reach.dtype).max)
    return (pixels - offset).div_(gain).to(dtype), gain.flatten().to(dtype)
