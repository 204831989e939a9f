"""The compiled E step. A batch of patches stays in the cache from one product to the other.

A term is dropped if it is so far below its patch's best that all such terms together hold less
than ``DROPPED`` of the posterior. A window with no term left takes no part in the second product.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from mlgen.core.vectors import (
    LANES,
    compiled,
    count_bits,
    entry,
    exp,
    keep_first,
    lanes_above,
    larger,
    largest,
    load,
    single,
    store,
    total,
    where_above,
)
from mlgen.templates.kernels.cpu.geometry import Geometry
from mlgen.templates.kernels.cpu.packing import Pack, Source, pack_into
from mlgen.templates.kernels.cpu.products import (
    Filters,
    add_window,
    correlation,
    first_product,
    is_narrow,
    second_product,
)

DROPPED = 1e-6
NEVER = -1e30  # the term of a lane that holds no template
# Below this share the templates leave a patch to the variance component, not to denormals.
LOWEST_SHARE = 1e-8
# Of ``add_window``, in the time that the dense product takes for a pixel.
RUN_COST, WINDOW_COST = 4, 30


class Terms(NamedTuple):
    """A ``Score``, by ``in_blocks``."""

    offsets: np.ndarray  # rows are warps
    rates: np.ndarray
    curvatures: np.ndarray
    lowest: float
    null: np.ndarray  # by ``variance.Constants``; empty without the component
    cutoff: float  # the log of the smallest term that is kept, relative to the best


class Sums(NamedTuple):
    """``Statistics`` in float64. All but ``scalars`` are by ``in_blocks``."""

    scalars: np.ndarray  # log_ratio, null_count, null_variance
    counts: np.ndarray
    correlations: np.ndarray
    pull: np.ndarray  # empty if it is not wanted
    pull_runs: np.ndarray  # the part of it that came from ``add_window``
    recent_runs: np.ndarray  # the same for the current call, in float32
    pull_means: np.ndarray
    alignment: np.ndarray
    mass: np.ndarray


class Scratch(NamedTuple):
    """Room for one batch, in which *cells* run over warps, blocks, patches and windows."""

    correlations: np.ndarray  # a vector for each cell
    terms: np.ndarray  # the same; then the shares of the cells that are kept, with no gaps
    kept: np.ndarray  # those cells' places among their warp's windows
    kept_counts: np.ndarray  # for each warp, block and patch
    weights: np.ndarray  # a vector for each of one warp's windows, and for a gap after each
    starts: np.ndarray  # a number for each of them
    best: np.ndarray  # a vector for each patch
    totals: np.ndarray  # the same
    scales: np.ndarray  # a number for each patch, from shares to responsibilities


@entry
def accumulate(
    geometry: Geometry,
    source: Source,
    packed: Pack,
    filters: Filters,
    terms: Terms,
    batch: int,
    scratch: Scratch,
    sums: Sums,
) -> None:
    """Add the statistics of some patches to ``sums``, ``batch`` at a time.

    They are in ``packed``, or else in ``source``, and then ``packed`` is room for one batch.
    """
    patches = source.patches or packed.patches
    for done in range(0, patches, batch):
        first, count = 0 if source.patches else done, min(batch, patches - done)
        if source.patches:
            pack_into(source, np.intp(done), count, geometry, packed)
        _score(geometry, packed, first, count, filters, terms, scratch)
        _exponentiate(geometry, count, filters.blocks, terms.cutoff, scratch)
        _normalize(geometry, packed, first, count, terms.null, scratch, sums.scalars)
        _add_up(geometry, packed, first, count, filters, terms, scratch, sums)
    for at in range(0, len(sums.pull_runs), LANES):
        _add(sums.pull_runs, at, load(sums.recent_runs, at))
        store(sums.recent_runs, at, 0)


@compiled
def _score(
    geometry: Geometry,
    packed: Pack,
    first: int,
    count: int,
    filters: Filters,
    terms: Terms,
    scratch: Scratch,
) -> None:
    bounds, blocks, cell = geometry.window_bounds, filters.blocks, 0
    scores, table = scratch.correlations, len(filters.means) // blocks
    for p in range(count):
        store(scratch.best, p * LANES, NEVER)
    for warp in range(len(bounds) - 1):
        for block in range(blocks if bounds[warp] < bounds[warp + 1] else 0):
            first_product(
                geometry, packed, first, count, warp, filters, block, scratch.starts, scores, cell
            )
            offset = load(terms.offsets, (block * (len(bounds) - 1) + warp) * LANES)
            rate = load(terms.rates, block * LANES)
            curvature = load(terms.curvatures, (block * (len(bounds) - 1) + warp) * LANES)
            for p in range(count):
                best, origin = load(scratch.best, p * LANES), (first + p) * len(geometry.starts)
                for window in range(bounds[warp], bounds[warp + 1]):
                    w = np.uintp(window)  # unsigned, an index is not checked for its sign
                    overlap = block * table + geometry.overlaps[w] * LANES
                    product = load(scores, cell * LANES)
                    s = correlation(product, packed, origin + window, filters, overlap)[0]
                    gain = rate + curvature * geometry.counts[w] * larger(s, terms.lowest)
                    term = offset + geometry.log_priors[w] + gain * s
                    store(scores, cell * LANES, s)
                    store(scratch.terms, cell * LANES, term)
                    best, cell = larger(best, term), cell + 1
                store(scratch.best, p * LANES, best)


@compiled
def _exponentiate(
    geometry: Geometry, count: int, blocks: int, cutoff: float, scratch: Scratch
) -> None:
    bounds, cell, kept, segment = geometry.window_bounds, 0, 0, 0
    for p in range(count):
        store(scratch.best, p * LANES, largest(load(scratch.best, p * LANES)))
        store(scratch.totals, p * LANES, 0)
    for warp in range(len(bounds) - 1):
        for _ in range(blocks):
            for p in range(count):
                best, before = load(scratch.best, p * LANES), kept
                for place in range(bounds[warp + 1] - bounds[warp]):
                    # Without a branch, which could not be predicted.
                    term = load(scratch.terms, cell * LANES) - best
                    store(scratch.terms, kept * LANES, term)
                    scratch.kept[np.uintp(kept)] = place
                    kept, cell = kept + (lanes_above(term, cutoff) != 0), cell + 1
                shares = load(scratch.totals, p * LANES)
                for at in range(before * LANES, kept * LANES, LANES):
                    term = load(scratch.terms, at)
                    share = where_above(term, cutoff, exp(larger(term, cutoff)), 0)
                    store(scratch.terms, at, share)
                    shares += share
                store(scratch.totals, p * LANES, shares)
                scratch.kept_counts[segment], segment = kept - before, segment + 1


@compiled
def _normalize(
    geometry: Geometry,
    packed: Pack,
    first: int,
    count: int,
    null: np.ndarray,
    scratch: Scratch,
    scalars: np.ndarray,
) -> None:
    windows = len(geometry.starts)
    for p in range(count):
        shares, own_share = np.float64(total(load(scratch.totals, p * LANES))), 1.0
        log_ratio = scratch.best[p * LANES] + math.log(shares)
        if len(null):
            other, variance = _null_term(packed.log_variances, (first + p) * windows, windows, null)
            own = log_ratio + null[1]
            odds = math.exp(-abs(own - other))
            log_ratio = max(own, other) + math.log(1 + odds)
            own_share = (1 if own > other else odds) / (1 + odds)
            null_share = (odds if own > other else 1) / (1 + odds)
            scalars[1] += null_share
            scalars[2] += null_share * variance
        scalars[0] += log_ratio
        scratch.scales[p] = own_share / shares if own_share > LOWEST_SHARE else 0


@compiled
def _null_term(
    log_variances: np.ndarray, start: int, count: int, null: np.ndarray
) -> tuple[float, float]:
    """The variance component's log joint ratio, and its expected variance, for one patch."""
    best = single(NEVER)
    for done in range(0, count, LANES):
        best = larger(best, _null_terms(log_variances, start + done, count - done, null)[0])
    peak, shares, variances = largest(best), single(0), single(0)
    for done in range(0, count, LANES):
        term, variance = _null_terms(log_variances, start + done, count - done, null)
        share = keep_first(count - done, exp(larger(term - peak, -40)), 0)
        shares = shares + share
        variances = variances + share * keep_first(count - done, variance, 0)
    return null[0] + peak + math.log(total(shares) / count), total(variances) / total(shares)


