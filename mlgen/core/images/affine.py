"""Reading images at scaled, turned and mirrored positions, through kornia's affine grids."""

from collections.abc import Sequence

import torch
from kornia import geometry
from torch import Tensor
from torch.nn.functional import grid_sample, pad

from mlgen.core.devices import repeatable_device
from mlgen.core.images.patches import Size


def affine_grid(
    size: Size, scales: Tensor, rotations: Tensor, mirrored: Tensor | None = None
) -> Tensor:
    """(B, H, W, 2) offsets (x, y) of an image's pixels from its centre, scaled and turned.

    ``rotations`` are in degrees, counter-clockwise as displayed. Mirroring comes first.
    """
    height, width = size
    points = geometry.create_meshgrid(height, width, False, scales.device, scales.dtype)
    points = points - points.new_tensor([(width - 1) / 2, (height - 1) / 2])
    zooms = torch.stack([scales if mirrored is None else scales.where(~mirrored, -scales), scales])
    matrices = geometry.get_rotation_matrix2d(torch.zeros_like(zooms.T), rotations, zooms.T)
    return torch.einsum("bij,hwj->bhwi", matrices[:, :, :2], points[0])


def sample(images: Tensor, points: Tensor) -> Tensor:
    """Read (B, C, H, W) images bilinearly at (B, h, w, 2) pixel positions; edges are repeated."""
    return sample_grid(images, geometry.normalize_pixel_coordinates(points, *images.shape[-2:]))


def sample_grid(images: Tensor, grid: Tensor) -> Tensor:
    """The same, at positions that run from -1 to 1."""
    where = repeatable_device(images) if images.requires_grad else images.device
    inputs = images.to(where), grid.to(where, images.dtype)
    return grid_sample(*inputs, padding_mode="border", align_corners=True).to(images.device)


def cut(
    images: Tensor, corner: Sequence[int], size: Sequence[int], mode: str = "constant"
) -> Tensor:
    """The box at ``corner`` (top, left) of (n, C, H, W) images, padded where it sticks out."""
    (top, left), (height, width) = corner, size
    part = images[..., max(0, top) : max(0, top + height), max(0, left) : max(0, left + width)]
    top, left = max(0, -top), max(0, -left)
    if part.shape[2:] == (height, width):
        return part
    return pad(part, (left, width - left - part.shape[3], top, height - top - part.shape[2]), mode)
