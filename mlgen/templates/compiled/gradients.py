"""``ColourGradients`` in one pass over the pixels."""

import math
from typing import NamedTuple

import numpy as np

from mlgen.core.vectors import (
    LANES,
    compiled,
    entry,
    larger,
    load,
    root,
    single,
    store,
)
from mlgen.templates.compiled.sums import window_sums

CELL, DIRECTIONS = 4, 8


class Recipe(NamedTuple):
    """The front end's numbers, in float32."""

    opponents: np.ndarray  # (O, C)
    votes: np.ndarray  # (3, 8)
    taps: np.ndarray  # (8,) of the blur along one axis
    gradient_gain: float
    contrast_gain: float
    root_floor: float
    brightness_gain: float
    energy_gain: float
    near: int
    far: int
    far_share: float


def described(images: np.ndarray, recipe: Recipe) -> np.ndarray:
    """From C-contiguous float32 (n, C, H, W), in whole cells."""
    count, _, height, width = images.shape
    rows, columns, rim = height // CELL, width // CELL, recipe.far
    maps = np.empty((count, DIRECTIONS + 2 * len(recipe.opponents) + 2, rows, columns), np.float32)
    lines = np.zeros((2 * DIRECTIONS + 4 * CELL + 2, width + 2 * LANES), np.float32)
    planes = np.zeros((8, (rows + rim) * (columns + rim) + 2 * LANES), np.float32)
    for image, own in zip(images, maps, strict=True):
        _pool(image, recipe, lines, own)
        _normalize(own, recipe, planes)
    np.log(energy := maps[:, -1], out=energy)
    energy *= recipe.energy_gain
    return maps


