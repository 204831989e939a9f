"""From terms to what a model says of each patch: its log ratio, its best pose, its posterior."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from mlgen.core.guest import as_guest
from mlgen.templates.poses.placements import Placements
from mlgen.templates.scoring.chunks import Chunk, Chunks, Piece
from mlgen.templates.scoring.frames import Frames
from mlgen.templates.scoring.score import Score
from mlgen.templates.scoring.terms import Terms, each_terms, placements_of, terms_of
from mlgen.templates.scoring.windows import PosedTemplates


@dataclass(frozen=True)
class Matches(Placements):
    """The most probable template and pose of each patch; each tensor is (N,)."""

    template: Tensor  # -1 where the variance component is more probable than all templates
    correlation: Tensor
    log_ratio: Tensor  # of the whole mixture

    @property
    def cluster(self) -> Tensor:
        return self.template


@dataclass(frozen=True)
class Posterior:
    """The probability of every template and pose, given each patch."""

    joint: Tensor  # (N, M, scales, rotations, len(y), len(x)); 0 where a pose does not fit
    y: Tensor  # the templates' centres, in the patches' pixels
    x: Tensor
    null: Tensor  # (N,) the rest of the probability, which a variance component holds
    mirrored: Tensor  # (N,) that of the mirrored poses, which ``joint`` counts with the others

    @property
    def templates(self) -> Tensor:
        """(N, M)"""
        return self.joint.sum((2, 3, 4, 5))

    @property
    def scales(self) -> Tensor:
        """(N, scales)"""
        return self.joint.sum((1, 3, 4, 5))

    @property
    def rotations(self) -> Tensor:
        """(N, rotations)"""
        return self.joint.sum((1, 2, 4, 5))

    @property
    def shifts(self) -> Tensor:
        """(N, len(y), len(x))"""
        return self.joint.sum((1, 2, 3))


def log_ratios(score: Score, posed: PosedTemplates, chunks: Chunks) -> Tensor:
    @as_guest  # the backward pass may run it again
    def of(pieces: list[Piece]) -> Tensor:
        return terms_of(score, posed, chunks.chunk(pieces)).log_ratios()

    def lightly(pieces: list[Piece]) -> Tensor:
        # Recomputing in the backward pass keeps one chunk's windows in memory, not all.
        return checkpoint(of, pieces, use_reentrant=False, preserve_rng_state=False)

    if not torch.is_grad_enabled():
        return chunks.patches.gather(map(Terms.log_ratios, each_terms(score, posed, chunks)))
    is_large = not chunks.can_keep(chunks.working_bytes)
    return chunks.patches.gather(map(lightly if is_large else of, chunks.plan()))


@torch.no_grad()
def posterior(score: Score, posed: PosedTemplates, chunks: Chunks) -> Posterior:
    places = chunks.places
    if isinstance(chunks, Frames):
        down, across = len(chunks.offsets), 1
    else:
        down, across = map(max, *(places.count(g.size) for g in chunks.patches.groups), (1, 1))

    def row(chunk: Chunk) -> Tensor:
        terms = terms_of(score, posed, chunk, whole=True)
        null, log_joint = terms.summed()[0].share[:, None], terms.log_joint.permute(4, 1, 0, 2, 3)
        joint = (log_joint.flatten(1).softmax(1) * (1 - null)).view(log_joint.shape)
        joint = pad(joint, (0, across - joint.shape[4], 0, down - joint.shape[3]))
        return torch.cat([null, joint.flatten(1)], 1)

    rows, shape = chunks.patches.gather(map(row, chunks)), [*map(len, chunks.poses.axes)]
    joint = rows[:, 1:].unflatten(1, (chunks.n_templates, *shape, down, across))
    joint, mirrored = joint.sum(4), joint[:, :, :, :, 1:].sum((1, 2, 3, 4, 5, 6))
    if isinstance(chunks, Frames):
        return Posterior(*_on_a_grid(joint[..., 0], chunks), rows[:, 0].clone(), mirrored)
    y, x = map(rows.new_tensor, (places.rows.centres(down), places.columns.centres(across)))
    if places.rows.off_centre.any():  # then the places are half a pixel apart
        between = rows.new_tensor(places.rows.off_centre).view(shape)[..., :1, None]
        halves = joint.new_zeros(*joint.shape[:4], 2 * down, 2 * across)
        halves[..., ::2, ::2], halves[..., 1::2, 1::2] = joint * between, joint * (1 - between)
        joint, (y, x) = halves, (torch.stack([v - 0.5, v], 1).flatten() for v in (y, x))
    return Posterior(joint, y, x, rows[:, 0].clone(), mirrored)


def _on_a_grid(joint: Tensor, frames: Frames) -> tuple[Tensor, Tensor, Tensor]:
    """The places as rows and columns, around the middle of the smallest patch."""
    steps, cells = frames.offsets.to(joint.device).unique(return_inverse=True)
    grid = joint.new_zeros(*joint.shape[:4], len(steps), len(steps))
    grid[..., cells[:, 0], cells[:, 1]] = joint
    sides = zip(frames.patches.smallest, frames.window, frames.places.warps.size, strict=True)
    y, x = ((((n - own) // 2 + own / 2) * size / own - 0.5 + steps) for n, own, size in sides)
    return grid, y.to(grid), x.to(grid)


@torch.no_grad()
def best_matches(score: Score, posed: PosedTemplates, chunks: Chunks) -> Matches:
    def row(terms: Terms) -> Tensor:
        whole, each = (
            terms.summed()[0],
            torch.arange(terms.log_joint.shape[4], device=chunks.device),
        )
        # The place first, as a maximum is far quicker than its index.
        by_place = terms.log_joint.flatten(0, 1).amax(0)
        down, across = unravel(by_place.flatten(0, 1).argmax(0), by_place.shape[:2])
        there = terms.log_joint[:, :, down, across, each]
        warp, template = unravel(there.flatten(0, 1).max(0)[1], there.shape[:2])
        where = vars(placements_of(chunks, terms.rows, warp, down, across)).values()
        correlation = terms.correlations[warp, template, down, across, each]
        columns = *where, template.masked_fill(whole.share > 0.5, -1), correlation, whole.log_ratio
        return torch.stack([column.double() for column in columns], 1)

    columns = chunks.patches.gather(map(row, each_terms(score, posed, chunks))).T.contiguous()
    scale, rotation, x, y, mirrored, template = columns[:6]
    return Matches(
        scale, rotation, x, y, mirrored.bool(), template.long(), *columns[6:].to(chunks.dtype)
    )


def unravel(flat: Tensor, shape: Sequence[int]) -> list[Tensor]:
    """The coordinates of flat indices. torch's own imports a symbolic algebra, which is slow."""
    return [flat // math.prod(shape[axis + 1 :]) % length for axis, length in enumerate(shape)]
