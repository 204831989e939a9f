"""Hard alignment of patches to templates, for the start of EM.

EM cannot reframe a template: one that starts a pixel or a rotation off stays there, because every
patch's pose makes up for it. So the start compares neighbouring frames directly.
"""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from mlgen.core.images.patches import Size
from mlgen.templates.kernels.plain import Kernel
from mlgen.templates.poses.placements import Placements, cut_at
from mlgen.templates.poses.table import Poses
from mlgen.templates.scoring.chunks import Chunks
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
    """

    merit: Tensor
    correlation: Tensor
    where: Placements


class Registrar:
    """Searches some patches for templates. A correlation counts as no less than ``lowest``."""

    def __init__(self, kind: type[Kernel], lowest: float, chunks: Chunks) -> None:
        self.kernel, self.lowest = kind(chunks), lowest
        self.chunks, self.places = chunks, chunks.places

    def register(self, templates: Tensor) -> Registration:
        chunks, results = self.chunks, []
        for batch in templates.split(max(AT_ONCE, chunks.n_templates)):
            posed = pose_templates(batch, self.places, chunks.dtype)
            results.append(self.kernel.best_poses(posed, self._penalties, self.lowest))
        merit, correlation, *pose = (
            chunks.patches.in_order([torch.cat(values, 1)]) for values in zip(*results, strict=True)
        )
        return Registration(merit.double(), correlation.double(), self.places.placements(*pose))

    def cuts(self, where: Placements) -> Tensor:
        return standardize(cut_at(self.chunks.patches, where, self.places.warps.size))

    def reframe(self, templates: Tensor) -> Tensor:
        """Average each template's patches in nearby frames and keep the best, until none moves."""
        moves = _moves(self.places.warps.poses).to(self.chunks.device)
        for _ in range(MAX_REFRAMINGS if len(moves) > 1 else 0):
            current = self.register(templates)
            choice = current.merit.argmax(1, keepdim=True)
            members = one_hot(choice[:, 0], len(templates)).double()
            poses = Placements(*(value.gather(1, choice) for value in vars(current.where).values()))
            cuts = self.cuts(poses.moved(moves))
            weights = members * current.correlation
            frames = standardize(torch.einsum("nm,ngchw->mgchw", weights, cuts))

            merit = self.register(frames.flatten(0, 1)).merit.unflatten(1, frames.shape[:2])
            totals = torch.einsum("nm,nmg->mg", members, merit)
            best = (totals >= totals.amax(1, keepdim=True) - TIE).int().argmax(1)
            has_members = (members.sum(0) > 0)[:, None, None, None]
            each = torch.arange(len(best), device=best.device)
            templates = frames[each, best].where(has_members, templates)
            if not best.any():
                break
        return templates

    def _penalties(self, size: Size) -> Tensor:
        """(Y, X) by the squared distance from the patch's centre, which is 1 at the last place."""
        away = []
        for axis, length in zip(self.places.axes, size, strict=True):
            slack = max(length - axis.template, 1) + 2 * axis.overhang
            away.append(((2 * axis.centres(axis.n_places(length)) - (length - 1)) / slack) ** 2)
        return torch.as_tensor(-CENTRING * (away[0][:, None] + away[1]), dtype=self.chunks.dtype)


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