@entry
def _pool(image: np.ndarray, recipe: Recipe, lines: np.ndarray, maps: np.ndarray) -> None:
    """The blurred votes and then the mean opponent colours, in the first of the ``maps``."""
    channels, height, width = image.shape
    above, below, luma = lines[:DIRECTIONS], lines[DIRECTIONS : 2 * DIRECTIONS], lines[-CELL - 2 :]
    slopes, votes, taps = lines[2 * DIRECTIONS :], recipe.votes, recipe.taps
    # A band of pixels is the lower half of one row of cells' blur, and the upper half of the next.
    for band in range(height // CELL + 1):
        top = CELL * band - CELL // 2
        for line in range(CELL + 2):
            y, own = min(max(top - 1 + line, 0), height - 1), luma[line, 1:]
            for channel in range(channels):
                _add(
                    own,
                    recipe.opponents[0, channel] * np.float32(recipe.gradient_gain),
                    image[channel, y],
                    channel > 0,
                )
            luma[line, 0], own[width] = own[0], own[width - 1]
        for line in range(CELL):
            inside = np.float32(0 <= top + line < height)
            for x in range(0, width, LANES):
                dx = load(luma[line + 1], x + 2) - load(luma[line + 1], x)
                dy = load(luma[line + 2], x + 1) - load(luma[line], x + 1)
                store(slopes[3 * line], x, inside * dx)
                store(slopes[3 * line + 1], x, dy)
                store(slopes[3 * line + 2], x, root(dx * dx + 1e-6 + dy * dy))
        for direction in range(DIRECTIONS):
            cos, sin, beyond = votes[0, direction], votes[1, direction], votes[2, direction]
            done, begun = above[direction], below[direction]
            for x in range(0, width, LANES):
                lower, upper = load(begun, x), single(0)
                for line in range(CELL):
                    along = cos * load(slopes[3 * line], x) + sin * load(slopes[3 * line + 1], x)
                    vote = larger(along + beyond * load(slopes[3 * line + 2], x), 0)
                    lower += taps[CELL + line] * vote
                    upper += taps[line] * vote
                store(done, x + CELL // 2, lower)
                store(begun, x, upper)
            if band:
                store(done, width + CELL // 2, 0)
                _blur_across(done, taps, maps[direction, band - 1])
    column_sums = luma[0]
    for row in range(height // CELL):
        for channel in range(channels):
            for line in range(CELL):
                _add(
                    column_sums,
                    np.float32(1 / CELL**2),
                    image[channel, CELL * row + line],
                    line > 0,
                )
            means = luma[1, : width // CELL]
            for x in range(len(means)):
                means[x] = (column_sums[4 * x] + column_sums[4 * x + 1]) + (
                    column_sums[4 * x + 2] + column_sums[4 * x + 3]
                )
            for colour in range(len(recipe.opponents)):
                _add(
                    maps[DIRECTIONS + colour, row],
                    recipe.opponents[colour, channel],
                    means,
                    channel > 0,
                )


@compiled
def _add(sums: np.ndarray, weight: float, values: np.ndarray, begun: bool) -> None:
    for x in range(len(values)):
        sums[x] = weight * values[x] + (sums[x] if begun else np.float32(0))


@compiled
def _blur_across(line: np.ndarray, taps: np.ndarray, cells: np.ndarray) -> None:
    a, b, c, d = taps[0], taps[1], taps[2], taps[3]  # the others mirror them
    for x in range(len(cells)):
        at = CELL * x
        outer = a * (line[at] + line[at + 7]) + b * (line[at + 1] + line[at + 6])
        cells[x] = outer + c * (line[at + 2] + line[at + 5]) + d * (line[at + 3] + line[at + 4])


@entry
def _normalize(maps: np.ndarray, recipe: Recipe, planes: np.ndarray) -> None:
    """Turns the pooled maps into features, but leaves the energy without its logarithm."""
    count, rows, columns = maps.shape
    colours, pitch, reach = len(recipe.opponents), columns + recipe.far, recipe.far // 2
    squares, bright, scratch = planes[0], planes[1], planes[2]
    near, far, surround, gains = planes[3], planes[4], planes[5], planes[6]
    for y in range(rows):  # within a rim of zeros
        own, of_bright = (
            squares[(y + reach) * pitch + reach :],
            bright[(y + reach) * pitch + reach :],
        )
        for direction in range(DIRECTIONS):
            _add(own, np.float32(1), maps[direction, y], direction > 0)
        for x in range(columns):
            own[x] *= own[x]
        _add(of_bright, np.float32(1), maps[DIRECTIONS, y], y < 0)
    inner = squares[(reach - recipe.near // 2) * (pitch + 1) :]
    window_sums(inner, pitch, recipe.near, recipe.near, rows * pitch - recipe.far, scratch, near)
    window_sums(squares, pitch, recipe.far, recipe.far, rows * pitch - recipe.far, scratch, far)
    window_sums(bright, pitch, recipe.far, recipe.far, rows * pitch - recipe.far, scratch, surround)
    of_near, of_far = planes[7], planes[7, columns:]
    for x in range(columns):
        of_near[x], of_far[x] = _share(x, columns, recipe.near), _share(x, columns, recipe.far)
    floor, far_share, one = (
        np.float32(recipe.root_floor),
        np.float32(recipe.far_share),
        np.float32(1),
    )
    contrast_gain = np.float32(recipe.contrast_gain)
    for y in range(rows):
        near_down, far_down = _share(y, rows, recipe.near), _share(y, rows, recipe.far)
        nears, fars, surrounds = near[y * pitch :], far[y * pitch :], surround[y * pitch :]
        energy, contrast = maps[count - 1, y], maps[DIRECTIONS, y]
        _add(maps[count - 2, y], np.float32(recipe.brightness_gain), contrast, y < 0)
        for x in range(columns):
            energy[x] = (
                nears[x] * near_down * of_near[x] + far_share * fars[x] * far_down * of_far[x] + one
            )
        for x in range(columns):
            gains[x] = one / math.sqrt(energy[x])
        for x in range(columns):
            contrast[x] = (
                (contrast[x] - surrounds[x] * far_down * of_far[x]) * gains[x] * contrast_gain
            )
        for direction in range(DIRECTIONS):
            cells = maps[direction, y]
            for x in range(columns):
                cells[x] = math.sqrt(cells[x] * gains[x] + floor)
        for colour in range(DIRECTIONS, DIRECTIONS + colours):
            signed, negated = maps[colour, y], maps[colour + colours, y]
            for x in range(columns):
                value = signed[x]
                signed[x] = math.sqrt(max(value, np.float32(0)) + floor)
                negated[x] = math.sqrt(max(-value, np.float32(0)) + floor)


@compiled
def _share(at: int, length: int, side: int) -> np.float32:
    """Of each cell in a mean over ``side`` cells, which leaves out those beyond an edge."""
    return np.float32(1 / (min(at + side // 2, length - 1) - max(at - side // 2, 0) + 1))
