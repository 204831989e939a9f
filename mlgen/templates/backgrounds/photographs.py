"""Windows of randomly rotated photographs, with a measure of how smooth each is."""

import math
from dataclasses import dataclass
from typing import Any, Protocol, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, max_pool2d
from torch.utils.data import IterableDataset

from mlgen.core.errors import InputError
from mlgen.core.images.forms import Reader, grey_image
from mlgen.core.images.outliers import bad_pixels
from mlgen.core.images.patches import Size, as_patches, format_size
from mlgen.core.images.storage import as_tensor
from mlgen.templates.poses.warps import affine_grid, sample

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


def bundled_photographs() -> list[Tensor]:
    """The photographs that ship with scikit-image, in grey levels from 0 to 255."""
    from skimage import color, data

    images = [getattr(data, name)() for name in BUNDLED]
    return [as_tensor(255 * color.rgb2gray(i) if i.ndim == 3 else i) for i in images]


def as_photographs(source: Any) -> Photographs:
    """Images in any form, as ones that can be picked by number."""
    is_numbered = hasattr(source, "__getitem__") and hasattr(source, "__len__")
    if is_numbered and not isinstance(source, str | Tensor | np.ndarray | IterableDataset):
        return cast(Photographs, source)
    return as_patches(source, Reader())


def grey_levels(photograph: Any, index: int) -> Tensor:
    """(H, W) float64, with white at 255, and NaN for each bad pixel.

    White was 1, 255 or 65535: the first that no other pixel is far above.
    """
    pixels = grey_image(photograph, f"photograph {index}").detach().cpu().double()
    pixels = pixels.masked_fill(torch.from_numpy(bad_pixels(pixels.numpy())), torch.nan)
    peak = float(pixels.nan_to_num(0).max())
    return pixels * (255 if peak < 2 else 1 if peak < 256 else 255 / max(65535, peak))


@dataclass(frozen=True)
class PhotoWindows:
    """The windows on a regular grid in each view."""

    windows: Tensor  # (views, down, across, h, w) in grey levels, sharing memory with the views
    roughness: Tensor  # (views, down, across); infinite if flat or off the photograph

    def take(self, chosen: Tensor) -> Tensor:
        """(n, 1, h, w) windows, by their flat indices into ``roughness``."""
        return self.windows[torch.unravel_index(chosen, self.roughness.shape)][:, None]


def rotated_windows(
    photographs: Photographs, size: Size, generator: torch.Generator
) -> PhotoWindows:
    if not len(photographs):
        raise InputError("there are no background photographs; set background.path to some")
    side = max(VIEW_SIDE, 2 * max(size))
    stride = max(2, min(size) // 8)
    chosen = torch.randperm(len(photographs), generator=generator)[:N_VIEWS].tolist()
    views, roughness = [], []
    for index in chosen:
        photograph = grey_levels(photographs[index], index)
        low = photograph.nan_to_num(math.inf).min()
        reach = float((photograph - low).nan_to_num(0).max()) or 1
        count = N_VIEWS // len(chosen)
        pixels, outside = _views((photograph - low) / reach, count, side, generator)
        views.append((reach * pixels[:, 0]).float())
        roughness.append(window_roughness(pixels, outside, size, stride)[:, 0].float())
    windows = torch.cat(views).unfold(1, size[0], stride).unfold(2, size[1], stride)
    found = PhotoWindows(windows, torch.cat(roughness))
    if not found.roughness.isfinite().any():
        raise InputError(
            f"the background photographs are flat, or too small for turned {format_size(size)} "
            "windows; set background.path to larger photographs, or use background=grf"
        )
    return found


def _views(
    photograph: Tensor, count: int, side: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """(count, 1, side, side) pixels, and which of them lie off the photograph or are missing."""
    draws = torch.rand(count, 3, generator=generator, dtype=torch.float64)
    last = draws.new_tensor(photograph.shape[::-1]) - 1
    centres = last / 2 + (draws[:, :2] - 0.5) * (last - side / 2).clamp(min=0)
    points = affine_grid((side, side), draws.new_ones(count), 360 * draws[:, 2])
    points = points + centres[:, None, None]
    pixels = sample(photograph[None, None], points.reshape(1, -1, side, 2))
    pixels = pixels.view(count, 1, side, side)
    outside = ((points < 0) | (points > last)).any(-1)[:, None]
    return pixels.nan_to_num(0), outside | pixels.isnan()


def window_roughness(images: Tensor, outside: Tensor, size: Size, stride: int) -> Tensor:
    """Equation 3.5 for the windows of (B, 1, H, W) images: the steepest gradient / the deviation.

    Gradients are forward differences within the window.
    """

    def pool(function: Any, values: Tensor, window: Size) -> Tensor:
        rows = function(values, (window[0], 1), (stride, 1))
        return function(rows, (1, window[1]), (1, stride))

    down, across = images.diff(dim=2)[..., :-1], images.diff(dim=3)[..., :-1, :]
    steepest = pool(max_pool2d, down.square() + across.square(), (size[0] - 1, size[1] - 1))
    variance = pool(avg_pool2d, images.square(), size) - pool(avg_pool2d, images, size).square()
    unusable = (variance < FLAT_DEVIATION**2) | (pool(avg_pool2d, outside.float(), size) > 0)
    return (steepest / variance).sqrt().masked_fill(unusable, math.inf)
