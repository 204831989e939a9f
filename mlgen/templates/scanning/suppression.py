"""Keeping one box of those that overlap, however many there are and however they are turned."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlgen.templates.scanning.detections import Detections

SAME_THING = 0.5  # boxes that overlap a better one by this much vote on where it is
OTHER_CLASS = 0.7  # and by this much, the better one is kept whatever its class
VOTERS = 0.4  # a box votes if its log ratio is at least this share of the better one's
VOTE_SCALE = 0.06  # the fall in correlation that divides a vote by e
_STEPS = (np.arange(10) + 0.5) / 10 - 0.5
_GRID = (_STEPS[:, None] + 1j * _STEPS).ravel()


def least_voter(log_ratio: Any) -> Any:
    return log_ratio - (1 - VOTERS) * abs(log_ratio)


def suppress(
    found: Detections, wanted: Tensor, overlap: float, most: float, votes: bool
) -> Detections:
    """Of boxes that are sorted best first, keep up to ``most`` of those that are ``wanted``."""
    from scipy.spatial import KDTree

    columns = found.x, found.y, found.width, found.height, found.rotation.deg2rad()
    boxes, kinds = torch.stack(columns, 1).numpy(), found.label.numpy()
    ratios, correlations = found.log_ratio.numpy(), found.correlation.numpy()
    voted = torch.cat([torch.stack([*columns[:4], found.scale], 1), found.upright], 1).numpy()
    tree, reach = KDTree(boxes[:, :2]), np.hypot(boxes[:, 2], boxes[:, 3]) / 2
    alive, kept, rows, longest = wanted.numpy().copy(), list[int](), [], reach.max(initial=0)
    for index in np.flatnonzero(alive):
        if not alive[index] or len(kept) >= most:
            continue
        near = np.array(tree.query_ball_point(boxes[index, :2], reach[index] + longest))
        near = near[near >= index]
        shares, same = _overlaps(boxes[index], boxes[near]), kinds[near] == kinds[index]
        alive[near[shares > np.where(same, overlap, max(overlap, OTHER_CLASS))]] = False
        near = near[same & (shares > SAME_THING) & (ratios[near] >= least_voter(ratios[index]))]
        weights = np.exp(np.minimum(correlations[near] - correlations[index], 0) / VOTE_SCALE)
        kept.append(int(index))
        rows.append(weights @ voted[near] / weights.sum() if votes else voted[index])
    best = found[torch.tensor(kept, dtype=torch.long)]
    means = torch.from_numpy(np.reshape(rows, (-1, 9)))
    # Voters may be turned otherwise, so the best one keeps its own shape.
    growth, x, y = means[:, 4] / best.scale, means[:, 0], means[:, 1]
    sides: Any = {"width": best.width * growth, "height": best.height * growth}
    return replace(best, x=x, y=y, scale=means[:, 4], upright=means[:, 5:], **sides)


def _overlaps(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Intersections over unions of rows of x, y, width, height and angle."""
    # In the first box's own frame, with points as complex numbers.
    centres = (others[:, 0] - box[0] + 1j * (others[:, 1] - box[1])) * np.exp(1j * box[4])
    halves, own = others[:, 2:4] / 2, box[2:4] / 2
    apart = np.abs(np.stack([centres.real, centres.imag], 1))
    shared = np.minimum(halves + own - apart, 2 * np.minimum(halves, own)).clip(0).prod(1)
    areas, turns = 4 * halves.prod(1), box[4] - others[:, 4]
    if (is_turned := abs(np.sin(turns)) > 1e-6).any():  # those are measured on a grid of points
        points = _GRID.real * others[is_turned, 2:3] + 1j * _GRID.imag * others[is_turned, 3:4]
        points = centres[is_turned, None] + points * np.exp(1j * turns[is_turned, None])
        inside = (abs(points.real) < own[0]) & (abs(points.imag) < own[1])
        shared[is_turned] = np.minimum(inside.mean(1) * areas[is_turned], 4 * own.prod())
    return shared / (areas + 4 * own.prod() - shared)
