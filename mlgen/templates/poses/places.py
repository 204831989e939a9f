"""Where warped templates may sit in patches, and what they then overlap.

A *place* is a position of the canvas, and a *window* is one warp at one place. Under an overhang,
the patch's edges trim a window to one of J *overlaps*.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlgen.core.devices import upload
from mlgen.core.images.affine import cut
from mlgen.core.images.patches import Size
from mlgen.templates.poses.placements import Placements
from mlgen.templates.poses.warps import Warps


@dataclass(frozen=True)
class Axis:
    """The places along one axis, and the ways in which a patch's edges can trim a warp there."""

    template: int
    canvas: int
    boxes: np.ndarray  # (V,) the supports' lengths
    overhang: int
    shifts: bool
    smallest: int  # the shortest patch

    @cached_property
    def margins(self) -> np.ndarray:
        return (self.canvas - self.boxes) // 2

    @cached_property
    def off_centre(self) -> np.ndarray:
        """(V,) whether a warp's centre lies half a pixel before the canvas's."""
        return (self.canvas - self.boxes) % 2 == 1

    @cached_property
    def first(self) -> int:
        """Where the canvas starts, in patch pixels, at the first place."""
        if self.shifts:
            return -self.overhang - int(self.margins.max())
        return (self.smallest - self.canvas) // 2

    def n_places(self, length: int) -> int:
        return length + 2 * self.overhang - int(self.boxes.min()) + 1 if self.shifts else 1

    def centres(self, n_places: int) -> np.ndarray:
        return self.first + (self.canvas - 1) / 2 + np.arange(n_places)

    def nearest(self, places: np.ndarray, length: int) -> np.ndarray:
        """The pixel of a patch that is nearest to the canvas's centre at each place."""
        return np.clip(self.centres(1) + places, 0, length - 1).astype(int)

    @cached_property
    def trims(self) -> np.ndarray:
        """(J, 2) pixels lost before and after. Both ends are lost only in short patches."""
        amounts = range(self.overhang + 1)
        excess = self.canvas - self.smallest
        pairs = product(amounts, amounts)
        return np.array([(a, b) for a, b in pairs if a == 0 or b == 0 or a + b <= excess])

    def kept(self) -> np.ndarray:
        """(V, J, canvas) which canvas pixels survive each trim."""
        start = self.margins[:, None] + self.trims[:, 0]
        stop = (self.margins + self.boxes)[:, None] - self.trims[:, 1]
        pixels = np.arange(self.canvas)
        return (start[..., None] <= pixels) & (pixels < stop[..., None])

    def trim_at(self, lengths: np.ndarray) -> np.ndarray:
        """(V, places, patches) indices into ``trims``, or -1 where the warp may not sit."""
        places = np.arange(self.n_places(int(lengths.max())))
        start = (self.first + self.margins[:, None] + places)[..., None]
        beyond = self.overhang + 1
        before = np.clip(-start, 0, beyond)
        after = np.clip(start + self.boxes[:, None, None] - lengths, 0, beyond)
        table = np.full((beyond + 1, beyond + 1), -1)
        table[self.trims[:, 0], self.trims[:, 1]] = np.arange(len(self.trims))
        return table[before, after]


class WindowList(NamedTuple):
    """Every pose in a patch of one size, warp after warp."""

    warp: np.ndarray
    down: np.ndarray  # its place
    across: np.ndarray
    overlap: np.ndarray  # v * J + j
    counts: np.ndarray  # numbers in the overlap
    places: np.ndarray  # how many its warp has
    top: np.ndarray  # of the canvas, in the patch
    left: np.ndarray
    anchor_y: np.ndarray  # the patch's pixel that is nearest to its centre
    anchor_x: np.ndarray


