"""Poses that were found in patches, and undoing them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, Self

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

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, **{name: change(value) for name, value in vars(self).items()})

    def moved(self, moves: Tensor) -> Self:
        """By (..., 4) changes of scale, rotation, x and y, made in the template's own frame."""
        zoom, turn, right, down = moves.unbind(-1)
        turn, right = (along.where(~self.mirrored, -along) for along in (turn, right))
        angle = self.rotation.deg2rad()
        cos, sin = self.scale * angle.cos(), self.scale * angle.sin()
        x, y = self.x + cos * right + sin * down, self.y - sin * right + cos * down
        changed: Any = {"scale": self.scale * zoom, "rotation": self.rotation + turn}
        return replace(self, **changed, x=x, y=y, mirrored=self.mirrored.expand_as(x))

    def offsets_of(self, x: Tensor, y: Tensor) -> Tensor:
        """(..., 2) where points of the patches lie in the template's frame, from its centre."""
        angle, x, y = self.rotation.deg2rad(), (x - self.x) / self.scale, (y - self.y) / self.scale
        right, down = angle.cos() * x - angle.sin() * y, angle.sin() * x + angle.cos() * y
        return torch.stack([right.where(~self.mirrored, -right), down], -1)

    def points(self, size: Size, dtype: torch.dtype = torch.float64) -> Tensor:
        """(poses, h, w, 2) where a template's pixels lie in the patch."""
        scale, rotation, x, y = (
            v.flatten().to(dtype) for v in (self.scale, self.rotation, self.x, self.y)
        )
        centres = torch.stack([x, y], 1)[:, None, None]
        return affine_grid(size, scale, rotation, self.mirrored.flatten()) + centres


def cut_at(
    patches: Patches, where: Placements, size: Size, dtype: torch.dtype = torch.float64
) -> Tensor:
    """Undo (N,) or (N, G) poses: the (N, G, C, h, w) pixels under a template placed so.

    Where the template overhangs, the patch's edge is repeated.
    """
    parts = []
    for group in patches.groups:
        for indices, pixels in group.batches():
            rows = torch.as_tensor(indices, device=where.x.device)
            points = (
                where.map(itemgetter(rows)).points(size, dtype).reshape(len(rows), -1, size[1], 2)
            )
            pixels = pixels.to(where.x.device).double()
            corner = pixels[:, :1, :1, :1]  # interpolating around it keeps a flat patch flat
            cuts = (sample((pixels - corner).to(dtype), points) + corner).to(dtype)
            parts.append(cuts.unflatten(2, (-1, size[0])).transpose(1, 2))
    return patches.in_order(parts)
