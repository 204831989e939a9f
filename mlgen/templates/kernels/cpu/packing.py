"""Patches of one size, made ready for the products: framed, and with their windows' moments."""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from mlgen.core.vectors import (
    LANES,
    compiled,
    entry,
    keep_first,
    larger,
    largest,
    load,
    prefetch,
    single,
    store,
    total,
)
from mlgen.templates.kernels.cpu.geometry import Geometry

# A window whose mean is this many deviations from zero would cancel in float32. It is *faint*,
# and is measured from one of its own pixels, at a higher cost.
FAINT = 32.0
FLAT_ENERGY = 1e-30
SAFE_ENERGY = 1e15
AHEAD = 1024  # pixels; the hardware's own prefetching stops at each page
LOWEST_LOG_VARIANCE, HIGHEST_LOG_VARIANCE = -80.0, 80.0


class Pack(NamedTuple):
    """Each array has one patch after the other, and those of windows follow the geometry's list."""

    patches: int
    frames: np.ndarray
    sums: np.ndarray  # of the window's pixels, each less the anchor
    inverse_norms: np.ndarray
    anchors: np.ndarray  # 0 unless the window is faint
    log_variances: np.ndarray  # in the patches' own units; empty unless asked for
    faint: np.ndarray  # whether the patch has any faint window


def packed_bytes(geometry: Geometry) -> int:
    """For each patch."""
    return 4 * (len(geometry.inside) + 4 * len(geometry.starts))


class Source(NamedTuple):
    """Patches as they were read."""

    pixels: np.ndarray
    patches: int
    channels: int
    height: int
    width: int
    border: int  # that a frame adds


NO_SOURCE = Source(np.zeros(0, np.float32), 0, 0, 0, 0, 0)


def source_of(patches: Tensor, border: int) -> Source:
    """From (n, C, H, W) patches of any real dtype, of which three get code of their own."""
    pixels = patches.detach().cpu().numpy()
    dtype = np.uint8 if pixels.dtype == np.uint8 else np.promote_types(pixels.dtype, np.float32)
    count, channels, height, width = patches.shape
    flat = np.ascontiguousarray(pixels, dtype).ravel()
    return Source(flat, count, channels, height, width, border)


def empty_pack(count: int, geometry: Geometry, variances: bool) -> Pack:
    frame, windows = len(geometry.inside) - LANES, count * len(geometry.starts)
    return Pack(
        count,
        np.zeros(count * frame + LANES, np.float32),
        sums=np.empty(windows, np.float32),
        inverse_norms=np.empty(windows, np.float32),
        anchors=np.empty(windows, np.float32),
        log_variances=np.zeros(windows + LANES if variances else 0, np.float32),
        faint=np.empty(count, np.bool_),
    )


def pack(source: Source, geometry: Geometry, variances: bool) -> Pack:
    packed = empty_pack(source.patches, geometry, variances)
    pack_into(source, 0, source.patches, geometry, packed)
    return packed


