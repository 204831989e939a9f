"""The steps of ``inference.matching``, with an area in each lane of a vector.

A symmetric 2x2 matrix is a tuple of xx, xy and yy. A flat array holds one vector after the other.
"""

from typing import Any, NamedTuple

import numpy as np

from mlgen.core.vectors import (
    LANES,
    compiled,
    entry,
    lanes_above,
    larger,
    load,
    log,
    single,
    store,
    where_above,
)

NEVER = -1e30


class Children(NamedTuple):
    """Of C compositions, with up to K children of B types each."""

    counts: np.ndarray  # (C,)
    kinds: np.ndarray  # (C, K, B)
    shares: np.ndarray  # (C, K, B)
    gains: np.ndarray  # (C, K)
    offsets: np.ndarray  # (C, K, 2)
    covariances: np.ndarray  # (C, K, 2, 2)
    root_variance: float
    anchor_widening: float
    centre_widening: float
    least_fit: float


class Members(NamedTuple):
    """Of A areas, with up to E members each."""

    order: np.ndarray  # (A,) by rising count
    counts: np.ndarray  # (A,) up to E
    gains: np.ndarray  # (A, E)
    evidence: np.ndarray  # (A, E, T)
    roots: np.ndarray  # (A, E, T or 1, 2)


def matched(children: Children, members: Members) -> list[np.ndarray]:
    """The fields of ``Instances``, with log ratios that count from no child being matched."""
    (size, most), (count, width, types) = children.gains.shape, members.evidence.shape
    found = [np.zeros((count, size, *shape), np.float32) for shape in ((), (2,), (2, 2), (most, 2))]
    found.insert(3, np.full((count, size, most), -1))
    block = np.zeros((4, width * types * LANES), np.float32)
    pairs = np.zeros((4, most * width * LANES), np.float32)
    trials = np.zeros((3, max(6 + 3 * most, most + width) * LANES), np.float32)
    _match(children, members, block, pairs, trials, *found)
    return found


@entry
def _match(
    children: Children,
    members: Members,
    block: np.ndarray,
    pairs: np.ndarray,
    trials: np.ndarray,
    log_ratios: np.ndarray,
    roots: np.ndarray,
    covariances: np.ndarray,
    taken: np.ndarray,
    votes: np.ndarray,
) -> None:
    """A trial holds the log ratio, the root, its precision, and each child's member and vote."""
    best, trial, used = trials[0], trials[1], trials[2]
    for first in range(0, len(members.order), LANES):
        areas = members.order[first : first + LANES]
        width = members.counts[areas[-1]]
        _gather(members, areas, width, block)
        for c in range(len(children.counts)):
            count, own = children.counts[c], children.covariances[c]
            _pair(
                children, c, block, width, members.evidence.shape[2], members.roots.shape[2], pairs
            )
            store(best, 0, NEVER)
            for attempt in range(3):
                if attempt == 0:
                    _about_best_anchor(pairs, own, count, width, children)
                elif attempt == 1:
                    _about(pairs, own, count, width, single(0), single(0), children.centre_widening)
                else:
                    _given_others(pairs, own, count, width, best)
                _choose(pairs[3], count, width, used, trial)
                _score(pairs, own, count, width, children.root_variance, trial)
                new, old = load(trial, 0), load(best, 0)
                for at in range(0, (6 + 3 * count) * LANES, LANES):
                    store(best, at, where_above(new, old, load(trial, at), load(best, at)))
            for lane in range(len(areas)):
                a, fields = areas[lane], best[lane::LANES]
                log_ratios[a, c], roots[a, c, 0], roots[a, c, 1] = fields[0], fields[1], fields[2]
                xx, xy, yy = _inverse((fields[3], fields[4], fields[5]))
                covariances[a, c, 0, 0], covariances[a, c, 1, 1] = xx, yy
                covariances[a, c, 0, 1] = covariances[a, c, 1, 0] = xy
                for k in range(count):
                    taken[a, c, k] = fields[6 + 3 * k]
                    votes[a, c, k, 0], votes[a, c, k, 1] = fields[7 + 3 * k], fields[8 + 3 * k]


@compiled
def _gather(members: Members, areas: np.ndarray, width: int, block: np.ndarray) -> None:
    """Rows of the members' evidence, roots across and down, and gains."""
    types, placed = members.evidence.shape[2], members.roots.shape[2]
    for lane in range(len(areas)):
        for e in range(width):
            a = areas[lane]
            block[3, e * LANES + lane] = members.gains[a, e]
            for t in range(types):
                block[0, (e * types + t) * LANES + lane] = members.evidence[a, e, t]
            for t in range(placed):
                at = (e * placed + t) * LANES + lane
                block[1, at], block[2, at] = members.roots[a, e, t, 0], members.roots[a, e, t, 1]


