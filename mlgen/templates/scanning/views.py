"""An image as seen at one pose, read a tile at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from mlgen.core.images.affine import cut
from mlgen.core.images.outliers import in_windows
from mlgen.core.images.patches import Size
from mlgen.templates.scanning.resampling import resampled


@dataclass(frozen=True)
class View:
    """In a view, a thing that is ``mirrored`` and then turned by ``rotation`` stands upright.

    Coordinates here measure from the image's top left corner, so pixel 0 spans 0 to 1.

    Attributes:
        pixels: (C, H, W) the image, shrunk with anti-aliasing if the view is smaller.
        size: of the image as given.
        is_whole: the pixels were not shrunk, so each tile is smoothed. It must be upright.
        zoom: (y, x) pixels of the view for one of the image.
    """

    pixels: Tensor
    size: Size
    zoom: tuple[float, float]
    rotation: float = 0.0
    mirrored: bool = False
    is_whole: bool = False

    @classmethod
    def of(cls, image: Tensor, zoom: tuple[float, float]) -> "View":
        size = (image.shape[1], image.shape[2])
        shrunk = (max(1, round(side * min(1, z))) for side, z in zip(size, zoom, strict=True))
        down, across = map(lambda n, side: (np.arange(n) + 0.5) * side / n - 0.5, shrunk, size)
        return cls(resampled(image, down, across, smooth=True), size, zoom)

    @property
    def matrix(self) -> tuple[float, float, float, float]:
        """(a, b, c, d) such that (u, v) of the view is (a u + b v, c u + d v) of the image."""
        cos, sin = math.cos(math.radians(self.rotation)), math.sin(math.radians(self.rotation))
        tall, wide = self.zoom[0], -self.zoom[1] if self.mirrored else self.zoom[1]
        return cos / wide, sin / tall, -sin / wide, cos / tall

    def to_image(self, u: Any, v: Any) -> tuple[Any, Any]:
        a, b, c, d = self.matrix
        return a * u + b * v, c * u + d * v

    def from_image(self, x: Any, y: Any) -> tuple[Any, Any]:
        a, b, c, d = self.matrix
        return (d * x - b * y) / (a * d - b * c), (a * y - c * x) / (a * d - b * c)

    def bounds(self) -> tuple[tuple[float, float], tuple[float, float]]:
        """The (least, most) v and u that the image reaches."""
        corners = product((0, self.size[1]), (0, self.size[0]))
        us, vs = zip(*(self.from_image(x, y) for x, y in corners), strict=True)
        return (min(vs), max(vs)), (min(us), max(us))

    def holds(self, u: Any, v: Any, box: Sequence[float], slack: float = 0.0) -> Any:
        """Whether a ``box`` of the view, centred at (u, v), is inside the image."""
        a, b, c, d = map(abs, self.matrix)
        half_u, half_v = box[1] / 2 - slack - 1e-3, box[0] / 2 - slack - 1e-3
        x, y = self.to_image(u, 0)[0], self.to_image(0, v)[1]
        if self.rotation:
            x, y = self.to_image(u, v)
        across = abs(x - self.size[1] / 2) <= self.size[1] / 2 - a * half_u - b * half_v
        return across & (abs(y - self.size[0] / 2) <= self.size[0] / 2 - c * half_u - d * half_v)

    def windows_holding(
        self, mask: Tensor, corner: Sequence[int], count: Sequence[int], size: Size, stride: int
    ) -> Tensor:
        """Which of ``count`` windows, each of ``size`` cells, hold a pixel of the image's mask."""
        cells = torch.zeros(count[0] + size[0] - 1, count[1] + size[1] - 1, dtype=torch.bool)
        vs, us = ((at, at + stride * n) for at, n in zip(corner, cells.shape, strict=True))
        xs, ys = zip(*(self.to_image(u, v) for u, v in product(us, vs)), strict=True)
        down, across = (slice(max(0, int(min(a))), max(0, math.ceil(max(a)))) for a in (ys, xs))
        y, x = mask[down, across].nonzero().T.double() + 0.5
        u, v = self.from_image(x + across.start, y + down.start)
        row, column = ((v - vs[0]) / stride).floor().long(), ((u - us[0]) / stride).floor().long()
        within = (row >= 0) & (row < cells.shape[0]) & (column >= 0) & (column < cells.shape[1])
        if not within.any():
            return cells[: count[0], : count[1]]
        cells[row[within], column[within]] = True
        return in_windows(cells, size)

    def tile(self, corner: Sequence[int], size: Sequence[int]) -> Tensor:
        """(1, C, h, w) pixels of the view. Beyond the image, its edge is repeated."""
        if self.matrix == (1, 0, 0, 1):
            return cut(self.pixels[None], corner, size, "replicate")
        a, b, c, d = self.matrix
        if not (self.rotation or self.mirrored):
            axes = zip(corner, size, (d, a), self.pixels.shape[1:], self.size, strict=True)
            down, across = (
                (np.arange(at, at + n) + 0.5) * step * kept / given - 0.5
                for at, n, step, kept, given in axes
            )
            # All places beyond an edge give the same, and around a small view they are many.
            spans = list(map(_within, (down, across), self.pixels.shape[1:]))
            inner = resampled(self.pixels, down[spans[0]], across[spans[1]], self.is_whole)
            return cut(inner[None], [-span.start for span in spans], size, "replicate")
        steps = self.pixels.new_tensor([[b, d], [a, c]], dtype=torch.float64)
        steps = 2 * steps / steps.new_tensor(self.size[::-1])  # a grid runs from -1 to 1
        along_v, along_u = (
            ((torch.arange(at, at + n, device=step.device).double() + 0.5)[:, None] * step).float()
            for at, n, step in zip(corner, size, steps, strict=True)
        )
        grid = along_u + (along_v - 1)[:, None]
        return grid_sample(self.pixels[None], grid[None], "bilinear", "border", False)


def _within(places: np.ndarray, length: int) -> slice:
    """Those up to the first beyond each edge, and two at least, which tell the spacing."""
    start = max(0, min(int(places.searchsorted(0)) - 1, len(places) - 2))
    stop = max(int(places.searchsorted(length - 1)) + 1, start + 2)
    # Padding is a further copy, which a thin rim does not pay for.
    return slice(start, stop) if stop - start < 0.75 * len(places) else slice(0, len(places))
