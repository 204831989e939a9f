"""The images in a TIFF file, through tifffile."""

import math
import struct
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from mlgen.core.errors import InputError
from mlgen.core.images.colour import grey_over_white, upright
from mlgen.core.images.storage import HELD_BYTES, check_room

# What slide scanners call the pictures that they keep beside the specimen's.
SIDE_PICTURES = ("thumbnail", "label", "macro", "overview")
MOST_CHANNELS = 4
JPEG = (COMPRESSION.JPEG, COMPRESSION.OJPEG, COMPRESSION.ALT_JPEG, COMPRESSION.JPEG_LOSSY)


@dataclass(frozen=True)
class Run:
    """Frames of one size: a page, or a series of pages that the file's metadata ties together."""

    source: Any  # a TiffPage or a TiffPageSeries
    order: list[int]  # of its axes: the frames', then Y, X and the bands'
    frames: tuple[int, ...]
    size: tuple[int, int]

    @classmethod
    def of(cls, source: Any, tiff: tifffile.TiffFile) -> "Run":
        lengths = dict(enumerate(source.shape))
        y, x = source.axes.rindex("Y"), source.axes.rindex("X")
        others = [axis for axis in lengths if axis not in (y, x)]
        names = "CS" if _has_channels(source, tiff) else "S"
        bands = [axis for name in names for axis in others if source.axes[axis] == name]
        stacked = [axis for axis in others if axis not in bands]
        frames = tuple(lengths[axis] for axis in stacked)
        return cls(source, [*stacked, y, x, *bands], frames, (lengths[y], lengths[x]))

    def __len__(self) -> int:
        return math.prod(self.frames)

    def read(self) -> np.ndarray:
        """A large one is mapped, from a temporary file if it has to be decoded."""
        is_large = self.source.nbytes > HELD_BYTES and len(self) > 1
        if is_large and not self.source.keyframe.is_memmappable:
            check_room(self.source.nbytes)
        pixels = self.source.asarray(out="memmap" if is_large else None)
        return pixels.reshape(self.source.shape).transpose(self.order)

    def grey(self, pixels: np.ndarray, index: int) -> np.ndarray:
        """One frame of what ``read`` gave."""
        page, frame = self.source.keyframe, pixels[np.unravel_index(index, self.frames)]
        channels = np.moveaxis(frame.reshape(*self.size, -1, page.samplesperpixel), 2, 0)
        greys = [_grey(channel, page) for channel in channels]
        grey = greys[0] if len(greys) == 1 else np.mean(greys, 0, _float_for(greys[0]))
        return upright(grey, page.tags.valueof("Orientation"))


class Tiff:
    """A file's frames, as grey. The file is open only while one is read."""

    def __init__(self, source: Any) -> None:
        # Each file of an OME set would otherwise stand for the whole set.
        with tifffile.TiffFile(source, _multifile=False) as self._file:
            self._runs = _runs(self._file)
        self._starts = np.cumsum([0, *map(len, self._runs)])
        self._held: tuple[Run, np.ndarray] | None = None
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return int(self._starts[-1])

    def size(self, frame: int) -> tuple[int, int]:
        return self._locate(frame)[0].size

    def read(self, frame: int) -> np.ndarray:
        run, index = self._locate(frame)
        with self._lock, self._file.filehandle as handle:
            handle.open()
            if self._held is None or self._held[0] is not run:
                self._held = run, run.read()
            return np.array(run.grey(self._held[1], index))

    def _locate(self, frame: int) -> tuple[Run, int]:
        number = int(np.searchsorted(self._starts, frame, "right")) - 1
        return self._runs[number], frame - self._starts[number]


def _runs(tiff: tifffile.TiffFile) -> list[Run]:
    """In the file's order, without previews and masks."""
    _check_whole(tiff)
    if tiff.series[0].kind in ("generic", "uniform"):  # no metadata: tifffile groups by shape
        sources: list[Any] = list(_pages(tiff.pages))
    else:
        sources = [series for series in tiff.series if series.name.lower() not in SIDE_PICTURES]
    sources = [source for source in sources or tiff.series if not source.keyframe.is_mask]
    full = [source for source in sources if not source.keyframe.is_reduced]
    return [Run.of(source, tiff) for source in full or sources[:1]]


