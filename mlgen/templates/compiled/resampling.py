"""Linear resampling, one axis after the other."""

import math
from typing import Any

import numpy as np

from mlgen.core.vectors import LANES, compiled, entry, load, single, store


def resampled(values: np.ndarray, down: np.ndarray, across: np.ndarray, smooth: bool) -> np.ndarray:
    """Along the middle axes of C-contiguous float32 (planes, H, W, depth) values."""
    planes, height, width, depth = values.shape
    (tops, rows), (lefts, columns) = _taps(down, height, smooth), _taps(across, width, smooth)
    # Columns cost more than rows, so they are mixed where there are fewer rows.
    span = int(tops[-1] - tops[0]) + rows.shape[1]
    rows_first = len(down) <= span
    between = (
        len(down) * (lefts[-1] - lefts[0] + columns.shape[1]) if rows_first else span * len(across)
    )
    count = planes * len(down) * len(across) * depth
    scratch, result = (np.empty(n + LANES, np.float32) for n in (between * depth, count))
    _resample(values, tops, rows, lefts, columns, rows_first, scratch, result)
    return result[:count].reshape(planes, len(down), len(across), depth)


def _taps(places: np.ndarray, length: int, smooth: bool) -> tuple[np.ndarray, np.ndarray]:
    """Where each place's values start, and their weights."""
    spacing = (places[-1] - places[0]) / (len(places) - 1) if len(places) > 1 else length
    reach = max(1.0, float(spacing)) if smooth else 1.0
    starts = np.empty(len(places), np.intp)
    weights = np.empty((len(places), min(length, math.ceil(2 * reach))), np.float32)
    _weigh(places, length, reach, starts, weights)
    return starts, weights


@entry
def _weigh(
    places: np.ndarray, length: int, reach: float, starts: np.ndarray, weights: np.ndarray
) -> None:
    count, taps = weights.shape
    for n in range(count):
        place, whole = min(max(places[n], 0.0), length - 1.0), 0.0
        starts[n] = min(max(math.floor(place - reach) + 1, 0), length - taps)
        for tap in range(taps):
            weights[n, tap] = max(0.0, reach - abs(starts[n] + tap - place))
            whole += weights[n, tap]
        for tap in range(taps):
            weights[n, tap] /= whole


@entry
def _resample(
    values: np.ndarray,
    tops: np.ndarray,
    rows: np.ndarray,
    lefts: np.ndarray,
    columns: np.ndarray,
    rows_first: bool,
    scratch: np.ndarray,
    result: np.ndarray,
) -> None:
    planes, height, width, depth = values.shape
    flat, pitch, new_pitch = values.reshape(-1), width * depth, len(lefts) * depth
    for plane in range(planes):
        source, target = flat[plane * height * pitch :], result[plane * len(tops) * new_pitch :]
        if rows_first:
            used = (lefts[-1] - lefts[0] + columns.shape[1]) * depth
            _mix(source, lefts[0] * depth, pitch, tops, rows, used, scratch)
            _mix_columns(scratch, -lefts[0] * depth, used, len(tops), lefts, columns, depth, target)
        else:
            span = tops[-1] - tops[0] + rows.shape[1]
            _mix_columns(source, tops[0] * pitch, pitch, span, lefts, columns, depth, scratch)
            _mix(scratch, -tops[0] * new_pitch, new_pitch, tops, rows, new_pitch, target)


@compiled
def _mix(
    source: np.ndarray,
    first: int,
    pitch: int,
    starts: np.ndarray,
    weights: np.ndarray,
    run: int,
    target: np.ndarray,
) -> None:
    """Weighted sums of runs that lie ``pitch`` apart. It may write a vector past the last."""
    taps = weights.shape[1]
    for n in range(len(starts)):
        start = first + starts[n] * pitch
        if start + (taps - 1) * pitch + run + LANES <= len(source):
            for at in range(0, run, LANES):
                mixed = single(0)
                for tap in range(taps):
                    mixed += weights[n, tap] * load(source, start + tap * pitch + at)
                store(target, n * run + at, mixed)
        else:
            for at in range(run):
                value = np.float32(0)
                for tap in range(taps):
                    value += weights[n, tap] * source[start + tap * pitch + at]
                target[n * run + at] = value


@compiled
def _mix_columns(
    source: np.ndarray,
    first: int,
    pitch: int,
    count: int,
    starts: np.ndarray,
    weights: np.ndarray,
    depth: int,
    target: np.ndarray,
) -> None:
    """In each of ``count`` rows."""
    width = len(starts)
    if depth > 1:
        for row in range(count):
            _mix(
                source,
                first + row * pitch,
                depth,
                starts,
                weights,
                depth,
                target[row * width * depth :],
            )
        return
    for row in range(0, count, 4):  # which share each weight that is read
        rows = row, min(row + 1, count - 1), min(row + 2, count - 1), min(row + 3, count - 1)
        sources = rows[0] * pitch, rows[1] * pitch, rows[2] * pitch, rows[3] * pitch
        for n in range(width):
            at, zero = first + starts[n], np.float32(0)
            sums = _added((zero, zero, zero, zero), weights[n, 0], source, sources, at)
            if weights.shape[1] == 2:  # as in enlarging, where a loop would cost more than its body
                sums = _added(sums, weights[n, 1], source, sources, at + 1)
            else:
                for tap in range(1, weights.shape[1]):
                    sums = _added(sums, weights[n, tap], source, sources, at + tap)
            for which in range(4):
                target[np.uintp(rows[which] * width + n)] = sums[which]


@compiled
def _added(sums: Any, weight: float, source: np.ndarray, rows: Any, at: int) -> Any:
    index = np.uintp  # an unsigned one needs no check for being negative
    return (
        sums[0] + weight * source[index(rows[0] + at)],
        sums[1] + weight * source[index(rows[1] + at)],
        sums[2] + weight * source[index(rows[2] + at)],
        sums[3] + weight * source[index(rows[3] + at)],
    )
