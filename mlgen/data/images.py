"""Image files as pixels, upright and at their full depth."""

import bz2
import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor

from mlgen.core.errors import InputError, first_line
from mlgen.core.images.colour import pixels_of
from mlgen.core.images.storage import LargeImage, as_tensor
from mlgen.data import microscopy
from mlgen.data.tiffs import Tiff

TIFF_SUFFIXES = frozenset({".btf", ".tif", ".tiff"})
STACK_SUFFIXES = TIFF_SUFFIXES | microscopy.SUFFIXES
SUFFIXES = STACK_SUFFIXES | set(
    ".bmp .gif .jfif .jpe .jpeg .jpg .pbm .pgm .png .pnm .ppm .webp".split()  # noqa: SIM905
)
FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "WEBP")
MAX_IMAGE_PIXELS = 2**26


class ImageFile:
    """The frames of one file. Only a TIFF or an MRC file can have several."""

    def __init__(self, path: Path) -> None:
        self.path, self._sections = path, None
        self._tiff: Tiff | None = None
        with _named(path):
            if path.suffix.lower() in microscopy.SUFFIXES:
                self._sections = microscopy.read_sections(path)
                return
            # FERET keeps each photograph in a .bz2 file.
            self._unpacked = bz2.decompress(path.read_bytes()) if path.suffix == ".bz2" else None
            with self._open() as file:
                is_tiff = file.read(2) in (b"II", b"MM")
            self._tiff = Tiff(self._open() if self._unpacked else path) if is_tiff else None

    def __len__(self) -> int:
        frames = self._tiff if self._sections is None else self._sections
        return 1 if frames is None else len(frames)

    def large(self, frame: int, colour: bool) -> LargeImage | None:
        """A TIFF's frame that is too large to hold, to be read a block at a time."""
        if self._tiff is None or math.prod(size := self._tiff.size(frame)) <= MAX_IMAGE_PIXELS:
            return None
        tiff = self._tiff

        def block(rows: range, columns: range) -> Tensor:
            with _named(self.path):
                return as_tensor(tiff.read_block(frame, colour, rows, columns))

        return LargeImage(size, block)

    def read(self, frame: int, colour: bool = False, max_pixels: int = MAX_IMAGE_PIXELS) -> Tensor:
        """(C, H, W) pixels in the file's own units. A larger frame is refused from its header."""
        with _named(self.path):
            if self._sections is not None:
                _check_size(*self._sections.shape[1:], max_pixels)  # type: ignore[call-arg]
                return as_tensor(self._sections[frame, None])
            if self._tiff is None:
                with self._open() as file:
                    return as_tensor(_decode(file, colour, max_pixels))
            _check_size(*self._tiff.size(frame), max_pixels)
            return as_tensor(self._tiff.read(frame, colour))

    def _open(self) -> io.BufferedIOBase:
        return self.path.open("rb") if self._unpacked is None else io.BytesIO(self._unpacked)


def read_image(path: Path) -> Tensor:
    """(H, W), from a file of one image."""
    file = ImageFile(path)
    if len(file) > 1:
        raise InputError(f"{path} holds {len(file)} images, where one is needed; split it")
    return file.read(0)[0]


@contextmanager
def _named(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{path} {error}") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InputError(f"{path} {_too_large('too many pixels')}") from None
    except Exception as error:  # decoders raise many kinds for damaged files
        unknown = isinstance(error, Image.UnidentifiedImageError)
        reason = "it is empty, or in an unknown format" if unknown else first_line(error)
        raise InputError(
            f"{path} cannot be read as an image ({reason}); save it again, or remove it"
        ) from error


def _decode(file: io.BufferedIOBase, colour: bool, max_pixels: int) -> np.ndarray:
    image = Image.open(file, formats=FORMATS)  # type: ignore[arg-type]
    _check_size(image.height, image.width, max_pixels)
    # A camera's JPEG may carry previews as further frames.
    if image.format != "MPO" and (frames := getattr(image, "n_frames", 1)) > 1:
        raise InputError(
            f"is an animation of {frames} frames; save them as a TIFF, or one to a file"
        )
    if image.format == "PNG" and image.mode != "I;16" and ";16" in str(image.tile[0].args):
        import imagecodecs  # Pillow would keep only 8 of a colour's 16 bits

        file.seek(0)
        return pixels_of(image, colour, imagecodecs.png_decode(file.read()))
    return pixels_of(image, colour)


def _check_size(height: int, width: int, max_pixels: int) -> None:
    if height * width > MAX_IMAGE_PIXELS:
        raise _too_large(f"{height}x{width} pixels")
    if height * width > max_pixels:
        raise InputError(
            f"is {height}x{width}, too large for a patch (the limit is {max_pixels:,} pixels); "
            "crop it, or shrink it, as with `read_patches(size=[32,32])`"
        )


def _too_large(size: str) -> InputError:
    return InputError(
        f"has {size} (the limit is {MAX_IMAGE_PIXELS:,}); crop it, "
        "or for detect save it as a tiled TIFF"
    )