@entry
def pack_into(
    source: Source, first: int | np.intp, count: int, geometry: Geometry, packed: Pack
) -> None:
    """Put ``count`` patches, from number ``first`` on, at the beginning of the pack."""
    pixels, _, channels, height, width, border = source
    length, frame = channels * height * width, len(geometry.inside) - LANES
    is_one_window = len(geometry.starts) == 1 and geometry.counts[0] == frame == length
    for patch in range(count):
        start, target = (first + patch) * length, patch * frame
        packed.faint[patch] = False
        if is_one_window and _pack_whole(pixels, start, geometry, packed, patch):
            continue
        # As in ``stretch_losslessly``.
        low, high = _extremes(pixels, start, length)
        offset = min(max(0.0, low), high)
        reach = max(high - offset, offset - low)
        log2_gain = min(max(math.ceil(math.log2(reach)), -1000), 1000) if reach > 0 else 0
        scale = 2.0**-log2_gain
        if border == 0:
            _rescale(pixels, start, length, offset, scale, packed.frames, target)
        else:
            for line in range(channels * height):
                row = line + (2 * (line // height) + 1) * border
                at = target + row * (width + 2 * border) + border
                _rescale(pixels, start + line * width, width, offset, scale, packed.frames, at)
        _measure(geometry, packed, patch, math.log(4) * log2_gain)


@compiled
def _pack_whole(
    pixels: np.ndarray, start: int, geometry: Geometry, packed: Pack, patch: int
) -> bool:
    """One pass for a patch that is its only window. False if its range needs rescaling."""
    length = len(geometry.inside) - LANES
    anchor = pixels[start + geometry.anchors[0]] + np.float32(0)  # bytes would wrap around
    target, sums, squares = patch * length, single(0), single(0)
    for at in range(0, length - LANES + 1, LANES):
        prefetch(pixels, start + at + AHEAD)
        values = single(load(pixels, start + at) - anchor)
        store(packed.frames, target + at, values)
        sums, squares = sums + values, squares + values * values
    own_sum, energy = np.float64(total(sums)), np.float64(total(squares))
    for at in range(length - length % LANES, length):
        packed.frames[target + at] = value = pixels[start + at] - anchor
        own_sum, energy = own_sum + value, energy + value * value
    energy -= own_sum**2 / length
    if not 1 / SAFE_ENERGY < energy < SAFE_ENERGY:
        return False
    packed.anchors[patch], packed.sums[patch] = 0, own_sum
    packed.inverse_norms[patch] = 1 / math.sqrt(energy)
    if len(packed.log_variances):
        packed.log_variances[patch] = math.log(energy / length)
    return True


@compiled
def _extremes(pixels: np.ndarray, start: int, length: int) -> tuple[float, float]:
    low = high = np.float64(pixels[start])
    if length < LANES:
        for index in range(start, start + length):
            low, high = min(low, pixels[index]), max(high, pixels[index])
        return low, high
    above = load(pixels, start + length - LANES)
    below = 0 - above
    for index in range(start, start + length - LANES, LANES):
        values = load(pixels, index)
        above, below = larger(above, values), larger(below, 0 - values)
    return np.float64(-largest(below)), np.float64(largest(above))


@compiled
def _rescale(
    pixels: np.ndarray,
    start: int,
    length: int,
    offset: float,
    scale: float,
    frames: np.ndarray,
    at: int,
) -> None:
    if length < LANES or not 2.0**-100 < scale < 2.0**100:
        for index in range(length):
            frames[at + index] = (pixels[start + index] - offset) * scale
        return
    for whole in range(0, length, LANES):
        index = min(whole, length - LANES)
        store(frames, at + index, (load(pixels, start + index) - offset) * scale)


@compiled
def _measure(geometry: Geometry, packed: Pack, patch: int, log_squared_gain: float) -> None:
    frames, inside = packed.frames, geometry.inside
    origin, first = patch * (len(inside) - LANES), patch * len(geometry.starts)
    for warp in range(len(geometry.window_bounds) - 1):
        for window in range(geometry.window_bounds[warp], geometry.window_bounds[warp + 1]):
            # Measured from one of its own pixels, a flat window is exactly zero.
            anchor, start = frames[origin + geometry.anchors[window]], geometry.starts[window]
            sums = squares = single(0)
            for run in range(geometry.run_bounds[warp], geometry.run_bounds[warp + 1]):
                at = start + geometry.run_offsets[np.uintp(run)]
                values = load(frames, origin + at) - anchor * load(inside, at)
                values = keep_first(geometry.run_lengths[np.uintp(run)], values, 0)
                sums, squares = sums + values, squares + values * values
            count, own_sum = np.float64(geometry.counts[window]), np.float64(total(sums))
            energy, whole_sum = total(squares) - own_sum**2 / count, own_sum + count * anchor
            flat = energy <= FLAT_ENERGY
            faint = not flat and whole_sum**2 > FAINT**2 * count * energy
            packed.faint[patch] |= faint
            packed.anchors[first + window] = anchor if faint else 0
            packed.sums[first + window] = own_sum if faint else whole_sum
            packed.inverse_norms[first + window] = 0 if flat else 1 / math.sqrt(energy)
            if len(packed.log_variances):
                value = -math.inf if flat else math.log(energy / count) + log_squared_gain
                value = min(max(value, LOWEST_LOG_VARIANCE), HIGHEST_LOG_VARIANCE)
                packed.log_variances[first + window] = value