@compiled
def _null_terms(log_variances: np.ndarray, at: int, count: int, null: np.ndarray) -> Any:
    rate, log_mean, log_precision, offset = null[2], null[3], null[4], null[5]
    log_floor, floor_term, floor_variance = null[6], null[7], null[8]
    logs = load(log_variances, at)
    variance, normal = exp(logs), (logs - log_mean) * log_precision
    term = offset + logs + 0.5 * normal * normal - rate * variance
    term = keep_first(count, where_above(logs, log_floor, term, floor_term), NEVER)
    return term, where_above(logs, log_floor, variance, floor_variance)


@compiled
def _add_up(
    geometry: Geometry,
    packed: Pack,
    first: int,
    count: int,
    filters: Filters,
    terms: Terms,
    scratch: Scratch,
    sums: Sums,
) -> None:
    bounds, blocks, cell, kept, segment = geometry.window_bounds, filters.blocks, 0, 0, 0
    table, frame = len(filters.means) // blocks, len(geometry.inside) - LANES
    gap = geometry.span - 1
    for warp in range(len(bounds) - 1):
        pixels = geometry.pixel_bounds[warp + 1] - geometry.pixel_bounds[warp]
        runs = geometry.run_bounds[warp + 1] - geometry.run_bounds[warp]
        few = pixels // (RUN_COST * runs + WINDOW_COST)  # templates that are quicker one by one
        for block in range(blocks):
            rate = load(terms.rates, block * LANES)
            steepness = 2 * load(terms.curvatures, (block * (len(bounds) - 1) + warp) * LANES)
            counts = correlations = means = alignment = mass = single(0)
            overlap, listed, following = block * table, -gap, 0
            for p in range(count):
                patch, scale, own = first + p, scratch.scales[p], scratch.kept_counts[segment]
                for at in range(kept, kept + own if scale > 0 else kept):
                    place = scratch.kept[np.uintp(at)]
                    window = bounds[warp] + place
                    w, index = np.uintp(window), np.uintp(patch * len(geometry.starts) + window)
                    r = load(scratch.terms, at * LANES) * scale
                    s = load(scratch.correlations, (cell + place) * LANES)
                    counts, correlations = counts + r, correlations + r * s
                    if len(sums.pull) == 0:
                        continue
                    if overlap != block * table + geometry.overlaps[w] * LANES:
                        _add_by_overlap(sums, overlap, means, alignment, mass)
                        overlap = block * table + geometry.overlaps[w] * LANES
                        means = alignment = mass = single(0)
                    slope = r * (rate + steepness * geometry.counts[w] * larger(s, terms.lowest))
                    weight = slope * load(filters.inverse_norms, overlap)
                    weight = weight * packed.inverse_norms[index]
                    means += weight * (packed.sums[index] / geometry.counts[w])
                    alignment, mass = alignment + slope * s, mass + larger(slope, 0 - slope)
                    lanes = lanes_above(r, 0)
                    if count_bits(lanes) > few and packed.anchors[index] == 0:
                        start = patch * frame + geometry.starts[w]
                        adjoins = listed > 0 and start == following
                        listed, following = listed + (1 if adjoins else 1 + gap), start + 1
                        _list(scratch, listed - 1, start, weight)
                        _list(scratch, listed, following, single(0))
                        continue
                    store(scratch.weights, (listed + 1) * LANES, weight)
                    while lanes:
                        lane, lanes = count_bits((lanes & -lanes) - 1), lanes & (lanes - 1)
                        m, one = block * LANES + lane, scratch.weights[(listed + 1) * LANES + lane]
                        add_window(geometry, packed, patch, window, warp, m, one, sums.recent_runs)
                cell += bounds[warp + 1] - bounds[warp]
                kept, segment = kept + own, segment + 1
            _add(sums.counts, (block * (len(bounds) - 1) + warp) * LANES, counts)
            _add(sums.correlations, block * LANES, correlations)
            _add_by_overlap(sums, overlap, means, alignment, mass)
            if listed > 0:
                starts, weights, narrow = scratch.starts, scratch.weights, is_narrow(filters, block)
                second_product(
                    geometry, packed, warp, block, narrow, starts, weights, listed + gap, sums.pull
                )


@compiled
def _list(scratch: Scratch, at: int, start: int, weight: Any) -> None:
    scratch.starts[np.uintp(at)] = start
    store(scratch.weights, at * LANES, weight)


@compiled
def _add_by_overlap(sums: Sums, overlap: int, means: Any, alignment: Any, mass: Any) -> None:
    _add(sums.pull_means, overlap, means)
    _add(sums.alignment, overlap, alignment)
    _add(sums.mass, overlap, mass)


@compiled
def _add(array: np.ndarray, at: int, vector: Any) -> None:
    store(array, at, load(array, at) + vector)
