"""From colour, transparency and an EXIF orientation to upright pixels, in grey or in colour."""

from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor

from mlgen.core.images.storage import as_tensor

# Whole numbers keep a grey picture that was saved in colour exactly as it was.
LUMA_WEIGHTS = (299, 587, 114)


def luma(bands: Any) -> Any:
    """Of red, green and blue floating-point arrays or tensors."""
    total, *others = (band * weight for band, weight in zip(bands, LUMA_WEIGHTS, strict=True))
    for other in others:
        total += other
    total /= 1000
    return total


def grey_of_bands(pixels: Tensor | np.ndarray) -> Tensor:
    """(n, H, W) luma of (n, 3 or 4, H, W). A fourth band may be anything, so it is left out."""
    bands = as_tensor(pixels).unbind(1)[:3]
    if bands[0].dtype == torch.uint8:  # float32 holds these sums exactly
        return luma(band.float() for band in bands)
    narrow = pixels.itemsize <= 2 or bands[0].dtype == torch.float32
    return luma(band.double() for band in bands).to(torch.float32 if narrow else torch.float64)


def on_white(
    bands: np.ndarray, colour: bool, alpha: np.ndarray | None = None, premultiplied: bool = False
) -> np.ndarray:
    """(C, H, W) bands on a white page. Without ``colour``, three become their luma."""
    is_made_grey = len(bands) == 3 and not colour
    if alpha is None and not is_made_grey:
        return bands
    shown = luma(b.astype(float) for b in bands)[None] if is_made_grey else bands.astype(float)
    if alpha is not None:
        white = np.iinfo(alpha.dtype).max if alpha.dtype.kind == "u" else alpha.max(initial=1)
        shown += (white if premultiplied else white - shown) * (1 - alpha.astype(float) / white)
    return shown.astype(np.promote_types(bands.dtype, np.float32))


def pixels_of(image: Image.Image, colour: bool, decoded: np.ndarray | None = None) -> np.ndarray:
    """(1 or 3, H, W), upright. ``decoded`` stands in for what Pillow would make of the pixels."""
    image.load()  # which turns a TIFF upright, and removes its orientation
    if decoded is None and image.mode.startswith(("I", "F")):
        decoded = np.asarray(image)
    elif decoded is None:
        mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
        decoded = np.asarray(image.convert(mode + "A" * image.has_transparency_data))
    bands = np.moveaxis(np.atleast_3d(decoded), 2, 0)
    shown = on_white(bands, colour) if len(bands) % 2 else on_white(bands[:-1], colour, bands[-1])
    # Not ImageOps.exif_transpose: it writes the tags back, and fails on any that is mistyped.
    try:
        return upright(shown, image.getexif().get(ExifTags.Base.Orientation))
    except (SyntaxError, ValueError):  # the block is no EXIF, which a viewer ignores too
        return shown


def upright(bands: np.ndarray, orientation: Any) -> np.ndarray:
    bands = bands.swapaxes(1, 2) if orientation in (5, 6, 7, 8) else bands
    bands = bands[:, ::-1] if orientation in (3, 4, 7, 8) else bands
    return bands[:, :, ::-1] if orientation in (2, 3, 6, 7) else bands


def alpha_of(image: Image.Image) -> np.ndarray | None:
    """(1, H, W) bytes, upright, if the image has any transparency."""
    if not image.has_transparency_data:
        return None
    return pixels_of(image, False, np.asarray(image.convert("RGBA"))[..., 3])