class Places:
    """For patches that are no smaller than ``smallest``. Tensors are on the warps' device."""

    def __init__(self, warps: Warps, channels: int, smallest: Size) -> None:
        self.warps, self.channels, self.device = warps, channels, warps.support.device
        boxes, poses = np.array(warps.boxes), warps.poses
        self.rows, self.columns = self.axes = [
            Axis(warps.size[i], warps.canvas[i], boxes[:, i], poses.overhang, poses.shifts, side)
            for i, side in enumerate(smallest)
        ]
        kept = (torch.tensor(axis.kept()[:, None]).double() for axis in self.axes)
        self.kept = [upload(each, self.device) for each in kept]
        self.support = warps.support[:, None].expand(-1, channels, -1, -1)
        self.overlap_counts = self.sum_over_overlaps(self.support[:, None]).clamp(min=1)

    def sum_over_overlaps(self, canvases: Tensor) -> Tensor:
        """Sum (V, M, C, *canvas) images, zero off their supports, over each overlap: (V, M, J)."""
        if not self.rows.overhang:
            return canvases.sum((2, 3, 4))[..., None]
        planes = canvases.sum(2) if self.channels > 1 else canvases[:, :, 0]
        return (self.kept[0] @ planes @ self.kept[1].mT).flatten(2)

    def paint_overlaps(self, values: Tensor) -> Tensor:
        """Add each of (V, M, J) values to its overlap's box; broadcasts to (V, M, C, *canvas)."""
        if not self.rows.overhang:
            return values[..., None, None]
        grid = values.unflatten(2, (len(self.rows.trims), -1))
        return (self.kept[0].mT @ grid @ self.kept[1])[:, :, None]

    def support_pixels(self) -> tuple[np.ndarray, ...]:
        """The warp, channel, row and column of every pixel in a warp's support."""
        return np.nonzero(self.support.cpu().numpy())

    @cached_property
    def host_counts(self) -> np.ndarray:
        """(V, J) ``overlap_counts``, on the CPU."""
        return self.overlap_counts[:, 0].cpu().numpy()

    def windows(self, size: Size) -> WindowList:
        rows, columns = self._trims(size)
        warp, down, across = np.nonzero((rows >= 0)[:, :, None] & (columns >= 0)[:, None])
        overlap = rows[warp, down] * len(self.columns.trims) + columns[warp, across]
        overlap += warp * self.host_counts.shape[1]
        counts = self.host_counts.ravel()[overlap], np.bincount(warp)[warp]
        corner = self.rows.first + down, self.columns.first + across
        anchor = self.rows.nearest(down, size[0]), self.columns.nearest(across, size[1])
        return WindowList(warp, down, across, overlap, *counts, *corner, *anchor)

    def fits(self, size: Size) -> np.ndarray:
        """(V,) whether each warp has a place in a patch of this size."""
        return np.all([(trims >= 0).any(1) for trims in self._trims(size)], 0)

    def count(self, size: Sequence[int]) -> Size:
        """How many places there are down and across."""
        return self.rows.n_places(size[0]), self.columns.n_places(size[1])

    def frame(self, images: Tensor, count: Sequence[int]) -> tuple[Tensor, Tensor]:
        """(C, H, W, n) what the canvas covers at so many places, and (Y, X, n) anchors.

        A window's *anchor* is the first channel's pixel that is nearest to its centre.
        """
        covered = [n + axis.canvas - 1 for n, axis in zip(count, self.axes, strict=True)]
        centre = [math.floor(axis.centres(1)[0]) for axis in self.axes]
        pixels = cut(images, [axis.first for axis in self.axes], covered)
        anchors = cut(images.detach()[:, :1], centre, count, "replicate")[:, 0]
        return pixels.permute(1, 2, 3, 0), anchors.permute(1, 2, 0)

    def placements(self, warp: Tensor, down: Tensor, across: Tensor) -> Placements:
        """Turn the indices of warps and places into poses."""
        warps = torch.tensor(self.warps.poses.warps, dtype=torch.float64, device=warp.device)
        scale, rotation, mirrored = warps[warp].unbind(-1)
        y, x = (
            place + warps.new_tensor(axis.centres(1) - axis.off_centre / 2)[warp]
            for place, axis in ((down, self.rows), (across, self.columns))
        )
        return Placements(scale, rotation, x, y, mirrored.bool())

    def _trims(self, size: Size) -> list[np.ndarray]:
        return [a.trim_at(np.array([n]))[..., 0] for a, n in zip(self.axes, size, strict=True)]
