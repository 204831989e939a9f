"""The patch is warped, and not the template. That is exact for any front end and any angle."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import normalize

from mlgen.core.devices import upload
from mlgen.core.images.affine import affine_grid, sample
from mlgen.core.images.patches import Size
from mlgen.core.images.ranges import stretch
from mlgen.templates.front_ends.embedding import Embedding
from mlgen.templates.front_ends.extractor import Extractor
from mlgen.templates.poses.circle import disc
from mlgen.templates.scoring.frames import Frames

CPU_PIXELS, GPU_PIXELS = 2**17, 2**23  # of the views that go through the front end together


@dataclass(frozen=True)
class Viewed(Frames):
    """``patches`` are resized pixels, and a window is one of them at one warp.

    There is one place: with shifts the centre of a patch's contrast, and otherwise its middle.
    """

    extractor: Extractor
    embedding: Embedding | None

    @property
    def window(self) -> Size:
        return self.extractor.pixels(self.places.warps.size)

    @property
    def offsets(self) -> Tensor:
        return torch.zeros(1, 2, dtype=torch.long)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.grid.warps), self.count

    @cached_property
    def count(self) -> int:
        return len(self.embedding.basis) if self.embedding else len(self._inside)

    def rows_of(self, patches: Tensor, points: Tensor | None = None) -> Tensor:
        """``points`` are (views, h, w, 2) offsets from the centre, in place of the grid's."""
        features, centres = self.features(patches, points)
        features = self.embedding(features) if self.embedding else features
        cells = ((centres + 0.5) / self.extractor.stride - 0.5)[:, None]
        rows = [normalize(features, dim=2, eps=1e-5), cells.expand(-1, features.shape[1], -1)]
        return torch.cat(rows, 2).to(self.dtype)

    def features(self, patches: Tensor, points: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """(n, views, numbers) maps less their mean, and the (n, 2) centres."""
        images = stretch(patches.double()).to(self.extractor.like.dtype)
        centres, points = self._centres(images), self.points if points is None else points
        step = (CPU_PIXELS if images.is_cpu else GPU_PIXELS) // points[..., 0].numel() or 1
        parts = []
        for some, own in zip(images.split(step), centres.split(step), strict=True):
            views = sample(some, points.flatten(0, 1) + own[:, None, None])
            views = views.unflatten(2, (len(points), -1)).transpose(1, 2).flatten(0, 1)
            parts.append(self._centred(self.extractor.dense(views)).unflatten(0, (len(some), -1)))
        return torch.cat(parts), centres

    def in_basis(self, templates: Tensor) -> Tensor:
        rows = self._centred(templates.double())
        return (rows @ self.embedding.basis.double().T if self.embedding else rows)[None]

    def as_templates(self, rows: Tensor) -> Tensor:
        """(..., C, h, w), from (..., D) numbers."""
        rows = rows @ self.embedding.basis.to(rows) if self.embedding else rows
        shape = (self.places.channels, *self.places.warps.size)
        blank = rows.new_zeros(*rows.shape[:-1], *shape).flatten(-3)
        return blank.index_copy(-1, self._inside, rows).unflatten(-1, shape)

    def correlations(self, posed: Tensor, rows: Tensor) -> Tensor:
        return (rows[..., :-2] @ posed[0].T).permute(1, 2, 0)[:, :, None, None]

    @cached_property
    def points(self) -> Tensor:
        scales, rotations, mirrored = torch.tensor(self.grid.warps, dtype=torch.float64).T
        points = affine_grid(self.window, scales, rotations, mirrored.bool())
        return upload(points.to(self.extractor.like.dtype), self.device)

    @cached_property
    def _inside(self) -> Tensor:
        size = self.places.warps.size
        mask = disc(size) if self.grid.circle else torch.ones(size, dtype=torch.bool)
        return upload(
            mask.expand(self.places.channels, -1, -1).flatten().nonzero()[:, 0], self.device
        )

    def _centred(self, maps: Tensor) -> Tensor:
        rows = maps.flatten(1)[:, self._inside] if self.grid.circle else maps.flatten(1)
        return rows - rows.mean(1, keepdim=True)

    def _centres(self, images: Tensor) -> Tensor:
        size = images.shape[2], images.shape[3]
        middle = images.new_tensor([size[1] - 1, size[0] - 1]) / 2
        if not self.grid.shifts:
            return middle.expand(len(images), 2)
        down, across = torch.gradient(images, dim=(2, 3))
        contrast = (down.square() + across.square() + 1e-12).sum(1).sqrt()
        # What the whole patch has, such as noise, says nothing of where the thing is.
        contrast = (contrast - contrast.flatten(1).median(1)[0][:, None, None]).relu()
        contrast = contrast * disc(size, images.device) if self.grid.circle else contrast
        offsets = affine_grid(size, one := images.new_ones(1), 0 * one)[0].flatten(0, 1)
        shifts = normalize(contrast.flatten(1), p=1) @ offsets
        reach = self.grid.max_shift * min(self.window)
        lengths = shifts.norm(dim=1, keepdim=True) / (reach + 1e-9)
        # A thing that is near the middle was probably put there by a better rule.
        return middle + shifts * (2 * lengths - 1).clamp(0, 1) / (lengths / 2).clamp(min=1)