@compiled
def _pair(
    children: Children,
    c: int,
    block: np.ndarray,
    width: int,
    types: int,
    placed: int,
    pairs: np.ndarray,
) -> None:
    """Rows of gains, and of votes across and down. The last row is left for gains about a root."""
    for k in range(children.counts[c]):
        for e in range(width):
            fit = x = y = single(0)
            for branch in range(children.kinds.shape[2]):
                kind = children.kinds[c, k, branch]
                part = children.shares[c, k, branch] * load(block[0], (e * types + kind) * LANES)
                at = (e * placed + min(kind, placed - 1)) * LANES
                fit, x, y = fit + part, x + part * load(block[1], at), y + part * load(block[2], at)
            fit, at = larger(fit, children.least_fit), (k * width + e) * LANES
            x, y = (
                (x / fit, y / fit)
                if placed > 1
                else (load(block[1], e * LANES), load(block[2], e * LANES))
            )
            store(pairs[0], at, log(fit) + children.gains[c, k] + load(block[3], e * LANES))
            store(pairs[1], at, x - children.offsets[c, k, 0])
            store(pairs[2], at, y - children.offsets[c, k, 1])


@compiled
def _determinant(matrix: Any) -> Any:
    return matrix[0] * matrix[2] - matrix[1] * matrix[1]


@compiled
def _inverse(matrix: Any) -> Any:
    scale = np.float32(1) / _determinant(matrix)
    return matrix[2] * scale, np.float32(0) - matrix[1] * scale, matrix[0] * scale


@compiled
def _times(matrix: Any, x: Any, y: Any) -> Any:
    return matrix[0] * x + matrix[1] * y, matrix[1] * x + matrix[2] * y


@compiled
def _widened(covariances: np.ndarray, k: int, variance: float) -> Any:
    more = np.float32(variance)
    return (
        single(covariances[k, 0, 0] + more),
        single(covariances[k, 0, 1]),
        single(covariances[k, 1, 1] + more),
    )


@compiled
def _at(pairs: np.ndarray, at: int, x: Any, y: Any, precision: Any) -> Any:
    dx, dy = load(pairs[1], at) - x, load(pairs[2], at) - y
    pull_x, pull_y = _times(precision, dx, dy)
    return load(pairs[0], at) - 0.5 * (pull_x * dx + pull_y * dy)


@compiled
def _about(
    pairs: np.ndarray,
    covariances: np.ndarray,
    count: int,
    width: int,
    x: Any,
    y: Any,
    widening: float,
) -> Any:
    """Fills in the gains about these roots. Returns their sum, if no two children were rivals."""
    whole = single(0)
    for k in range(count):
        precision, most = _inverse(_widened(covariances, k, widening)), single(0)
        for at in range(k * width * LANES, (k + 1) * width * LANES, LANES):
            gain = _at(pairs, at, x, y, precision)
            store(pairs[3], at, gain)
            most = larger(most, gain)
        whole += most
    return whole


@compiled
def _about_best_anchor(
    pairs: np.ndarray, covariances: np.ndarray, count: int, width: int, children: Children
) -> None:
    cost, widening = 0.5 / children.root_variance, children.anchor_widening
    first = second = third = best = (single(NEVER), single(0), single(0))
    for at in range(0, count * width * LANES, LANES):
        x, y = load(pairs[1], at), load(pairs[2], at)
        first, other = _ranked(first, (load(pairs[0], at) - cost * (x * x + y * y), x, y))
        second, other = _ranked(second, other)
        third, other = _ranked(third, other)
    for _, x, y in (first, second, third):
        merit = _about(pairs, covariances, count, width, x, y, widening) - cost * (x * x + y * y)
        best, other = _ranked(best, (merit, x, y))
    _about(pairs, covariances, count, width, best[1], best[2], widening)


@compiled
def _ranked(old: Any, new: Any) -> Any:
    """Of two triples, the one whose first entry is higher, and then the other."""
    a, b = new[0], old[0]
    return (
        (larger(a, b), where_above(a, b, new[1], old[1]), where_above(a, b, new[2], old[2])),
        (
            where_above(a, b, b, a),
            where_above(a, b, old[1], new[1]),
            where_above(a, b, old[2], new[2]),
        ),
    )


