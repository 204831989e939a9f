"""``inference.leaves.Leaves.shared_out``, with a leaf in each lane of a vector."""

import math

import numpy as np

from mlgen.core.vectors import LANES, entry, exp, larger, largest, load, root, single, store, total


def shared_out(
    fits: np.ndarray,
    gaussians: np.ndarray,
    parents: np.ndarray,
    places: np.ndarray,
    counts: np.ndarray,
    clutter: np.ndarray,
    moves: np.ndarray,
    blur: float,
    lowest: float,
    is_last: bool,
) -> list[np.ndarray]:
    """The fields of ``Shares``, for B trees of M leaves, where M is a whole number of vectors.

    Args:
        fits: (B, E, M) of each primitive's type to each leaf.
        gaussians: (B, 5, M) the leaves' x and y, and their covariances' xx, xy and yy.
        counts: (B,) the primitives.
        moves: (B, P, 2) of the leaves' parents.
    """
    trees, width, leaves = fits.shape
    shapes = (trees, moves.shape[1], 2, 2), moves.shape, (trees, leaves)
    found = [np.zeros(shape, np.float32) for shape in shapes]
    found += [clutter.repeat(width, 1), np.zeros((trees, width), np.int64)]
    _share(
        fits,
        gaussians,
        parents,
        places,
        counts,
        moves,
        blur**2,
        lowest,
        is_last,
        np.empty((9, leaves), np.float32),
        *found,
    )
    return found


@entry
def _share(
    fits: np.ndarray,
    gaussians: np.ndarray,
    parents: np.ndarray,
    places: np.ndarray,
    counts: np.ndarray,
    moves: np.ndarray,
    widening: float,
    lowest: float,
    is_last: bool,
    rows: np.ndarray,
    information: np.ndarray,
    pull: np.ndarray,
    masses: np.ndarray,
    intensity: np.ndarray,
    likeliest: np.ndarray,
) -> None:
    xs, ys, xxs, xys, yys = rows[0], rows[1], rows[2], rows[3], rows[4]
    heights, densities, sums_x, sums_y = rows[5], rows[6], rows[7], rows[8]
    leaves = len(xs)
    for tree in range(len(fits)):
        own, mass = gaussians[tree], masses[tree]
        for m in range(leaves):
            xs[m] = own[0, m] + moves[tree, parents[tree, m], 0]
            ys[m] = own[1, m] + moves[tree, parents[tree, m], 1]
        for m in range(0, leaves, LANES):
            xx, xy, yy = load(own[2], m) + widening, load(own[3], m), load(own[4], m) + widening
            scale = 1 / (xx * yy - xy * xy)
            store(xxs, m, -0.5 * yy * scale)  # the exponent's factors
            store(xys, m, xy * scale)
            store(yys, m, -0.5 * xx * scale)
            store(heights, m, root(scale) * (1 / math.tau))
            store(sums_x, m, 0)
            store(sums_y, m, 0)
        for e in range(counts[tree]):
            x, y, of_point = places[tree, e, 0], places[tree, e, 1], fits[tree, e]
            summed = most = single(0)
            for m in range(0, leaves, LANES):
                dx, dy = x - load(xs, m), y - load(ys, m)
                power = dx * (dx * load(xxs, m) + dy * load(xys, m)) + dy * dy * load(yys, m)
                density = exp(larger(power, lowest)) * load(heights, m) * load(of_point, m)
                store(densities, m, density)
                summed, most = summed + density, larger(most, density)
            intensity[tree, e] += total(summed)
            scale = single(1 / intensity[tree, e])
            for m in range(0, leaves, LANES):
                share = load(densities, m) * scale
                store(mass, m, load(mass, m) + share)
                store(sums_x, m, load(sums_x, m) + share * x)
                store(sums_y, m, load(sums_y, m) + share * y)
            if is_last:
                highest, leaf = largest(most), 0
                while leaf < leaves - 1 and densities[leaf] < highest:
                    leaf += 1
                likeliest[tree, e] = leaf
        for m in range(leaves):
            parent, a, b, c = parents[tree, m], -2.0 * xxs[m], -1.0 * xys[m], -2.0 * yys[m]
            across, down = sums_x[m] - mass[m] * own[0, m], sums_y[m] - mass[m] * own[1, m]
            pull[tree, parent, 0] += a * across + b * down
            pull[tree, parent, 1] += b * across + c * down
            information[tree, parent, 0, 0] += mass[m] * a
            information[tree, parent, 0, 1] += mass[m] * b
            information[tree, parent, 1, 0] += mass[m] * b
            information[tree, parent, 1, 1] += mass[m] * c
