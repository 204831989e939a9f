"""From colour, transparency and an EXIF orientation to upright grey pixels."""

from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor

from mlgen.core.images.storage import as_tensor

# Whole numbers keep a grey picture that was saved in colour exactly as it was.
LUMA_WEIGHTS = (299, 587, 114)


def luma(bands: Any) -> Any:
    """Of red, green and blue float64 arrays or tensors."""
    return sum(band * weight for band, weight in zip(bands, LUMA_WEIGHTS, strict=True)) / 1000


def grey_of_bands(pixels: Tensor | np.ndarray) -> Tensor:
    """(n, H, W) luma of (n, 3 or 4, H, W). A fourth band may be anything, so it is left out."""
    bands = as_tensor(pixels).unbind(1)[:3]
    narrow = pixels.itemsize <= 2 or bands[0].dtype == torch.float32
    return luma(band.double() for band in bands).to(torch.float32 if narrow else torch.float64)


def grey_over_white(
    colours: np.ndarray, alpha: np.ndarray | None = None, premultiplied: bool = False
) -> np.ndarray:
    """(H, W) from (H, W, bands): the luma of three, or the only one, on a white page."""
    if colours.shape[2] == 1 and alpha is None:
        return colours[..., 0]
    bands = (band.astype(np.float64) for band in np.moveaxis(colours, 2, 0))
    grey = luma(bands) if colours.shape[2] == 3 else next(bands)
    if alpha is not None:
        white = np.iinfo(alpha.dtype).max if alpha.dtype.kind == "u" else alpha.max(initial=1)
        grey += (white if premultiplied else white - grey) * (1 - alpha.astype(np.float64) / white)
    return grey.astype(np.promote_types(colours.dtype, np.float32))


def grey_of_picture(image: Image.Image) -> np.ndarray:
    image.load()  # which turns a TIFF upright, and removes its orientation
    if image.mode.startswith(("I", "F")):
        grey = np.asarray(image)
    elif image.has_transparency_data:
        pixels = np.asarray(image.convert("RGBA"))
        grey = grey_over_white(pixels[..., :3], pixels[..., 3])
    elif image.mode in ("1", "L"):
        grey = np.asarray(image.convert("L"))
    else:
        grey = grey_over_white(np.asarray(image.convert("RGB")))
    return upright(grey, orientation_of(image))


def orientation_of(image: Image.Image) -> Any:
    # Not ImageOps.exif_transpose: it writes the tags back, and fails on any that is mistyped.
    try:
        return image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError):  # the block is no EXIF, which a viewer ignores too
        return None


def upright(grey: np.ndarray, orientation: Any) -> np.ndarray:
    grey = grey.T if orientation in (5, 6, 7, 8) else grey
    grey = grey[::-1] if orientation in (3, 4, 7, 8) else grey
    return grey[:, ::-1] if orientation in (2, 3, 6, 7) else grey