def _pages(pages: Any) -> Iterator[tifffile.TiffPage]:
    for page in (page.aspage() for page in pages):
        yield page
        if page.is_reduced:  # a camera keeps the picture itself below its preview
            yield from _pages(page.pages or ())


def _check_whole(tiff: tifffile.TiffFile) -> None:
    """tifffile only logs a chain of pages that breaks off, and would give fewer frames."""
    tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
    (following,) = struct.unpack(tiff.tiff.offsetformat, tiff.filehandle.read(tiff.tiff.offsetsize))
    # ImageJ's largest stacks have one page, and the frames after it.
    promised = (tiff.imagej_metadata or {}).get("images", 1)
    held = sum(series.size // series.keyframe.size for series in tiff.series)
    has_more = tiff.filehandle.size > 2 * held * tiff.pages.first.nbytes + 2**16
    breaks_off = following >= tiff.filehandle.size or (following and len(tiff.pages) > 1)
    if breaks_off or (held < promised and has_more):
        raise InputError("is cut short, and has lost some of its pages; copy it again")


def _has_channels(source: Any, tiff: tifffile.TiffFile) -> bool:
    """Writers call a plain stack's axis C if they are not told what it is."""
    if "C" not in source.axes or set(source.axes) - set("CYXS"):
        return True
    if tiff.is_imagej and not tiff.is_ome:
        return (tiff.imagej_metadata or {}).get("mode") in ("composite", "color")
    return source.shape[source.axes.index("C")] <= MOST_CHANNELS


def _grey(samples: np.ndarray, page: tifffile.TiffPage) -> np.ndarray:
    """(H, W) from (H, W, samples). Only a band that the file calls alpha is one."""
    extras = dict(enumerate(page.extrasamples, samples.shape[2] - len(page.extrasamples)))
    alphas = [band for band, kind in extras.items() if kind != EXTRASAMPLE.UNSPECIFIED]
    alpha = samples[..., alphas[0]] if alphas else None
    bands = np.delete(samples, alphas, 2) if alphas else samples
    premultiplied = bool(alphas) and extras[alphas[0]] == EXTRASAMPLE.ASSOCALPHA
    grey = grey_over_white(_colours(bands, page), alpha, premultiplied)
    if (text := page.tags.valueof("GDAL_NODATA")) is not None:
        with np.errstate(over="ignore"):
            is_no_data = bands == float(str(text).replace(",", "."))
        # Without a sign, the value is also an ordinary level of any one band.
        missing = is_no_data.all(2) if bands.dtype.kind == "u" else is_no_data.any(2)
        if missing.any():
            return np.where(missing, np.nan, grey.astype(_float_for(grey)))
    return grey


def _colours(bands: np.ndarray, page: tifffile.TiffPage) -> np.ndarray:
    """(H, W, 1 or 3) grey or RGB."""
    kind = page.photometric
    if kind == PHOTOMETRIC.PALETTE and page.colormap is not None:
        table = page.colormap >> 8 if page.colormap.max() > 255 else page.colormap
        return table.T.astype(np.uint8)[bands[..., 0].astype(np.intp)]
    if page.bitspersample in (1, 2, 4):
        bands = bands.astype(np.uint8) * np.uint8(255 // (2**page.bitspersample - 1))
    white = np.iinfo(bands.dtype).max if bands.dtype.kind == "u" else 1
    # JPEG's decoder has already turned YCbCr into RGB.
    if kind == PHOTOMETRIC.RGB or (kind == PHOTOMETRIC.YCBCR and page.compression in JPEG):
        return bands[..., :3]
    if kind == PHOTOMETRIC.SEPARATED and bands.shape[2] >= 4:
        paper = white - bands.astype(_float_for(bands))
        return paper[..., :3] * paper[..., 3:4] / white
    if kind == PHOTOMETRIC.MINISWHITE:
        return white - bands[..., :1].astype(_float_for(bands))
    if kind == PHOTOMETRIC.MINISBLACK and bands.shape[2] > 2:
        return bands.mean(2, _float_for(bands), keepdims=True)
    return bands[..., :1]  # which in YCbCr and Lab is the brightness


def _float_for(pixels: np.ndarray) -> np.dtype:
    return np.promote_types(pixels.dtype, np.float32)
