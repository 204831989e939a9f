"""Hard alignment of patches to templates, for the start of EM.

EM cannot reframe a template: one that starts a pixel or a rotation off stays there, because every
patch's pose makes up for it. So the start compares neighbouring frames directly.
"""

import itertools
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from mlgen.core.images.patches import Size
from mlgen.templates.kernels.choice import Kernel
from mlgen.templates.poses.table import Poses
from mlgen.templates.scoring.chunks import Layout
from mlgen.templates.scoring.reducers import Placements, cut_at, placements
from mlgen.templates.scoring.windows import pose_templates
from mlgen.templates.sphere import standardize

MAX_REFRAMINGS = 10
# The squared correlation that a place at the patch's edge must win by, which centres templates on
# what the patches show. A like penalty on warps would split the patches between tilted templates.
CENTRING = 0.1
TIE = 1e-4  # a lone patch fits all its frames alike, and rounding must not choose between them
AT_ONCE = 64  # templates that are warped together


@dataclass(frozen=True)
class Registration:
    """The best pose of each of P templates in each patch; every tensor is (N, P).

    The merit is the squared correlation, less for a pose that overhangs or is far from the middle.
    Unlike the likelihood, it does not grow with the scale.
    """

    merit: Tensor
    correlation: Tensor
    where: Placements


def register(templates: Tensor, kernel: Kernel) -> Registration:
    layout, results = kernel.layout, []
    for batch in templates.split(max(AT_ONCE, layout.n_templates)):
        posed = pose_templates(batch, layout).to(layout.dtype)
        results.append(kernel.best_poses(posed, partial(_penalties, layout)))
    merit, correlation, warp, down, across = (
        layout.patches.in_order([torch.cat(values, 1)]) for values in zip(*results, strict=True)
    )
    return Registration(
        merit.double(), correlation.double(), placements(warp, down, across, layout)
    )


def _penalties(layout: Layout, size: Size) -> Tensor:
    """(Y, X) by the squared distance from the patch's centre, which is 1 at the last place."""
    shifted = []
    for axis, length in zip((layout.rows, layout.columns), size, strict=True):
        slack = max(length - axis.template, 1) + 2 * axis.overhang
        shifted.append(((2 * axis.centres(axis.n_places(length)) - (length - 1)) / slack) ** 2)
    return torch.as_tensor(-CENTRING * (shifted[0][:, None] + shifted[1]), dtype=layout.dtype)


def reframe(templates: Tensor, kernel: Kernel) -> Tensor:
    """Average each template's patches in nearby frames and keep the best, until none moves."""
    layout = kernel.layout
    moves = _moves(layout.warps.poses).to(layout.device)
    if len(moves) == 1:
        return templates
    for _ in range(MAX_REFRAMINGS):
        current = register(templates, kernel)
        choice = current.merit.argmax(1, keepdim=True)
        members = one_hot(choice[:, 0], len(templates)).double()
        poses = Placements(*(value.gather(1, choice) for value in vars(current.where).values()))
        cuts = standardize(cut_at(layout.patches, _moved(poses, moves), layout.warps.size))
        frames = standardize(torch.einsum("nm,ngchw->mgchw", members * current.correlation, cuts))

        merit = register(frames.flatten(0, 1), kernel).merit.unflatten(1, frames.shape[:2])
        totals = torch.einsum("nm,nmg->mg", members, merit)
        best = (totals >= totals.amax(1, keepdim=True) - TIE).int().argmax(1)
        has_members = (members.sum(0) > 0)[:, None, None, None]
        each = torch.arange(len(best), device=best.device)
        templates = frames[each, best].where(has_members, templates)
        if not best.any():
            break
    return templates


def _moves(poses: Poses) -> Tensor:
    """(G, 4) changes of frame as (scale, rotation, x, y): none, then one grid step each way."""
    moves = [(1.0, 0.0, 0.0, 0.0)]
    if poses.shifts:
        moves += [(1, 0, x, y) for x, y in itertools.product((-1, 0, 1), repeat=2) if x or y]
    if len(poses.rotations) > 1:
        step = (max(poses.rotations) - min(poses.rotations)) / (len(poses.rotations) - 1)
        moves += [(1, step, 0, 0), (1, -step, 0, 0)]
    if len(poses.scales) > 1:
        step = (max(poses.scales) / min(poses.scales)) ** (1 / (len(poses.scales) - 1))
        moves += [(step, 0, 0, 0), (1 / step, 0, 0, 0)]
    return torch.tensor(moves, dtype=torch.float64)


def _moved(poses: Placements, moves: Tensor) -> Placements:
    """(N, G) from (N, 1) poses, with each move made in the template's own frame."""
    zoom, turn, right, down = moves.T
    angle = poses.rotation.deg2rad()
    cos, sin = poses.scale * angle.cos(), poses.scale * angle.sin()
    return Placements(
        scale=poses.scale * zoom,
        rotation=poses.rotation + turn,
        x=poses.x + cos * right + sin * down,
        y=poses.y - sin * right + cos * down,
    )
