"""One image file as grey pixels, upright and at its full depth."""

import bz2
import warnings
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from mlgen.errors import InputError, first_line
from mlgen.storage import as_tensor

SUFFIXES = frozenset(
    ".bmp .gif .jfif .jpe .jpeg .jpg .pbm .pgm .png .pnm .ppm .tif .tiff .webp".split()  # noqa: SIM905
)
FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
MAX_IMAGE_PIXELS = 2**26


def read_image(path: Path, max_pixels: int = MAX_IMAGE_PIXELS) -> Tensor:
    """(H, W) brightness in the file's own units. A larger image is refused from its header."""
    try:
        # FERET keeps each photograph in a .bz2 file.
        opener: Any = bz2.open if path.suffix == ".bz2" else open
        with opener(path, "rb") as file, warnings.catch_warnings(action="ignore"):
            return as_tensor(_decode(file, max_pixels))
    except InputError as error:
        raise InputError(f"{path} {error}") from None
    except Image.DecompressionBombError:
        raise InputError(f"{path} {_too_large('too many pixels')}") from None
    except Exception as error:  # decoders raise many kinds for damaged files
        unknown = isinstance(error, Image.UnidentifiedImageError)
        reason = "it is empty, or in an unknown format" if unknown else first_line(error)
        raise InputError(
            f"{path} cannot be read as an image ({reason}); save it again, or remove it"
        ) from error


def to_grey(pixels: np.ndarray) -> np.ndarray:
    """(..., channels) grey or RGB, with or without alpha, as (...) luma over a white page."""
    channels, dtype = pixels.shape[-1], pixels.dtype
    if channels == 1:
        return pixels[..., 0]
    # Whole-number weights keep a grey picture that was saved in colour exactly as it was.
    weights = np.array([299.0, 587.0, 114.0] if channels > 2 else [1000.0])
    grey = sum(pixels[..., i] * weights[i : i + 1] for i in range(len(weights))) / weights.sum()
    if channels % 2 == 0:
        alpha = pixels[..., -1].astype(np.float64)
        white = np.iinfo(dtype).max if dtype in (np.uint8, np.uint16) else alpha.max(initial=1)
        grey += (white - grey) * (1 - alpha / white)
    return grey.astype(np.promote_types(dtype, np.float32))


def _decode(file: BinaryIO, max_pixels: int) -> np.ndarray:
    is_tiff = file.read(2) in (b"II", b"MM")
    file.seek(0)
    if is_tiff and (deep := _decode_deep_tiff(file, max_pixels)) is not None:
        return deep
    image = Image.open(file, formats=FORMATS)
    # A camera's JPEG may carry previews as further frames.
    frames = 1 if image.format in ("MPO", "TIFF") else getattr(image, "n_frames", 1)
    _check_header(image.height, image.width, frames, max_pixels)
    if image.format == "PNG" and image.mode != "I;16" and ";16" in str(image.tile[0].args):
        import imagecodecs  # Pillow would keep only 8 of a colour's 16 bits

        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        file.seek(0)
        return _upright(to_grey(imagecodecs.png_decode(file.read())), orientation)
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):
        return np.asarray(image)
    if image.has_transparency_data:
        return to_grey(np.asarray(image.convert("RGBA")))
    if image.mode in ("1", "L"):
        return np.asarray(image.convert("L"))
    return to_grey(np.asarray(image.convert("RGB")))


def _decode_deep_tiff(file: BinaryIO, max_pixels: int) -> np.ndarray | None:
    """A TIFF of signed, float or more than 8 bits, many of which Pillow misreads; else None."""
    import tifffile

    with tifffile.TiffFile(file) as tiff:
        page = tiff.pages.first
        frames = sum(not other.aspage().is_reduced for other in tiff.pages)
        _check_header(page.imagelength, page.imagewidth, frames, max_pixels)
        if page.dtype in (np.uint8, np.bool_) and page.samplesperpixel <= 4:
            return None
        photometric = tifffile.PHOTOMETRIC
        known = (photometric.MINISWHITE, photometric.MINISBLACK, photometric.RGB)
        if page.photometric not in known or page.samplesperpixel > 4:
            raise InputError("is a deep TIFF that is neither grey nor RGB; save it as one of those")
        pixels = page.asarray()
        orientation = page.tags.valueof("Orientation", 1)
    grey = to_grey(np.moveaxis(pixels, page.axes.index("S"), -1)) if "S" in page.axes else pixels
    if page.photometric == photometric.MINISWHITE:
        grey = -grey.astype(np.float64)
    return _upright(grey, orientation)


def _upright(grey: np.ndarray, orientation: int) -> np.ndarray:
    """Apply an EXIF orientation."""
    grey = grey.T if orientation in (5, 6, 7, 8) else grey
    grey = grey[::-1] if orientation in (3, 4, 7, 8) else grey
    return grey[:, ::-1] if orientation in (2, 3, 6, 7) else grey


def _check_header(height: int, width: int, frames: int, max_pixels: int) -> None:
    if height * width > MAX_IMAGE_PIXELS:
        raise _too_large(f"{height}x{width} pixels")
    if height * width > max_pixels:
        raise InputError(
            f"is {height}x{width}, too large for a patch (the limit is {max_pixels:,} pixels); "
            "crop it, or shrink it with data.size, such as data.size=[32,32]"
        )
    if frames > 1:
        raise InputError(f"holds {frames} images; save one to a file, or the stack as .npy")


def _too_large(size: str) -> InputError:
    return InputError(f"has {size} (the limit is {MAX_IMAGE_PIXELS:,}); crop it, or remove it")
