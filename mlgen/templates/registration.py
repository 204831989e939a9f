"""Hard alignment of patches to templates, for the start of EM.

EM cannot reframe a template: one that starts a pixel or a rotation off stays there, because every
patch's pose makes up for it. So the start compares neighbouring frames directly.
"""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from mlgen.templates.correlation import correlate, cut_windows, pose_templates
from mlgen.templates.inference import Placements, cut_at, placements
from mlgen.templates.layout import Chunk, Layout
from mlgen.templates.poses import Poses
from mlgen.templates.sphere import standardize

MAX_REFRAMINGS = 10
# The squared correlation that a place at the patch's edge must win by, which centres templates on
# what the patches show. A like penalty on warps would split the patches between tilted templates.
CENTRING = 0.1


@dataclass(frozen=True)
class Registration:
    """The best pose of each of P templates in each patch; every tensor is (N, P).

    The merit is the squared correlation, less for a pose that overhangs or is far from the middle.
    Unlike the likelihood, it does not grow with the scale.
    """

    merit: Tensor
    correlation: Tensor
    where: Placements


def register(templates: Tensor, layout: Layout) -> Registration:
    # Batches of the model's own size keep memory at what an E step takes.
    batches = [
        pose_templates(batch, layout).to(layout.dtype)
        for batch in templates.split(layout.n_templates)
    ]
    results = []
    for chunk in layout.chunks():
        windows = cut_windows(chunk, layout)
        covered = windows.counts / layout.overlap_counts[..., :1, None, None].to(layout.dtype)
        penalty = (-CENTRING * _eccentricity(chunk, layout)).where(windows.allowed, -torch.inf)
        found = [_best(correlate(posed, windows)[0], covered, penalty) for posed in batches]
        results.append([torch.cat(values).T for values in zip(*found, strict=True)])
    merit, correlation, *indices = map(layout.patches.in_order, zip(*results, strict=True))
    warp, down, across = indices
    return Registration(
        merit.double(), correlation.double(), placements(warp, down, across, layout)
    )


def _best(correlations: Tensor, covered: Tensor, penalty: Tensor) -> tuple[Tensor, ...]:
    """(M, n) merit, correlation, warp, place down and place across."""
    merits = torch.addcmul(penalty, correlations.square(), covered).flatten(2, 3)
    place = merits.amax(0).argmax(1)
    at_place = place[None, :, None].expand(len(merits), -1, -1, -1)
    merit, warp = merits.gather(2, at_place)[:, :, 0].max(0)
    correlation = correlations.flatten(2, 3).gather(2, at_place)[:, :, 0].gather(0, warp[None])[0]
    across = correlations.shape[3]
    return merit, correlation, warp, place // across, place % across


def _eccentricity(chunk: Chunk, layout: Layout) -> Tensor:
    """(Y, X, n) squared distances from the patch's centre; 1 at the last place along an axis."""
    shifted = []
    for axis, lengths, count in zip(
        (layout.rows, layout.columns), chunk.sizes, chunk.anchors.shape[:2], strict=True
    ):
        slack = (lengths - axis.template).clamp(min=1) + 2 * axis.overhang
        centres = lengths.new_tensor(axis.centres(count))[:, None]
        shifted.append(((2 * centres - (lengths - 1)) / slack).square())
    return shifted[0][:, None] + shifted[1]


def reframe(templates: Tensor, layout: Layout) -> Tensor:
    """Average each template's patches in nearby frames and keep the best, until none moves."""
    moves = _moves(layout.warps.poses).to(layout.device)
    if len(moves) == 1:
        return templates
    for _ in range(MAX_REFRAMINGS):
        current = register(templates, layout)
        choice = current.merit.argmax(1, keepdim=True)
        members = one_hot(choice[:, 0], len(templates)).double()
        poses = Placements(*(value.gather(1, choice) for value in vars(current.where).values()))
        cuts = standardize(cut_at(layout.patches, _moved(poses, moves), layout.warps.size))
        frames = standardize(torch.einsum("nm,ngchw->mgchw", members * current.correlation, cuts))

        merit = register(frames.flatten(0, 1), layout).merit.unflatten(1, frames.shape[:2])
        best = torch.einsum("nm,nmg->mg", members, merit).argmax(1)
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
