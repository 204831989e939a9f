"""Where templates may sit in patches, and the patches cut into bounded chunks.

A *window* is the canvas at one place in one patch. Tensors keep the windows of a chunk in their
last axes, as (Y, X, n): places down, places across, patches. Whatever is the same for all n
patches has length 1 in that last axis.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from mlgen.errors import InputError
from mlgen.patches import Patches, Size, SizeGroup, format_size, normalize_range
from mlgen.templates.warps import Warps

# Numbers in a chunk's windows and scores: cache-sized on a CPU, few launches on a GPU.
CPU_CHUNK_NUMBERS = 2**21
GPU_CHUNK_NUMBERS = 2**26
MAX_PATCH_NUMBERS = 2**28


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
    def first(self) -> int:
        """Where the canvas starts, in patch pixels, at the first place."""
        if self.shifts:
            return -self.overhang - int(self.margins.max())
        return (self.smallest - self.canvas) // 2

    def n_places(self, length: int) -> int:
        return length + 2 * self.overhang - int(self.boxes.min()) + 1 if self.shifts else 1

    def centres(self, n_places: int) -> np.ndarray:
        return self.first + (self.canvas - 1) / 2 + np.arange(n_places)

    @cached_property
    def trims(self) -> np.ndarray:
        """(J, 2) pixels lost before and after. Both ends are lost only in short patches."""
        amounts = range(self.overhang + 1)
        excess = self.canvas - self.smallest
        return np.array(
            [(a, b) for a in amounts for b in amounts if a == 0 or b == 0 or a + b <= excess]
        )

    def kept(self) -> np.ndarray:
        """(V, J, canvas) which canvas pixels survive each trim."""
        start = self.margins[:, None] + self.trims[:, 0]
        stop = self.canvas - self.margins[:, None] - self.trims[:, 1]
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


@dataclass(frozen=True)
class Chunk:
    """Patches of similar size, padded to a common one."""

    pixels: Tensor  # (C, Y + canvas - 1, X + canvas - 1, n), zero outside each patch
    inside: Tensor  # the same without C: 1 inside each patch
    gains: Tensor  # (n,) from these pixels to the patches' own units
    sizes: Tensor  # (2, n) heights and widths
    size_members: Tensor  # (S, n) which of the chunk's S distinct sizes each patch has
    size_examples: Tensor  # (S,) a patch of each size
    anchors: Tensor  # (Y, X, n) the pixel nearest each window's centre
    row_trims: Tensor  # (V, Y, 1, n), from Axis.trim_at
    column_trims: Tensor  # (V, 1, X, n)
    fits: Tensor | None  # (V, n) whether a warp has any place in a patch; None if all have
    moments: tuple[Tensor, Tensor] | None = None  # the windows' sums and inverse norms, if kept


class Layout:
    """One set of patches, arranged for one set of warps on one device.

    Args:
        chunk_size: the most patches in a chunk. Left out, the device's budget alone decides.
    """

    def __init__(
        self,
        patches: Patches,
        warps: Warps,
        n_templates: int,
        channels: int,
        device: torch.device,
        dtype: torch.dtype,
        chunk_size: int | None = None,
    ) -> None:
        self.patches = patches
        self.n_templates, self.channels = n_templates, channels
        self.device = device
        self.dtype = torch.promote_types(dtype, torch.float32)
        self.chunk_size = chunk_size
        self.warps = warps.to(self.device)
        boxes, poses = np.array(warps.boxes), warps.poses
        self.rows, self.columns = (
            Axis(warps.size[i], warps.canvas[i], boxes[:, i], poses.overhang, poses.shifts, side)
            for i, side in enumerate(patches.smallest)
        )
        self._check()
        self.kept_rows = self._tensor(self.rows.kept(), torch.float64)
        self.kept_columns = self._tensor(self.columns.kept(), torch.float64)
        support = self.warps.support[:, None, None].expand(-1, 1, self.channels, -1, -1)
        self.overlap_counts = self.sum_over_overlaps(support).clamp(min=1)

    def of(self, patches: Patches) -> "Layout":
        """The same arrangement for other patches."""
        shape = (self.n_templates, self.channels)
        return Layout(patches, self.warps, *shape, self.device, self.dtype, self.chunk_size)

    def sum_over_overlaps(self, canvases: Tensor) -> Tensor:
        """Sum (V, M, C, *canvas) images over every possible overlap with a patch: (V, M, J)."""
        rows, columns = self.kept_rows[:, None], self.kept_columns[:, None]
        return (rows @ canvases.sum(2) @ columns.mT).flatten(2)

    def paint_overlaps(self, values: Tensor) -> Tensor:
        """Add each of (V, M, J) values to the pixels of its overlap: (V, M, 1, *canvas)."""
        rows, columns = self.kept_rows[:, None], self.kept_columns[:, None]
        grid = values.unflatten(2, (rows.shape[2], columns.shape[2]))
        return ((rows.mT @ grid @ columns) * self.warps.support[:, None])[:, :, None]

    def fits(self, size: Size) -> np.ndarray:
        """(V,) whether each warp has a place in a patch of this size."""
        down = self.rows.trim_at(np.array(size[:1])) >= 0
        across = self.columns.trim_at(np.array(size[1:])) >= 0
        return np.logical_and(down.any((1, 2)), across.any((1, 2)))

    def n_places(self, size: Size) -> Size:
        return self.rows.n_places(size[0]), self.columns.n_places(size[1])

    def chunks(self) -> Iterator[Chunk]:
        """The patches in the order of their size groups; ``Patches.in_order`` undoes that."""
        budget = CPU_CHUNK_NUMBERS if self.device.type == "cpu" else GPU_CHUNK_NUMBERS
        most = self.chunk_size or len(self.patches)
        pieces: list[Tensor] = []
        count, size = 0, (0, 0)
        for group in self.patches.groups:
            waiting = group.pixels
            while len(waiting):
                size = (max(size[0], group.size[0]), max(size[1], group.size[1]))
                room = min(most, max(1, budget // self._numbers(size))) - count
                if room <= 0:
                    yield self._chunk(pieces)
                    pieces, count, size = [], 0, (0, 0)
                    continue
                pieces.append(waiting[:room])
                count, waiting = count + len(pieces[-1]), waiting[room:]
        yield self._chunk(pieces)

    def _numbers(self, size: Size) -> int:
        """How many numbers the windows and scores of one patch take."""
        window = self.channels * math.prod(self.warps.canvas)
        return math.prod(self.n_places(size)) * (window + len(self.warps.boxes) * self.n_templates)

    def _chunk(self, pieces: list[Tensor]) -> Chunk:
        sizes = np.repeat([piece.shape[2:] for piece in pieces], list(map(len, pieces)), axis=0)
        _, examples, members = np.unique(sizes, axis=0, return_index=True, return_inverse=True)
        uniform = len(examples) == 1
        heights, widths = (sizes[:1] if uniform else sizes).T
        row_trims, column_trims = self.rows.trim_at(heights), self.columns.trim_at(widths)
        fits = np.logical_and((row_trims >= 0).any(1), (column_trims >= 0).any(1))
        places = (row_trims.shape[1], column_trims.shape[1])

        pixels, gains, inside, anchors = [], [], [], []
        for piece in pieces:
            piece, gain = normalize_range(piece.to(self.device), self.dtype)
            gains.append(gain)
            pixels.append(self.frame(piece, places))
            inside.append(self.frame(torch.ones_like(piece[: 1 if uniform else None, 0]), places))
            anchors.append(self.anchors(piece.detach(), places))

        def patches_last(parts: list[Tensor]) -> Tensor:
            return torch.cat(parts).movedim(0, -1).contiguous()

        return Chunk(
            pixels=patches_last(pixels),
            gains=torch.cat(gains),
            inside=patches_last(inside),
            sizes=self._tensor(np.stack([heights, widths]), self.dtype),
            size_members=self._tensor(np.eye(len(examples))[:, members.ravel()], self.dtype),
            size_examples=self._tensor(examples, torch.long),
            anchors=patches_last(anchors),
            row_trims=self._tensor(row_trims[:, :, None], torch.long),
            column_trims=self._tensor(column_trims[:, None], torch.long),
            fits=None if fits.all() else self._tensor(fits, self.dtype),
        )

    def anchors(self, images: Tensor, places: Sequence[int]) -> Tensor:
        """(n, Y, X) the first channel's pixel that is nearest to each window's centre."""
        down, across = (
            self._tensor(np.clip(axis.centres(count), 0, length - 1), torch.long)
            for axis, count, length in zip(
                (self.rows, self.columns), places, images.shape[2:], strict=True
            )
        )
        return images[:, 0, down][:, :, across]

    def frame(self, images: Tensor, places: Sequence[int]) -> Tensor:
        """Pad or crop images to what the canvas covers at all the places."""
        top, left = -self.rows.first, -self.columns.first
        bottom = places[0] + self.rows.canvas - 1 - top - images.shape[-2]
        right = places[1] + self.columns.canvas - 1 - left - images.shape[-1]
        return pad(images, (left, right, top, bottom))

    def _tensor(self, array: np.ndarray, dtype: torch.dtype) -> Tensor:
        return torch.as_tensor(array, dtype=dtype, device=self.device)

    def _check(self) -> None:
        if self.chunk_size is not None and self.chunk_size < 1:
            raise InputError(f"chunk_size={self.chunk_size}: give 1 or more, or leave it out")
        for group in self.patches.groups:
            self._check_group(group)

    def _check_group(self, group: SizeGroup) -> None:
        name, size = self.patches.describe(group.indices[0]), format_size(group.size)
        self.patches.check_channels(group, self.channels)
        first = self.patches.groups[0]
        if not self.warps.poses.shifts and group is not first:
            raise InputError(
                f"{name} is {size} but {self.patches.describe(first.indices[0])} is "
                f"{format_size(first.size)}; set data.size to resize them, or use poses=shifts"
            )
        if min(*group.size, *self.n_places(group.size)) < 1 or not self.fits(group.size).any():
            raise InputError(
                f"a template of {format_size(self.warps.size)} is too large for {name} ({size}); "
                "train with a smaller model.size, or enlarge the patches with data.size"
            )
        if self._numbers(group.size) > MAX_PATCH_NUMBERS:
            raise InputError(
                f"{name} ({size}) has too many poses for templates of "
                f"{format_size(self.warps.size)}; crop it, or shrink it with data.size"
            )
