"""A detector's peaks, from every other window along each axis and from those near good ones."""

import math
from typing import Any

import numpy as np

from mlgen.core.vectors import LANES, compiled, entry, keep_first, load, single, total
from mlgen.templates.compiled.sums import window_sums

BLOCK = 6  # windows that share each vector of a template
# A window's neighbours are tried if its correlation is above this share of the least that is
# wanted. That bound is kept within so many deviations above the mean of the first windows.
FLOOR_SHARE, DEVIATIONS = 0.4, (1.0, 2.0)
UNTRIED, FAILED = -3.0, -2.0  # below any correlation


def in_vectors(templates: np.ndarray) -> np.ndarray:
    """(M, h, run) templates, with each row in whole vectors. The last overlaps the one before."""
    run = templates.shape[2]
    whole = run - run % LANES
    return np.insert(templates, [whole] * (-run % LANES), 0, 2).copy()


def peaks(
    cells: np.ndarray,
    usable: np.ndarray,
    parity: tuple[int, int],
    templates: np.ndarray,
    floor: float,
    flat_energy: float,
) -> tuple[np.ndarray, np.ndarray]:
    """The flat places of local maxima above ``floor``, or of the best, and (n, M) correlations.

    Args:
        cells: C-contiguous float32 (H, W, C). Each sums to zero.
        usable: (Y, X) windows. Those at the rim are there only to be compared with.
        parity: of the first row and column that are tried in any case.
    """
    planes = np.zeros((4, cells.shape[0] * cells.shape[1] + 2 * LANES), np.float32)
    places, found = np.empty((2, usable.size + BLOCK), np.intp)
    correlations = np.empty((usable.size + BLOCK, len(templates)), np.float32)
    tried = _search(
        cells, usable, *parity, templates, floor, flat_energy, planes, places, correlations
    )
    count = _maxima(planes[3], places[:tried], cells.shape[1], usable.shape, floor, found)
    return places[found[:count]], correlations[found[:count]]


@entry
def _search(
    cells: np.ndarray,
    usable: np.ndarray,
    first_row: int,
    first_column: int,
    templates: np.ndarray,
    floor: float,
    flat_energy: float,
    planes: np.ndarray,
    places: np.ndarray,
    correlations: np.ndarray,
) -> int:
    """Lists the windows that it tries, and leaves their best correlations in the last plane."""
    (height, pitch, depth), (rows, columns), flat = cells.shape, usable.shape, cells.reshape(-1)
    squares, energy, best, width = planes[0], planes[2], planes[3], pitch - columns + 1
    _squared_norms(flat, depth, squares)
    window_sums(
        squares, pitch, height - rows + 1, width, (rows - 1) * pitch + columns, planes[1], energy
    )
    count = done = 0
    for y in range(rows):
        for x in range(columns):
            at = y * pitch + x
            best[at] = UNTRIED if usable[y, x] and energy[at] > flat_energy else FAILED
            if best[at] == UNTRIED and y & 1 == first_row and x & 1 == first_column:
                places[count], best[at], count = at, FAILED, count + 1
    gate = 0.0
    while done < count:
        _products(
            flat,
            pitch * depth,
            depth,
            width * depth,
            templates,
            places[done:],
            count - done,
            correlations[done:],
        )
        summed, squared, stop = 0.0, 0.0, count
        for n in range(done, stop):
            factor, value = np.float32(1) / math.sqrt(energy[places[n]]), FAILED
            for m in range(len(templates)):
                correlations[n, m] *= factor
                value = max(value, correlations[n, m])
            best[places[n]], summed, squared = value, summed + value, squared + value * value
        if done == 0:
            mean = summed / count
            deviation = math.sqrt(max(0.0, squared / count - mean**2))
            gate = max(FLOOR_SHARE * floor, mean + DEVIATIONS[0] * deviation)
            gate = min(gate, mean + DEVIATIONS[1] * deviation)
        for n in range(done, stop):
            if best[places[n]] >= gate:
                row, column = divmod(places[n], pitch)
                for y in range(max(0, row - 1), min(rows, row + 2)):
                    for at in range(
                        y * pitch + max(0, column - 1), y * pitch + min(columns, column + 2)
                    ):
                        if best[at] == UNTRIED:
                            places[count], best[at], count = at, FAILED, count + 1
        done = stop
    return count


@compiled
def _squared_norms(flat: np.ndarray, depth: int, squares: np.ndarray) -> None:
    for cell in range(len(flat) // depth):
        start, stop, summed = cell * depth, (cell + 1) * depth, single(0)
        if stop + LANES > len(flat):
            squares[cell] = 0
            for at in range(start, stop):
                squares[cell] += flat[at] * flat[at]
            continue
        for at in range(start, stop, LANES):
            values = keep_first(stop - at, load(flat, at), 0)
            summed += values * values
        squares[cell] = total(summed)


@compiled
def _products(
    flat: np.ndarray,
    pitch: int,
    depth: int,
    run: int,
    templates: np.ndarray,
    places: np.ndarray,
    count: int,
    products: np.ndarray,
) -> None:
    for n in range(count, count + BLOCK - 1):
        places[n] = places[0]
    for n in range(0, count, BLOCK):
        a, b, c = places[n] * depth, places[n + 1] * depth, places[n + 2] * depth
        d, e, f = places[n + 3] * depth, places[n + 4] * depth, places[n + 5] * depth
        for m in range(len(templates)):
            of_a = of_b = of_c = of_d = of_e = of_f = single(0)
            for row in range(templates.shape[1]):
                own = templates[m, row]
                for start in range(0, run, LANES):
                    weights, at = load(own, start), row * pitch + min(start, run - LANES)
                    of_a += weights * load(flat, a + at)
                    of_b += weights * load(flat, b + at)
                    of_c += weights * load(flat, c + at)
                    of_d += weights * load(flat, d + at)
                    of_e += weights * load(flat, e + at)
                    of_f += weights * load(flat, f + at)
            products[n, m], products[n + 1, m] = total(of_a), total(of_b)
            products[n + 2, m], products[n + 3, m] = total(of_c), total(of_d)
            products[n + 4, m], products[n + 5, m] = total(of_e), total(of_f)


@entry
def _maxima(
    best: np.ndarray,
    places: np.ndarray,
    pitch: int,
    shape: Any,
    floor: float,
    found: np.ndarray,
) -> int:
    """Lists which of the ``places`` are peaks, and returns how many."""
    (rows, columns), count, highest = shape, 0, FAILED
    for n in range(len(places)):
        at, value = places[n], best[places[n]]
        if value <= floor and (count or value <= highest):
            continue
        y, x = divmod(at, pitch)
        if not (0 < y < rows - 1 and 0 < x < columns - 1):
            continue
        around = value
        for beside in range(at - pitch, at + 2 * pitch, pitch):
            around = max(around, best[beside - 1], best[beside], best[beside + 1])
        if value >= around:
            found[count], highest = n, value
            count += value > floor
    return max(count, int(highest > FAILED))
