"""What a model infers about patches: the posterior, the best poses and the aligned patches."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from mlgen.core.images.patches import Patches, Size
from mlgen.templates.poses.warps import affine_grid, sample
from mlgen.templates.scoring.chunks import Chunk, Layout
from mlgen.templates.scoring.parameters import Parameters
from mlgen.templates.scoring.terms import Coefficients, chunk_terms, log_ratios


@dataclass(frozen=True)
class Placements:
    """Poses in patches; all four tensors have one shape, with a row for each patch.

    ``x`` and ``y`` give the template's centre, with (0, 0) at the centre of the top left pixel.
    ``rotation`` is in degrees, counter-clockwise as displayed.
    """

    scale: Tensor
    rotation: Tensor
    x: Tensor
    y: Tensor


@dataclass(frozen=True)
class Matches(Placements):
    """The most probable template and pose of each patch; each tensor is (N,)."""

    template: Tensor  # -1 where the variance component is more probable than all templates
    correlation: Tensor
    log_ratio: Tensor  # of the whole mixture


@dataclass(frozen=True)
class Posterior:
    """The probability of every template and pose, given each patch."""

    joint: Tensor  # (N, M, scales, rotations, len(y), len(x)); 0 where a pose does not fit
    y: Tensor  # the templates' centres, in the patches' pixels
    x: Tensor
    null: Tensor  # (N,) the rest of the probability, which a variance component holds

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


def posterior(parameters: Parameters, layout: Layout) -> Posterior:
    coefficients, poses = Coefficients.of(parameters, layout), layout.warps.poses
    down, across = map(max, *(layout.n_places(g.size) for g in layout.patches.groups), (1, 1))

    def row(chunk: Chunk) -> Tensor:
        terms = chunk_terms(coefficients, chunk, layout)
        null = log_ratios(coefficients, terms, chunk)[1][:, None]
        log_joint = terms.log_joint.permute(4, 1, 0, 2, 3)
        joint = (log_joint.flatten(1).softmax(1) * (1 - null)).view(log_joint.shape)
        joint = pad(joint, (0, across - joint.shape[4], 0, down - joint.shape[3]))
        return torch.cat([null, joint.flatten(1)], 1)

    rows = layout.patches.gather(map(row, layout.chunks()))
    shape = (layout.n_templates, len(poses.scales), len(poses.rotations), down, across)
    joint = rows[:, 1:].unflatten(1, shape).contiguous()
    y, x = (
        rows.new_tensor(layout.rows.centres(down)),
        rows.new_tensor(layout.columns.centres(across)),
    )
    if layout.rows.off_centre.any():  # then the places are half a pixel apart
        between = rows.new_tensor(layout.rows.off_centre).view(*shape[1:3], 1, 1)
        halves = joint.new_zeros(*joint.shape[:4], 2 * down, 2 * across)
        halves[..., ::2, ::2], halves[..., 1::2, 1::2] = joint * between, joint * (1 - between)
        joint, (y, x) = halves, (torch.stack([v - 0.5, v], 1).flatten() for v in (y, x))
    return Posterior(joint, y, x, null=rows[:, 0].clone())


@torch.no_grad()
def best_matches(parameters: Parameters, layout: Layout) -> Matches:
    coefficients = Coefficients.of(parameters, layout)

    def table(chunk: Chunk) -> Tensor:
        terms = chunk_terms(coefficients, chunk, layout)
        best = terms.log_joint.flatten(0, 3).argmax(0)
        correlation = terms.correlations.flatten(0, 3).gather(0, best[None])[0]
        numbers = torch.stack([correlation, *log_ratios(coefficients, terms, chunk)], 1)
        return torch.cat([unravel(best, terms.log_joint.shape[:4]).double(), numbers.double()], 1)

    columns = layout.patches.gather(map(table, layout.chunks())).T
    warp, template, down, across = columns[:4].long()
    correlation, log_ratio, null = columns[4:].to(layout.dtype).contiguous()
    return Matches(
        **vars(placements(warp, down, across, layout)),
        template=template.masked_fill(null > 0.5, -1),
        correlation=correlation,
        log_ratio=log_ratio,
    )


def unravel(flat: Tensor, shape: Sequence[int]) -> Tensor:
    """(..., len(shape)) coordinates of flat indices."""
    coordinates = []
    for length in reversed(shape):
        coordinates.append(flat % length)
        flat = flat // length
    return torch.stack(coordinates[::-1], -1)


def placements(warp: Tensor, down: Tensor, across: Tensor, layout: Layout) -> Placements:
    """Turn the indices of warps and places into poses."""
    warps = torch.tensor(layout.warps.poses.warps, dtype=torch.float64, device=warp.device)
    scale, rotation = warps[warp].unbind(-1)
    y, x = (
        place + warps.new_tensor(axis.centres(1) - axis.off_centre / 2)[warp]
        for place, axis in ((down, layout.rows), (across, layout.columns))
    )
    return Placements(scale, rotation, x, y)


def cut_at(patches: Patches, where: Placements, size: Size) -> Tensor:
    """Undo (N, G) poses: the (N, G, C, h, w) float64 pixels under a template placed so.

    Where the template overhangs, the patch's edge is repeated.
    """
    parts = []
    for group in patches.groups:
        for indices, pixels in group.batches():
            rows = torch.as_tensor(indices, device=where.x.device)
            offsets = affine_grid(size, where.scale[rows].flatten(), where.rotation[rows].flatten())
            centres = torch.stack([where.x[rows], where.y[rows]], -1).view(-1, 1, 1, 2)
            points = (offsets + centres).reshape(len(rows), -1, size[1], 2)
            pixels = pixels.to(where.x.device).double()
            corner = pixels[:, :1, :1, :1]  # interpolating around it keeps a flat patch flat
            cuts = sample(pixels - corner, points) + corner
            parts.append(cuts.unflatten(2, (-1, size[0])).transpose(1, 2))
    return patches.in_order(parts)
