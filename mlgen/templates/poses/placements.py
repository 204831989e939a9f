"""Poses that were found in patches, and undoing them."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from mlgen.core.images.affine import affine_grid, sample
from mlgen.core.images.patches import Patches, Size


@dataclass(frozen=True)
class Placements:
    """Poses in patches; all the tensors have one shape, with a row for each patch.

    ``x`` and ``y`` give the template's centre, with (0, 0) at the centre of the top left pixel.
    ``rotation`` is in degrees, counter-clockwise as displayed, and follows any mirroring.
    """

    scale: Tensor
    rotation: Tensor
    x: Tensor
    y: Tensor
    mirrored: Tensor

    def zoomed(self, zooms: Tensor) -> Self:
        """In images that are larger by (N, 2) factors, down and across."""
        tall, wide = zooms.to(self.x.device).T
        return replace(self, x=(self.x + 0.5) * wide - 0.5, y=(self.y + 0.5) * tall - 0.5)


def cut_at(patches: Patches, where: Placements, size: Size) -> Tensor:
    """Undo (N,) or (N, G) poses: the (N, G, C, h, w) float64 pixels under a template placed so.

    Where the template overhangs, the patch's edge is repeated.
    """
    parts = []
    for group in patches.groups:
        for indices, pixels in group.batches():
            rows = torch.as_tensor(indices, device=where.x.device)
            warps = (v[rows].flatten() for v in (where.scale, where.rotation, where.mirrored))
            centres = torch.stack([where.x[rows], where.y[rows]], -1).view(-1, 1, 1, 2)
            points = (affine_grid(size, *warps) + centres).reshape(len(rows), -1, size[1], 2)
            pixels = pixels.to(where.x.device).double()
            corner = pixels[:, :1, :1, :1]  # interpolating around it keeps a flat patch flat
            cuts = sample(pixels - corner, points) + corner
            parts.append(cuts.unflatten(2, (-1, size[0])).transpose(1, 2))
    return patches.in_order(parts)
