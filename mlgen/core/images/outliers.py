"""Bad pixels in whole images: missing ones, hot ones, and undeclared no-data values."""

import math

import numpy as np
import torch
from torch import Tensor

from mlgen.core.devices import upload
from mlgen.core.images.patches import Size
from mlgen.core.images.resizing import resize

SAMPLE, GLANCE = 2**16, 2**12
FEW_VALUES = 16  # at least this many distinct values may be outliers, or a hundredth of all
ORDINARY_REACH = 4  # times as far from the typical value as all but those few
NO_DATA_GAP = 8  # ordinary ranges
EXTREME_SHARE = 0.01  # of the pixels, at each end
SOLID_SHARE = 0.1  # of the extreme pixels that form larger things, at each end
SPECK_SIDE = 13  # a speck has fewer pixels than a line across a square of this side


def ordinary_range(pixels: np.ndarray) -> tuple[float, float]:
    """The least and the greatest value, but for a few that are far from all the others."""
    least, most = _ordinary_bounds(_sample(pixels))
    ordinary = pixels[(pixels > least) & (pixels < most)]
    return (float(ordinary.min()), float(ordinary.max())) if ordinary.size else (0.0, 0.0)


def _ordinary_bounds(sample: np.ndarray) -> tuple[float, float]:
    """Distinct values count, not pixels, as a no-data value may fill most of an image."""
    values, counts = np.unique(sample, return_counts=True)
    least, most = -np.inf, np.inf
    if len(values) > 1:
        weights = np.minimum(counts, 1 + counts.sum() // 100)
        typical = values[np.searchsorted(weights.cumsum(), weights.sum() / 2)]
        order = np.argsort(distances := abs(values - typical), kind="stable")
        half = int(np.searchsorted(weights[order].cumsum(), weights.sum() / 2))
        rank = max(1, half, len(values) - 1 - max(FEW_VALUES, len(values) // 100))
        reach = ORDINARY_REACH * distances[order[rank]]
        least, most = typical - reach, typical + reach
    return least, most


def plain_range(image: np.ndarray) -> tuple[float, float] | None:
    """A (C, H, W) image's least and greatest value, if a glance shows that no pixel is bad."""
    step, ends = max(1, math.isqrt(image[0].size // GLANCE)), []
    for band in image:
        ends.append(own := np.array([band.min(), band.max()], np.float64))
        values = np.sort(band[::step, ::step], None).astype(np.float64)
        if len(values) < GLANCE // 4 or not abs(own).max() < 1e30:
            return None
        # Against the bulk of the pixels and of the distinct values, more strictly than below.
        for some, share in ((values, 0.015), (values[np.diff(values, append=np.inf) > 0], 0.1)):
            skipped = int(share * len(some))
            if _beyond(own, some[skipped], some[-1 - skipped], 0.95).any():
                return None
        if len(some) < 10 * FEW_VALUES:  # a tenth of them is then fewer than may be outliers
            least, most = _ordinary_bounds(values)
            if not least < own[0] <= own[1] < most:
                return None
    return (low, high) if (low := float(np.min(ends))) < (high := float(np.max(ends))) else None


def bad_pixels(image: np.ndarray) -> np.ndarray:
    """(H, W) which pixels are missing, or would outweigh everything else that the image shows.

    Of a (C, H, W) image, those that are so in any channel.
    """
    if image.ndim == 3:
        if plain_range(image):
            return np.zeros(image.shape[1:], bool)
        return np.any([bad_pixels(band) for band in image], 0)
    missing = ~np.isfinite(image)
    if missing.all():
        return missing
    image = image.astype(np.float64)
    low, high = ordinary_range(image)
    no_data = ~missing & (high > low) & _beyond(image, low, high, NO_DATA_GAP)
    bad = missing | no_data
    bad |= _specks(image, ~bad)
    # On a page that is otherwise blank or mere noise, the outliers are the picture.
    return bad if np.array_equal(bad, missing) or _has_structure(image, ~bad) else missing


def filled(image: np.ndarray, holes: np.ndarray) -> np.ndarray:
    """Each hole takes the nearest other pixel's value, which makes no edge at its rim."""
    if not holes.any():
        return image
    if holes.all():
        return np.zeros_like(image)
    from scipy.ndimage import distance_transform_edt

    return image[..., *distance_transform_edt(holes, return_distances=False, return_indices=True)]


def mended(images: Tensor) -> tuple[Tensor, Tensor | None]:
    """(n, C, H, W) images with their bad pixels filled, and a mask of those if there are any."""
    planes = images.detach().cpu().numpy()
    holes = np.stack([bad_pixels(plane) for plane in planes])
    if not holes.any():
        return images, None
    whole = np.stack([filled(*pair) for pair in zip(planes, holes, strict=True)])
    return upload(torch.from_numpy(whole), images.device), torch.from_numpy(holes[:, None])


def mostly_known(holes: Tensor, size: Size) -> Tensor:
    """Which pixels of a resized image show more of the image than of its filled holes."""
    return resize(holes.float(), size) <= 0.5


def in_windows(mask: Tensor, size: Size) -> Tensor:
    """Whether each window of an (H, W) mask holds a marked pixel."""
    return mask.unfold(0, size[0], 1).any(2).unfold(1, size[1], 1).any(2)


def _sample(pixels: np.ndarray) -> np.ndarray:
    # An odd step does not keep to the same columns of an even width.
    some = pixels.ravel()[:: (pixels.size // SAMPLE) | 1]
    return some[np.isfinite(some)].astype(np.float64)


def _beyond(image: np.ndarray, low: float, high: float, ranges: float) -> np.ndarray:
    return (image < low - ranges * (high - low)) | (image > high + ranges * (high - low))


def _specks(image: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Small clusters that lie far outside the range of everything larger."""
    values = np.sort(_sample(image[known]))
    trimmed = int(np.ceil(EXTREME_SHARE * len(values)))
    if len(values) <= 2 * trimmed:
        return np.zeros_like(known)
    low, high = values[trimmed], values[-1 - trimmed]
    if not (extreme := known & _beyond(image, low, high, 1)).any():
        return extreme
    from scipy.ndimage import maximum_filter, uniform_filter

    crowding = uniform_filter(extreme.astype(np.float32), SPECK_SIDE, mode="constant")
    solid = extreme & (crowding * SPECK_SIDE**2 > SPECK_SIDE - 0.5)
    solid = extreme & maximum_filter(solid, SPECK_SIDE)  # with the ends of lines
    if solid.any():  # a speck that touches such a thing is still one
        ends = np.quantile(image[solid], [SOLID_SHARE, 1 - SOLID_SHARE])
        low, high = min(low, ends[0]), max(high, ends[1])
    return known & _beyond(image, low, high, 1)


def _has_structure(image: np.ndarray, known: np.ndarray) -> bool:
    """Whether neighbouring pixels are more alike than chance would make them."""
    centred = np.where(known, image - image[known].mean(), 0)
    alike = (centred[1:] * centred[:-1]).sum() + (centred[:, 1:] * centred[:, :-1]).sum()
    return bool(alike > 2 * max(0.05, 4 / np.sqrt(known.sum())) * np.square(centred).sum())
