"""The windows of one size of patch, as flat lists: no padding, and no place that is not allowed.

Here a *window* is one warp at one place. A *frame* is a patch with the overhang's border of zeros.
Pixel ``n`` of window ``w`` lies at ``starts[w] + offsets[n]`` in the flattened frame.

With a *span* of 2, each pixel that a product reads serves two neighbours in a row, of which the
first is the *head*. Each row of a support then ends in a *gap*: one more pixel, of weight zero.
"""

from typing import NamedTuple

import numpy as np
from torch import from_numpy

from mlgen.core.images.patches import Size
from mlgen.core.vectors import LANES, SPAN, TILE
from mlgen.templates.poses.places import Places
from mlgen.templates.scoring.score import window_log_priors


class Heads(NamedTuple):
    """Of windows or of pixels. Warp ``v`` owns those from ``bounds[v]`` to ``bounds[v + 1]``."""

    bounds: np.ndarray
    positions: np.ndarray  # each warp's last comes TILE times more, so that a tile stays in frame
    steps: np.ndarray  # to the next head, in the list of them all

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self)


class Geometry(NamedTuple):
    """Warp ``v`` owns the entries from ``bounds[v]`` to ``bounds[v + 1]`` of each kind of list."""

    span: np.intp
    inside: np.ndarray  # (frame + LANES,) 1 in the patch, 0 elsewhere
    window_bounds: np.ndarray
    starts: np.ndarray
    anchors: np.ndarray  # the patch's pixel that is nearest the window's centre
    overlaps: np.ndarray  # v * J + j
    counts: np.ndarray  # pixels in the overlap
    log_priors: np.ndarray  # -log(count) / 2 - log(the warp's number of places)
    window_heads: Heads
    pixel_bounds: np.ndarray
    offsets: np.ndarray  # with the gaps
    pixel_heads: Heads
    run_bounds: np.ndarray
    run_offsets: np.ndarray  # the same pixels, as runs that each fit one vector
    run_lengths: np.ndarray


class Support(NamedTuple):
    """The pixels of every warp's support, in the order of the lists above."""

    pixels: tuple[np.ndarray, ...]  # warp, channel, row and column
    span: int
    slots: np.ndarray  # for each pixel, its place in the list with gaps
    length: int  # of that list
    run_starts: np.ndarray
    run_slots: np.ndarray  # for each pixel, its run * LANES + its lane


def support_of(places: Places) -> Support:
    warp, *_ = pixels = places.support_pixels()
    # Patches of a single size let a run go on into the next row, where the two adjoin.
    wide = (places.rows.canvas + 1, places.columns.canvas + 1)
    only = places.rows.smallest, places.columns.smallest
    offsets = _offsets(pixels, places, wide if places.rows.shifts else only)
    along, span = _along_rows(offsets, warp), SPAN if places.rows.shifts else 1
    slots = np.arange(len(offsets)) + (span - 1) * (np.cumsum(along == 0) - 1)
    lanes = along % LANES
    run_slots = (np.cumsum(lanes == 0) - 1) * LANES + lanes
    return Support(pixels, span, slots, slots[-1] + span, np.flatnonzero(lanes == 0), run_slots)


def _along_rows(positions: np.ndarray, warp: np.ndarray) -> np.ndarray:
    """How many of a warp's positions directly precede each one."""
    breaks = (np.diff(positions, prepend=0) != 1) | (np.diff(warp, prepend=-1) != 0)
    numbers = np.arange(len(positions))
    return numbers - np.maximum.accumulate(numbers * breaks)


def _heads(
    positions: np.ndarray, slots: np.ndarray, warp: np.ndarray, n_warps: int, span: int
) -> Heads:
    gaps = slots - np.arange(len(slots))  # they part rows that adjoin in the frame
    heads = np.flatnonzero(_along_rows(positions + gaps, warp) % span == 0)
    bounds = np.searchsorted(warp[heads], np.arange(n_warps + 1))
    ends, own = bounds[1:].repeat(TILE), positions[heads].astype(np.int32)
    steps = np.diff(slots[heads], append=slots[-1] + 1).astype(np.int32)
    return Heads(bounds, np.insert(own, ends, own[ends - 1]), steps)


def _offsets(pixels: tuple[np.ndarray, ...], places: Places, size: Size) -> np.ndarray:
    (_, channel, row, column), border = pixels, 2 * places.rows.overhang
    return (channel * (size[0] + border) + row) * (size[1] + border) + column


def geometry_of(places: Places, support: Support, size: Size) -> Geometry:
    border, every_warp = places.rows.overhang, np.arange(len(places.warps.boxes) + 1)
    height, stride = size[0] + 2 * border, size[1] + 2 * border
    inside = np.zeros((places.channels, height, stride), np.float32)
    inside[:, border : border + size[0], border : border + size[1]] = 1

    def position(y: np.ndarray, x: np.ndarray) -> np.ndarray:
        return ((y + border) * stride + x + border).astype(np.int32)

    windows = places.windows(size)
    owner, runs = support.pixels[0], support.run_starts
    offsets = _offsets(support.pixels, places, size)
    warp, starts = windows.warp, position(windows.top, windows.left)
    span, slots, n_warps = support.span, support.slots, len(places.warps.boxes)
    with_gaps = np.zeros(support.length, np.int32)
    with_gaps[slots + span - 1] = offsets + span - 1  # only the gaps keep this
    with_gaps[slots] = offsets
    log_priors = window_log_priors(from_numpy(windows.counts), from_numpy(windows.places))
    return Geometry(
        span=np.intp(span),
        inside=np.append(inside, np.zeros(LANES, np.float32)),
        window_bounds=np.searchsorted(warp, every_warp),
        starts=starts,
        anchors=position(windows.anchor_y, windows.anchor_x),
        overlaps=windows.overlap.astype(np.int32),
        counts=windows.counts.astype(np.float32),
        log_priors=log_priors.float().numpy(),
        window_heads=_heads(starts, np.arange(len(starts)), warp, n_warps, span),
        pixel_bounds=np.append(slots, support.length)[np.searchsorted(owner, every_warp)],
        offsets=with_gaps,
        pixel_heads=_heads(offsets, slots, owner, n_warps, span),
        run_bounds=np.searchsorted(owner[runs], every_warp),
        run_offsets=offsets[runs].astype(np.int32),
        run_lengths=np.diff(runs, append=len(offsets)).astype(np.int32),
    )
