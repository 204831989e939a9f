"""The two products, straight from the frames. A vector's lanes are a *block* of templates."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from mlgen.core.vectors import (
    LANES,
    TILE,
    compiled,
    load,
    narrow_pairs,
    narrow_singles,
    pairs,
    single,
    singles,
    store,
)
from mlgen.templates.kernels.cpu.geometry import Geometry, Support
from mlgen.templates.kernels.cpu.packing import Pack
from mlgen.templates.scoring.windows import PosedTemplates


class Filters(NamedTuple):
    """Warped templates; each array is by ``in_blocks``."""

    blocks: int
    n_templates: int
    pixels: np.ndarray  # rows are the supports' pixels, with the gaps
    means: np.ndarray  # rows are v * J + j
    inverse_norms: np.ndarray

    @classmethod
    def of(cls, posed: PosedTemplates, support: Support) -> "Filters":
        pixels = np.zeros((support.length, posed.canvases.shape[1]), np.float32)
        pixels[support.slots] = posed.canvases.detach().movedim(1, -1).numpy()[support.pixels]
        moments = in_blocks(posed.means.mT), in_blocks(posed.inverse_norms.mT)
        return cls(-(-pixels.shape[1] // LANES), pixels.shape[1], in_blocks(pixels), *moments)


def in_blocks(values: Tensor | np.ndarray, padding: float = 0) -> np.ndarray:
    """Turn (..., M) values into flattened (blocks, rows, LANES) ones."""
    rows = np.asarray(values).reshape(-1, values.shape[-1])
    blocks = aligned(len(rows) * -(-rows.shape[1] // LANES), np.float32)
    for block, own in enumerate(blocks.reshape(-1, len(rows), LANES)):
        part = rows[:, block * LANES : (block + 1) * LANES]
        own[:, : part.shape[1]], own[:, part.shape[1] :] = part, padding
    return blocks


def from_blocks(blocks: np.ndarray, count: int) -> np.ndarray:
    """(rows, M)"""
    lanes = blocks.reshape(-(-count // LANES), -1, LANES).swapaxes(0, 1)
    return lanes.reshape(len(lanes), -1)[:, :count]


def aligned(vectors: int, dtype: type = np.float64) -> np.ndarray:
    """Zeros, of which no vector straddles more cache lines than it must."""
    spare: np.ndarray = np.zeros((vectors + 1) * LANES, dtype)
    return spare[-spare.ctypes.data % 64 // spare.itemsize :][: vectors * LANES]


@compiled
def is_narrow(filters: Filters, block: int) -> bool:
    """Whether the block's templates fill at most half of the lanes."""
    return filters.n_templates - block * LANES <= LANES // 2


@compiled
def first_product(
    geometry: Geometry,
    packed: Pack,
    first: int,
    count: int,
    warp: int,
    filters: Filters,
    block: int,
    starts: np.ndarray,
    out: np.ndarray,
    at: int,
) -> None:
    """Write a vector for each of a warp's windows in ``count`` patches, from vector ``at`` on.

    Up to ``2 * TILE`` more are overwritten. ``starts`` is scratch space.
    """
    heads, frame = geometry.window_heads, len(geometry.inside) - LANES
    low, high, listed = heads.bounds[warp], heads.bounds[warp + 1], 0
    for patch in range(first, first + count):
        for head in range(low + warp * TILE, high + warp * TILE):
            starts[np.uintp(listed)] = patch * frame + heads.positions[np.uintp(head)]
            listed += 1
    for spare in range(listed, listed + TILE):
        starts[spare] = starts[0]
    pixel, length, row = _pixels_of(geometry, warp, block)
    operands = (packed.frames, starts, listed, geometry.offsets, pixel, length, filters.pixels, row)
    steps = heads.steps[low:high]
    _score_windows(geometry.span, is_narrow(filters, block), operands, steps, out, at)

    low, high = geometry.window_bounds[warp], geometry.window_bounds[warp + 1]
    for patch in range(first, first + count):
        for window in range(low, high if packed.faint[patch] else low):
            if packed.anchors[patch * len(geometry.starts) + window] != 0:
                product = single(0)
                for n in range(length):
                    value = _anchored(geometry, packed, patch, window, pixel + n)
                    product += value * load(filters.pixels, row + n * LANES)
                store(out, (at + (patch - first) * (high - low) + window - low) * LANES, product)


@compiled
def correlation(product: Any, packed: Pack, index: int, filters: Filters, overlap: int) -> Any:
    """Of the window at ``index``, and the factor that turned the inner product into it."""
    factor = load(filters.inverse_norms, overlap) * packed.inverse_norms[np.uintp(index)]
    return (product - load(filters.means, overlap) * packed.sums[np.uintp(index)]) * factor, factor


