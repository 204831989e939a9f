"""Which poses a class takes: upright, mirrored, at quarter turns, or at any angle.

A pose is a number: ``N_ANGLES`` if it is mirrored, plus its steps of rotation after that.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from mlgen.templates.scanning.head import N_ANGLES

POSES = torch.arange(2 * N_ANGLES, device="cpu")
GROUPS = {
    "upright": POSES[:1],
    "mirrored": POSES[::N_ANGLES],
    "quarter turns": POSES[:: N_ANGLES // 4],
    "any angle": POSES,
}
STARTS, ROUNDS = 6, 3
ROUND = 0.2  # a shape whose squared axes differ from their mean by less has no direction


def turns_of(poses: Tensor) -> Tensor:
    """(n, 2) degrees, and whether each is mirrored."""
    return torch.stack([poses % N_ANGLES * (360 / N_ANGLES), poses // N_ANGLES], 1)


def pose_matrices(poses: Tensor, tilts: Tensor | float = 0) -> Tensor:
    """(n, 2, 2) on (x, y)."""
    angles, mirrored = turns_of(poses).T
    cos, sin, sign = (
        (angles + tilts).deg2rad().cos(),
        (angles + tilts).deg2rad().sin(),
        1 - 2 * mirrored,
    )
    return torch.stack([cos * sign, sin, -sin * sign, cos], 1).view(-1, 2, 2)


def after(second: Tensor, first: Tensor) -> Tensor:
    sign = 1 - 2 * (second // N_ANGLES)
    return (second + sign * first) % N_ANGLES + (
        second // N_ANGLES + first // N_ANGLES
    ) % 2 * N_ANGLES


class Alignment:
    """Hard EM over a group's poses, on (n, all poses, D) whitened examples."""

    def __init__(self, white: Tensor, products: Tensor, group: Tensor) -> None:
        self.white, self.group = white, group
        # Averaged over the group, as the front end's grid treats some angles otherwise.
        moved = after(group[:, None], group)
        self.products = (
            torch.stack([products[:, each][..., each] for each in moved]).mean(0).numpy()
        )

    def poses(self, used: Tensor) -> Tensor:
        """For each of the ``used`` examples, the pose that brings it into a common frame."""
        rows = used.nonzero()[:, 0].numpy()
        products, each = self.products[rows][:, :, rows].copy(), np.arange(len(rows))
        starts = products[:, :, :STARTS, 0].argmax(1).T
        products[each, :, each] = 0  # an example says nothing about its own pose
        for chosen in starts:
            for index in [*each] * ROUNDS:
                chosen[index] = products[index][:, each, chosen].sum(1).argmax()
        best = max(starts, key=lambda chosen: products[each, chosen][:, each, chosen].sum())
        poses = self.group[best]
        # The frame is that of most examples.
        return after(self.group[after(self.group, poses.mode()[0]) == 0], poses)

    def means(self, used: Tensor) -> Tensor:
        """(poses, D) of unit norm."""
        shown = after(self.group[:, None], self.poses(used))
        return normalize(self.white[used.nonzero()[:, 0], shown].mean(1))


def elongation(sides: Tensor, poses: Tensor) -> tuple[Tensor, Tensor]:
    """From upright boxes of things at known angles: their common shape, and each one's slant.

    The shape is (u, v) in the moments ``[[1 + u, v], [v, 1 - u]]`` of an ellipse of diagonal 1.
    """
    back, squares = pose_matrices(poses).mT[:, None], sides.square()
    bases = back @ torch.tensor([[[1.0, 0], [0, -1]], [[0, 1], [1, 0]]]) @ back.mT
    seen, rows = (squares[:, 0] - squares[:, 1]) / squares.sum(1), bases[..., 0, 0]
    shape = torch.linalg.solve(rows.T @ rows + 0.1 * torch.eye(2), rows.T @ seen)
    shape = shape * (shape.norm() > ROUND) / (shape.norm() / 0.98).clamp(min=1)
    slants = bases[..., 0, 1] @ shape * squares.mean(1)
    return shape, slants.clamp(-0.98 * sides.prod(1), 0.98 * sides.prod(1))