@compiled
def _given_others(
    pairs: np.ndarray, covariances: np.ndarray, count: int, width: int, best: np.ndarray
) -> None:
    whole = load(best, 3 * LANES), load(best, 4 * LANES), load(best, 5 * LANES)
    all_x, all_y = _times(whole, load(best, LANES), load(best, 2 * LANES))
    for k in range(count):
        field, covariance = (6 + 3 * k) * LANES, _widened(covariances, k, 0.0)
        own = _if_matched(_inverse(covariance), load(best, field))
        doubt = _inverse((whole[0] - own[0], whole[1] - own[1], whole[2] - own[2]))
        own_x, own_y = _times(own, load(best, field + LANES), load(best, field + 2 * LANES))
        x, y = _times(doubt, all_x - own_x, all_y - own_y)
        wider = covariance[0] + doubt[0], covariance[1] + doubt[1], covariance[2] + doubt[2]
        precision, cost = _inverse(wider), 0.5 * log(_determinant(wider) / _determinant(covariance))
        for at in range(k * width * LANES, (k + 1) * width * LANES, LANES):
            store(pairs[3], at, _at(pairs, at, x, y, precision) - cost)


@compiled
def _if_matched(matrix: Any, member: Any) -> Any:
    factor = where_above(member, -0.5, 1, 0)
    return matrix[0] * factor, matrix[1] * factor, matrix[2] * factor


@compiled
def _choose(gains: np.ndarray, count: int, width: int, used: np.ndarray, trial: np.ndarray) -> None:
    """Takes the best positive pair, again and again. ``used`` bars children, and then members."""
    for at in range(0, (count + width) * LANES, LANES):
        store(used, at, 0)
    for k in range(count):
        store(trial, (6 + 3 * k) * LANES, -1)
    for _ in range(min(count, width)):
        best, child, member = single(0), single(-1), single(-1)
        for k in range(count):
            most, which = single(0), single(-1)
            for e in range(width):
                gain = load(gains, (k * width + e) * LANES) + load(used, (count + e) * LANES)
                most, which = larger(gain, most), where_above(gain, most, e, which)
            most += load(used, k * LANES)
            child, member = (
                where_above(most, best, k, child),
                where_above(most, best, which, member),
            )
            best = larger(most, best)
        if not lanes_above(best, 0):
            return
        for k in range(count):
            apart, field = (child - k) * (child - k), (6 + 3 * k) * LANES
            store(used, k * LANES, where_above(apart, 0.5, load(used, k * LANES), NEVER))
            store(trial, field, where_above(apart, 0.5, load(trial, field), member))
        for e in range(width):
            apart, at = (member - e) * (member - e), (count + e) * LANES
            store(used, at, where_above(apart, 0.5, load(used, at), NEVER))


@compiled
def _score(
    pairs: np.ndarray,
    covariances: np.ndarray,
    count: int,
    width: int,
    root_variance: float,
    trial: np.ndarray,
) -> None:
    """Fills in a trial whose members are chosen."""
    fit = sum_x = sum_y = xy = single(0)
    xx = yy = single(1 / root_variance)
    for k in range(count):
        field = (6 + 3 * k) * LANES
        member, gain, x, y = load(trial, field), single(0), single(0), single(0)
        for e in range(width):
            apart, at = (member - e) * (member - e), (k * width + e) * LANES
            gain = where_above(apart, 0.5, gain, load(pairs[0], at))
            x, y = (
                where_above(apart, 0.5, x, load(pairs[1], at)),
                where_above(apart, 0.5, y, load(pairs[2], at)),
            )
        store(trial, field + LANES, x)
        store(trial, field + 2 * LANES, y)
        own = _if_matched(_inverse(_widened(covariances, k, 0.0)), member)
        pull_x, pull_y = _times(own, x, y)
        xx, xy, yy, sum_x, sum_y = (
            xx + own[0],
            xy + own[1],
            yy + own[2],
            sum_x + pull_x,
            sum_y + pull_y,
        )
        fit += gain - 0.5 * (pull_x * x + pull_y * y)
    x, y = _times(_inverse((xx, xy, yy)), sum_x, sum_y)
    fit += 0.5 * (
        sum_x * x + sum_y * y - log(_determinant((xx, xy, yy)) * root_variance * root_variance)
    )
    for field, value in enumerate((fit, x, y, xx, xy, yy)):
        store(trial, field * LANES, value)