@compiled
def second_product(
    geometry: Geometry,
    packed: Pack,
    warp: int,
    block: int,
    narrow: bool,
    starts: np.ndarray,
    weights: np.ndarray,
    count: int,
    pull: np.ndarray,
) -> None:
    """Add to ``pull`` the ``count`` windows at ``starts``, each times its vector of weights.

    Their rows end in gaps, as a support's do. What lands in the gaps of ``pull`` means nothing.
    """
    heads, at = geometry.pixel_heads, _pixels_of(geometry, warp, block)[2]
    low, high = heads.bounds[warp], heads.bounds[warp + 1]
    positions = heads.positions[low + warp * TILE :]
    operands = (packed.frames, positions, high - low, starts, count, weights)
    _pull_pixels(geometry.span, narrow, operands, heads.steps[low:high], pull, at)


def _for_each_tile(loop: Any) -> Any:
    """Gives each kind of tile a loop of its own. In a shared one, sums spill out of registers."""

    @compiled
    def chosen(
        span: int, narrow: bool, operands: Any, steps: np.ndarray, out: np.ndarray, at: int
    ) -> None:
        if span == 2 and narrow:
            loop(narrow_pairs, operands, steps, out, at)
        elif span == 2:
            loop(pairs, operands, steps, out, at)
        elif narrow:
            loop(narrow_singles, operands, steps, out, at)
        else:
            loop(singles, operands, steps, out, at)

    return chosen


@_for_each_tile
@compiled
def _score_windows(tile: Any, operands: Any, steps: np.ndarray, out: np.ndarray, cell: int) -> None:
    frames, starts, count, offsets, pixel, length, filters, row = operands
    head = 0
    for done in range(0, count, TILE):
        sums = tile(frames, starts, done, offsets, pixel, length, filters, row)
        span = len(sums) // TILE
        for t in range(TILE):
            for k in range(span):  # if a head is alone, the next one overwrites its second vector
                store(out, (cell + k) * LANES, sums[span * t + k])
            cell += steps[np.uintp(head)] if span > 1 else 1
            head = head + 1 if head + 1 < len(steps) else 0


@_for_each_tile
@compiled
def _pull_pixels(tile: Any, operands: Any, steps: np.ndarray, pull: np.ndarray, at: int) -> None:
    frames, positions, count, starts, listed, weights = operands
    for done in range(0, count, TILE):
        sums = tile(frames, positions, done, starts, 0, listed, weights, 0)
        span = len(sums) // TILE
        for t in range(TILE):
            if done + t < count:
                for k in range(span):
                    store(pull, at + k * LANES, load(pull, at + k * LANES) + sums[span * t + k])
                at += steps[np.uintp(done + t)] * LANES


@compiled
def add_window(
    geometry: Geometry,
    packed: Pack,
    patch: int,
    window: int,
    warp: int,
    template: int,
    weight: float,
    runs: np.ndarray,
) -> None:
    """The second product for one window and one template, with pixels in the lanes.

    ``runs`` is (M, runs, LANES). What lands past the end of a run is never read.
    """
    start, origin = geometry.starts[window], patch * (len(geometry.inside) - LANES)
    anchor = packed.anchors[patch * len(geometry.starts) + window]
    for run in range(geometry.run_bounds[warp], geometry.run_bounds[warp + 1]):
        pixel = start + geometry.run_offsets[np.uintp(run)]
        values = load(packed.frames, origin + pixel)
        if anchor != 0:
            values = values - anchor * load(geometry.inside, pixel)
        at = (template * geometry.run_bounds[-1] + run) * LANES
        store(runs, at, load(runs, at) + weight * values)


@compiled
def _pixels_of(geometry: Geometry, warp: int, block: int) -> tuple[int, int, int]:
    """Where a warp's offsets begin, how many there are, and where its filters begin."""
    low, high = geometry.pixel_bounds[warp], geometry.pixel_bounds[warp + 1]
    return low, high - low, (block * geometry.pixel_bounds[-1] + low) * LANES


@compiled
def _anchored(geometry: Geometry, packed: Pack, patch: int, window: int, pixel: int) -> Any:
    at = geometry.starts[window] + geometry.offsets[pixel]
    anchor = packed.anchors[patch * len(geometry.starts) + window]
    return packed.frames[patch * (len(geometry.inside) - LANES) + at] - anchor * geometry.inside[at]
