"""Two Triton kernels in the manner of attention's, which never store the scores.

``score`` leaves one number for each window, from which torch finds each patch's normalizer.
``add_up`` computes the scores again, and adds up the statistics. A program takes one row of
``Work.table`` and one block of templates, and writes only its own output, so that sums do not
depend on timing. ``tf32x3`` is three products on tensor cores, which keep about 21 bits.
"""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

# The columns of a work table.
PIXEL, PATCH, HEIGHT, WIDTH, WARP, OVERLAP, PATTERN = map(tl.constexpr, range(7))
PLACE, N_PLACES, N_POSES, POSE, BEGIN, END, COLUMNS = map(tl.constexpr, range(7, 14))
FLAT_ENERGY = tl.constexpr(1e-30)


@triton.jit
def _windows(job, row, places, pixels, CHANNELS: tl.constexpr, ROWS: tl.constexpr):
    """A tile of rows, of which each is one place in one patch."""
    rows = row + tl.arange(0, ROWS)
    real = rows < tl.load(job + END)
    rows, n_places = tl.where(real, rows, row), tl.load(job + N_PLACES)
    patch, place = rows // n_places, rows % n_places
    origin = tl.load(job + PIXEL) + patch * CHANNELS * tl.load(job + HEIGHT) * tl.load(job + WIDTH)
    entry = places + 3 * (tl.load(job + PLACE) + place)
    # Measured from one of its own pixels, a window's variance does not cancel.
    anchor = tl.load(pixels + origin + tl.load(entry + 2))
    window = (origin, tl.load(entry), tl.load(entry + 1), anchor)
    return real, tl.load(job + PATCH) + patch, tl.load(job + POSE) + place, window


@triton.jit
def _gather(job, window, pixels, support, numbers, PIXELS: tl.constexpr):
    """(rows, numbers) anchored pixels; 0 outside the patch and past the end of the support."""
    origin, top, left, anchor = window
    height, width = tl.load(job + HEIGHT), tl.load(job + WIDTH)
    entry = support + 3 * (tl.load(job + WARP) * PIXELS + numbers)
    channel = tl.load(entry)[None, :]
    y, x = top[:, None] + tl.load(entry + 1)[None, :], left[:, None] + tl.load(entry + 2)[None, :]
    inside = (channel >= 0) & (y >= 0) & (y < height) & (x >= 0) & (x < width)
    values = tl.load(pixels + origin[:, None] + (channel * height + y) * width + x, inside, 0.0)
    return tl.where(inside, values - anchor[:, None], 0.0)


