"""An image split by the size of its values, so that a bad pixel spoils only its own windows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlgen.core.images.forms import Reader
from mlgen.core.images.outliers import bad_pixels, filled, ordinary_range, plain_range
from mlgen.core.images.ranges import stretch

WILD = 2.0  # ordinary ranges from the middle of that range
DEPTH = 256  # a layer's largest value is at most this many times the ones that its windows hold
LARGEST = 1e30


@dataclass(frozen=True)
class Layer:
    """Pixels whose range is about 1, and (H, W) masks that say which windows they are for."""

    pixels: Tensor
    needed: Tensor | None = None  # a window must hold one of these
    spoiled: Tensor | None = None  # and none of these, which have been filled in


def as_image(
    pixels: Any, name: str, channels: int = 1, extent: tuple[float, float] | None = None
) -> Tensor:
    """(C, H, W) float32 on the CPU, with its ordinary values from 0 to 1, and NaN where missing.

    ``extent`` gives the values that become 0 and 1, for a block of a larger image.
    """
    given = Reader(channels).image(pixels, name).detach().cpu()
    # In a wide dtype the offset goes first, so that it costs no precision.
    is_wide = given.itemsize > 2 and given.dtype != torch.float32
    image = given.new_empty(given.shape, dtype=torch.float64 if is_wide else torch.float32).copy_(
        given
    )
    if plain := plain_range(pixels := image.numpy()):
        low, high = extent or plain
        return image.sub_(low).div_(high - low).float()
    bad = bad_pixels(pixels)
    low, high = extent or ordinary_range(pixels[:, ~bad] if bad.any() else pixels)
    image = stretch(image, low, high - low).clamp_(-LARGEST, LARGEST).float().contiguous()
    return image.masked_fill_(~given.isfinite(), torch.nan) if bad.any() else image


def layers_of(image: Tensor) -> Iterator[Layer]:
    """From ``as_image``. Each window that holds no missing pixel belongs to one layer."""
    low, high = image.aminmax()
    if low >= 0.5 - WILD and high <= 0.5 + WILD:
        yield Layer(image)
        return
    pixels = image.cpu().numpy()
    sizes = abs(pixels - 0.5).max(0)
    spoiled = np.isnan(sizes)
    while not spoiled.all():
        rest = torch.from_numpy(filled(pixels, spoiled))
        if (peak := float(sizes[~spoiled].max())) <= WILD:
            yield Layer(rest, None, torch.from_numpy(spoiled))
            return
        needed = ~spoiled & (sizes > max(WILD, peak / DEPTH))
        yield Layer(rest / peak, torch.from_numpy(needed), torch.from_numpy(spoiled))
        spoiled = spoiled | needed
