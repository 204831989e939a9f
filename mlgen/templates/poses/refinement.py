"""Poses between the steps of a grid, by Gauss-Newton on the pixels."""

import math
from operator import itemgetter
from typing import TypeVar

import torch
from torch import Tensor

from mlgen.core.devices import upload
from mlgen.core.images.affine import affine_grid, sample
from mlgen.core.images.patches import Patches
from mlgen.core.images.ranges import stretch
from mlgen.templates.poses.circle import disc
from mlgen.templates.poses.placements import Placements
from mlgen.templates.poses.table import Poses
from mlgen.templates.sphere import standardize

STEPS, NO_MOVE = 4, 1e-3  # what is less than this share of a step is rounding
LEAST_CORRELATION = 0.1  # below it, a patch says too little to be moved
Found = TypeVar("Found", bound=Placements)


def refined(
    found: Found, which: Tensor, pictures: Tensor, patches: Patches, poses: Poses, pixel: float = 1
) -> Found:
    """Move (N,) poses by up to one step, along the axes that were searched.

    Args:
        which: (N,) each patch's picture among the (M, C, h, w) ``pictures``, or -1 to leave it.
        pixel: the step of the shifts.
    """
    limits = found.x.new_tensor([*poses.steps, *[pixel * poses.shifts] * 2])
    if not (any(poses.steps) or poses.shifts):
        return found
    size = pictures.shape[2], pictures.shape[3]
    mask = disc(size, pictures.device) if poses.circle else torch.ones_like(pictures[0, 0]).bool()
    basis = _basis(standardize(pictures.detach().double()), limits > 0)[..., mask].flatten(2)
    solver, basis = torch.linalg.pinv(basis, rtol=1e-6).float().movedim(1, 0), basis.float()
    parts = []
    for group in patches.groups:
        for indices, pixels in group.batches():
            rows = torch.as_tensor(indices, device=which.device)
            images = stretch(upload(pixels, which.device).double()).float()
            start, own = found.map(itemgetter(rows)), which[rows].clamp(min=0)
            moves, fit = limits.new_zeros(len(rows), 4), None
            for _ in range(STEPS):
                points = start.moved(_as_moves(moves)).points(size, torch.float32)[:, mask][:, None]
                seen = sample(images, points)[:, :, 0]
                if fit is not None:  # what lies past the patch's edge must not pull
                    sides = points.new_tensor(group.size[::-1])
                    inside = ((points - (sides - 1) / 2).abs() <= sides / 2).all(3)
                    guess = torch.addcmul(fit[:, 1:2], fit[:, :1], basis[own, 0]).view_as(seen)
                    seen = seen.where(inside, guess)
                seen = seen.flatten(1)
                fit = (seen @ solver.flatten(1)).unflatten(1, solver.shape[1:])
                fit = fit[torch.arange(len(own), device=own.device), own]
                is_seen = fit[:, 0] > LEAST_CORRELATION * seen.std(1) * seen.shape[1] ** 0.5 + 1e-6
                step = (fit[:, 2:] / fit[:, :1]).where(is_seen[:, None], 0)
                moves = (moves - step).clamp(-limits, limits)
            parts.append(moves * (moves.abs() > NO_MOVE * limits))
    return found.moved(_as_moves(patches.in_order(parts) * (which >= 0)[:, None]))


def _basis(pictures: Tensor, is_free: Tensor) -> Tensor:
    """(M, 6, C, h, w): each picture, a constant, and its changes with the four parts of a pose."""
    one = pictures.new_ones(1)
    x, y = affine_grid((pictures.shape[2], pictures.shape[3]), one, 0 * one)[0].unbind(2)
    down, across = torch.gradient(pictures, dim=(2, 3))
    changes = across * x + down * y, (across * y - down * x) * (math.pi / 180), across, down
    changed = torch.stack(changes, 1) * is_free[:, None, None, None]
    return torch.cat([torch.stack([pictures, torch.ones_like(pictures)], 1), changed], 1)


def _as_moves(moves: Tensor) -> Tensor:
    return torch.cat([moves[:, :1].exp(), moves[:, 1:]], 1)
