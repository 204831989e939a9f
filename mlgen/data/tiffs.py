"""The images in a TIFF file, through tifffile."""

import math
import struct
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import tifffile
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from mlgen.core.errors import InputError
from mlgen.core.images.colour import on_white, pixels_of, upright
from mlgen.core.images.storage import HELD_BYTES, check_room

# What slide scanners call the pictures that they keep beside the specimen's.
SIDE_PICTURES = ("thumbnail", "label", "macro", "overview")
MOST_CHANNELS = 4
MOST_SEGMENT_PIXELS = 2**26
PIL_MODES: dict[int, str] = {PHOTOMETRIC.YCBCR: "YCbCr", PHOTOMETRIC.CIELAB: "LAB"}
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

    def frame(self, pixels: np.ndarray, index: int, colour: bool) -> np.ndarray:
        """(C, H, W), of what ``read`` gave."""
        page, frame = self.source.keyframe, pixels[np.unravel_index(index, self.frames)]
        channels = frame.reshape(*self.size, -1, page.samplesperpixel).transpose(2, 3, 0, 1)
        bands = np.concatenate([_shown(channel, page, colour) for channel in channels])
        return upright(bands if colour else _mean(bands), page.tags.valueof("Orientation"))


class Tiff:
    """A file's frames. The file is open only while one is read."""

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

    def read(self, frame: int, colour: bool) -> np.ndarray:
        run, index = self._locate(frame)
        with self._lock, self._file.filehandle as handle:
            handle.open()
            if self._held is None or self._held[0] is not run:
                self._held = run, run.read()
            return run.frame(self._held[1], index, colour)

    def read_block(self, frame: int, colour: bool, rows: range, columns: range) -> np.ndarray:
        """(C, h, w), from only the tiles or strips that hold it."""
        run = self._locate(frame)[0]
        page = run.source.keyframe
        is_plain = len(run) == 1 and run.source.size == page.size and page.imagedepth == 1
        if not is_plain or page.tags.valueof("Orientation", 1) != 1:
            raise InputError("is too large to hold, and is not one upright page; save it as one")
        planes, _, height, width, samples = page.shaped
        block = np.zeros((planes, len(rows), len(columns), samples), page.dtype)
        tall, wide = (
            (page.tilelength, page.tilewidth) if page.is_tiled else (page.rowsperstrip, width)
        )
        if tall * wide > MOST_SEGMENT_PIXELS:
            raise InputError("is too large to hold, and has no small tiles; save it with tiles")
        counts = planes, math.ceil(height / tall), math.ceil(width / wide)
        down, across = (
            range(own[0] // n, own[-1] // n + 1) for own, n in ((rows, tall), (columns, wide))
        )
        with self._lock, self._file.filehandle as handle:
            handle.open()
            for plane, y, x in product(range(planes), down, across):
                index = int(np.ravel_multi_index((plane, y, x), counts))
                handle.seek(page.dataoffsets[index])
                content = handle.read(page.databytecounts[index]) or None
                segment = page.decode(content, index, jpegtables=page.jpegtables)[0]
                if segment is not None:  # a sparse file leaves blank tiles out
                    top, left = y * tall - rows.start, x * wide - columns.start
                    part = segment[
                        0, max(0, -top) : len(rows) - top, max(0, -left) : len(columns) - left
                    ]
                    target = block[plane, max(0, top) :, max(0, left) :]
                    target[: len(part), : part.shape[1]] = part
        bands = _shown(block.transpose(0, 3, 1, 2).reshape(-1, *block.shape[1:3]), page, colour)
        return bands if colour else _mean(bands)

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


def _shown(samples: np.ndarray, page: tifffile.TiffPage, colour: bool) -> np.ndarray:
    """(C, H, W) from (samples, H, W). Only a band that the file calls alpha is one."""
    extras = dict(enumerate(page.extrasamples, len(samples) - len(page.extrasamples)))
    alphas = [band for band, kind in extras.items() if kind != EXTRASAMPLE.UNSPECIFIED]
    alpha = samples[alphas[0]] if alphas else None
    bands = np.delete(samples, alphas, 0) if alphas else samples
    premultiplied = bool(alphas) and extras[alphas[0]] == EXTRASAMPLE.ASSOCALPHA
    shown = on_white(_colours(bands, page, colour), colour, alpha, premultiplied)
    if (text := page.tags.valueof("GDAL_NODATA")) is not None:
        with np.errstate(over="ignore"):
            is_no_data = bands == float(str(text).replace(",", "."))
        # Without a sign, the value is also an ordinary level of any one band.
        missing = is_no_data.all(0) if bands.dtype.kind == "u" else is_no_data.any(0)
        if missing.any():
            return np.where(missing, np.nan, shown.astype(_float_for(shown)))
    return shown


def _colours(bands: np.ndarray, page: tifffile.TiffPage, colour: bool) -> np.ndarray:
    """Grey or RGB; with ``colour``, any further bands too."""
    kind = page.photometric
    if kind == PHOTOMETRIC.PALETTE and page.colormap is not None:
        table = page.colormap >> 8 if page.colormap.max() > 255 else page.colormap
        return table.astype(np.uint8)[:, bands[0].astype(np.intp)]
    if page.bitspersample in (1, 2, 4):
        bands = bands.astype(np.uint8) * np.uint8(255 // (2**page.bitspersample - 1))
    white = np.iinfo(bands.dtype).max if bands.dtype.kind == "u" else 1
    # JPEG's decoder has already turned YCbCr into RGB.
    if kind == PHOTOMETRIC.RGB or (kind == PHOTOMETRIC.YCBCR and page.compression in JPEG):
        return bands if colour else bands[:3]
    if kind == PHOTOMETRIC.SEPARATED and len(bands) >= 4:
        paper = white - bands.astype(_float_for(bands))
        return paper[:3] * paper[3] / white
    if kind == PHOTOMETRIC.MINISWHITE:
        return white - bands[:1].astype(_float_for(bands))
    if kind == PHOTOMETRIC.MINISBLACK and (colour or len(bands) > 2):
        return bands if colour else _mean(bands)
    if colour and kind in PIL_MODES and len(bands) >= 3:
        raw = (bands[:3] // (1 + white // 256)).astype(np.uint8).transpose(1, 2, 0).tobytes()
        picture = Image.frombytes(PIL_MODES[kind], (bands.shape[2], bands.shape[1]), raw)
        return pixels_of(picture, colour)
    return bands[:1]  # which in YCbCr and Lab is the brightness


def _mean(bands: np.ndarray) -> np.ndarray:
    return bands if len(bands) == 1 else bands.mean(0, _float_for(bands), keepdims=True)


def _float_for(pixels: np.ndarray) -> np.dtype:
    return np.promote_types(pixels.dtype, np.float32)