@triton.jit
def _terms(
    job, window, pixels, support, model, count, log_prior,
    PIXELS: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    filters, means, inverse_norms, offsets, rates, curvatures, lowest = model
    stride = tl.num_programs(1) * LANES
    lanes = tl.program_id(1) * LANES + tl.arange(0, LANES)
    filters += tl.load(job + WARP) * PIXELS * stride + lanes[None, :]
    products = tl.zeros((ROWS, LANES), tl.float32)
    sums, squares = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
    for done in range(0, PIXELS, STEP):
        numbers = done + tl.arange(0, STEP)
        values = _gather(job, window, pixels, support, numbers, PIXELS)
        some = tl.load(filters + numbers[:, None] * stride)
        # Added here, as a tensor core truncates its own running sum.
        products += tl.dot(values, some, input_precision="tf32x3")
        sums += tl.sum(values, 1)
        squares += tl.sum(values * values, 1)
    energy = squares - sums * sums / count
    energy = tl.where(energy > FLAT_ENERGY, energy, 0.0)
    inverse = tl.where(energy > 0, 1 / tl.sqrt_rn(tl.maximum(energy, FLAT_ENERGY)), 0.0)

    overlap = tl.load(job + OVERLAP) * stride + lanes
    factors = inverse[:, None] * tl.load(inverse_norms + overlap)[None, :]
    s = (products - sums[:, None] * tl.load(means + overlap)[None, :]) * factors
    rate = tl.load(rates + lanes)[None, :]
    curvature = tl.load(curvatures + tl.load(job + WARP) * stride + lanes)[None, :]
    bend = curvature * count * tl.maximum(s, tl.load(lowest))
    offset = tl.load(offsets + tl.load(job + PATTERN) * stride + lanes)[None, :] + log_prior
    return offset + (rate + bend) * s, s, rate + 2 * bend, factors, sums, energy


@triton.jit
def score(
    work, constants, places, pixels, support,
    filters, means, inverse_norms, offsets, rates, curvatures, lowest,
    log_sums, variances,
    CHANNELS: tl.constexpr, PIXELS: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """Write (n, poses, blocks) log sums of terms, and the windows' (n, poses) variances."""
    job, own = work + tl.program_id(0) * COLUMNS, constants + 2 * tl.program_id(0)
    count, log_prior, row = tl.load(own), tl.load(own + 1), tl.load(job + BEGIN)
    model = (filters, means, inverse_norms, offsets, rates, curvatures, lowest)
    while row < tl.load(job + END):
        real, patch, pose, window = _windows(job, row, places, pixels, CHANNELS, ROWS)
        terms, _s, _slopes, _factors, _sums, energy = _terms(
            job, window, pixels, support, model, count, log_prior, PIXELS, ROWS, STEP, LANES
        )
        best, at = tl.max(terms, 1), patch * tl.load(job + N_POSES) + pose
        total = best + tl.log(tl.sum(tl.exp(terms - best[:, None]), 1))
        tl.store(log_sums + at * tl.num_programs(1) + tl.program_id(1), total, real)
        tl.store(variances + at, energy / count, real & (tl.program_id(1) == 0))
        row += ROWS


@triton.jit
def add_up(
    work, constants, places, pixels, support,
    filters, means, inverse_norms, offsets, rates, curvatures, lowest,
    peaks, scales, totals, pulls,
    CHANNELS: tl.constexpr, PIXELS: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr, LANES: tl.constexpr, PULL: tl.constexpr,
):  # fmt: skip
    """A responsibility is ``exp(term - peak) * scale``, with its patch's peak and scale.

    Writes (programs, 5, M) totals, and adds to (programs, PIXELS, M) pulls.
    """
    job, own = work + tl.program_id(0) * COLUMNS, constants + 2 * tl.program_id(0)
    count, log_prior, row = tl.load(own), tl.load(own + 1), tl.load(job + BEGIN)
    model = (filters, means, inverse_norms, offsets, rates, curvatures, lowest)
    stride = tl.num_programs(1) * LANES
    lanes = tl.program_id(1) * LANES + tl.arange(0, LANES)
    pulls += tl.program_id(0).to(tl.int64) * PIXELS * stride
    counts, correlations = tl.zeros((LANES,), tl.float32), tl.zeros((LANES,), tl.float32)
    pull_means, alignment = tl.zeros((LANES,), tl.float32), tl.zeros((LANES,), tl.float32)
    mass = tl.zeros((LANES,), tl.float32)
    while row < tl.load(job + END):
        real, patch, _pose, window = _windows(job, row, places, pixels, CHANNELS, ROWS)
        terms, s, slopes, factors, sums, _energy = _terms(
            job, window, pixels, support, model, count, log_prior, PIXELS, ROWS, STEP, LANES
        )
        scale = tl.where(real, tl.load(scales + patch), 0.0)
        r = tl.exp(terms - tl.load(peaks + patch)[:, None]) * scale[:, None]
        counts += tl.sum(r, 0)
        correlations += tl.sum(r * s, 0)
        if PULL:
            slopes *= r
            weights = slopes * factors
            pull_means += tl.sum(weights * (sums / count)[:, None], 0)
            alignment += tl.sum(slopes * s, 0)
            mass += tl.sum(tl.abs(slopes), 0)
            for done in range(0, PIXELS, STEP):
                numbers = done + tl.arange(0, STEP)
                values = tl.trans(_gather(job, window, pixels, support, numbers, PIXELS))
                at = pulls + numbers[:, None] * stride + lanes[None, :]
                tl.store(at, tl.load(at) + tl.dot(values, weights, input_precision="tf32x3"))
            tl.debug_barrier()  # another thread may load what this one stored
        row += ROWS
    at = totals + tl.program_id(0) * 5 * stride + lanes
    tl.store(at, counts)
    tl.store(at + stride, correlations)
    tl.store(at + 2 * stride, pull_means)
    tl.store(at + 3 * stride, alignment)
    tl.store(at + 4 * stride, mass)
