"""Windows of randomly rotated photographs, with a measure of how smooth each is."""

import math
from dataclasses import dataclass
from typing import Any, Protocol, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from mlgen.core.errors import InputError
from mlgen.core.images.affine import affine_grid, sample
from mlgen.core.images.forms import Reader
from mlgen.core.images.outliers import bad_pixels
from mlgen.core.images.patches import Shape, Size, as_patches, format_size
from mlgen.core.images.ranges import stretch
from mlgen.core.images.storage import as_tensor

BUNDLED = "astronaut brick camera chelsea coffee coins grass gravel rocket".split()  # noqa: SIM905
# A view is a randomly placed and turned square of one photograph. Their number and size bound
# the work, however many and however large the photographs are.
N_VIEWS = 72
VIEW_SIDE = 288
# A window whose deviation is below this share of its photograph's range is flat.
FLAT_DEVIATION = 1e-6


class Photographs(Protocol):
    """Whole images, as from ``as_photographs``."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


def bundled_photographs(channels: int = 1) -> list[Tensor]:
    """The photographs that ship with scikit-image, in levels from 0 to 255.

    Channels that are neither grey nor RGB each show another photograph.
    """
    from skimage import color, data

    images = [getattr(data, name)() for name in BUNDLED]
    if channels == 3:
        return list(map(as_tensor, images))
    grey = [as_tensor(255 * color.rgb2gray(i) if i.ndim == 3 else i) for i in images]
    if channels == 1:
        return grey
    alike = torch.stack([image[:300, :384].float() for image in grey])
    return [alike[(first + torch.arange(channels)) % len(alike)] for first in range(len(alike))]


def photographs_for(source: Any, channels: int) -> Photographs:
    """The user's photographs as a model with these channels takes them, or else the bundled."""
    if source is None:
        return bundled_photographs(channels)
    return cast(Photographs, Reader(channels).adapted(as_photographs(source)))


def as_photographs(source: Any) -> Photographs:
    """Images in any form, as ones that can be picked by number."""
    is_numbered = hasattr(source, "__getitem__") and hasattr(source, "__len__")
    if is_numbered and not isinstance(source, str | Tensor | np.ndarray | IterableDataset):
        return cast(Photographs, source)
    return as_patches(source, Reader(None))


def levels_of(photograph: Any, index: int, channels: int = 1) -> Tensor:
    """(C, H, W) float64, with white at 255, and NaN for each bad pixel.

    White was 1, 255 or 65535: the first that no other pixel is far above.
    """
    pixels = Reader(channels).image(photograph, f"photograph {index}").detach().cpu().double()
    pixels = pixels.masked_fill(torch.from_numpy(bad_pixels(pixels.numpy())), torch.nan)
    peak = float(pixels.nan_to_num(0).max())
    return pixels * (255 if peak < 2 else 1 if peak < 256 else 255 / max(65535, peak))


@dataclass(frozen=True)
class PhotoWindows:
    """The windows on a regular grid in each view."""

    windows: Tensor  # (views, down, across, C, h, w) in levels, sharing memory with the views
    roughness: Tensor  # (views, down, across); infinite if flat or off the photograph

    def draw(self, roughest: float, count: int, generator: torch.Generator) -> Tensor:
        """Up to ``count`` (C, h, w) windows that are usable and no rougher than this."""
        among = (self.roughness.isfinite() & (self.roughness <= roughest)).nonzero()
        return self.windows[*among[torch.randperm(len(among), generator=generator)[:count]].T]


def rotated_windows(source: Any, shape: Shape, generator: torch.Generator) -> PhotoWindows:
    if not len(photographs := photographs_for(source, shape[0])):
        raise InputError("there are no background photographs; give some `photographs`")
    size, n_views = shape[1:], max(len(BUNDLED), 3 * N_VIEWS // max(3, shape[0]))
    side = max(VIEW_SIDE, 2 * max(size))
    stride = max(2, min(size) // 8)
    chosen = torch.randperm(len(photographs), generator=generator)[:n_views].tolist()
    views, roughness = [], []
    for index in chosen:
        photograph = levels_of(photographs[index], index, shape[0])
        low = photograph.nan_to_num(math.inf).min()
        reach = float((photograph - low).nan_to_num(0).max())
        count = n_views // len(chosen)
        pixels, outside = _views(stretch(photograph, low, reach), count, side, generator)
        views.append((reach * pixels).float())
        roughness.append(window_roughness(pixels, outside, size, stride)[:, 0].float())
    windows = torch.cat(views).unfold(2, size[0], stride).unfold(3, size[1], stride).movedim(1, 3)
    found = PhotoWindows(windows, torch.cat(roughness))
    if not found.roughness.isfinite().any():
        raise InputError(
            f"the background photographs are flat, or too small for turned {format_size(size)} "
            "windows; give larger `photographs`, or use the grf `background`"
        )
    return found


def _views(
    photograph: Tensor, count: int, side: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """(count, C, side, side) pixels, and which of them lie off the photograph or are missing."""
    draws = torch.rand(count, 3, generator=generator, dtype=torch.float64)
    last = draws.new_tensor(photograph.shape[:0:-1]) - 1
    centres = last / 2 + (draws[:, :2] - 0.5) * (last - side / 2).clamp(min=0)
    points = affine_grid((side, side), draws.new_ones(count), 360 * draws[:, 2])
    points = points + centres[:, None, None]
    pixels = sample(photograph[None], points.reshape(1, -1, side, 2))
    pixels = pixels.view(-1, count, side, side).transpose(0, 1)
    outside = ((points < 0) | (points > last)).any(-1)[:, None]
    return pixels.nan_to_num(0), outside | pixels[:, :1].isnan()


def window_roughness(images: Tensor, outside: Tensor, size: Size, stride: int) -> Tensor:
    """Equation 3.5 for the windows of (B, C, H, W) images: the steepest gradient / the deviation.

    Gradients are forward differences within the window. The deviation is about each channel's mean.
    """

    def pool(function: Any, values: Tensor, window: Size) -> Tensor:
        for side in window:  # always down the rows, where a reduction vectorizes
            values = function(values.contiguous().unfold(2, side, stride).mT, 3).mT
        return values

    down, across = images.diff(dim=2)[..., :-1], images.diff(dim=3)[..., :-1, :]
    slopes = (down.square() + across.square()).amax(1, keepdim=True)
    steepest = pool(torch.amax, slopes, (size[0] - 1, size[1] - 1))
    variance = pool(torch.mean, images.square(), size) - pool(torch.mean, images, size).square()
    variance = variance.mean(1, keepdim=True)
    unusable = (variance < FLAT_DEVIATION**2) | (pool(torch.mean, outside.float(), size) > 0)
    return (steepest / variance).sqrt().masked_fill(unusable, math.inf)
