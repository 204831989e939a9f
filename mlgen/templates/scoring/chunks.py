"""Where templates may sit in patches, and the patches cut into bounded chunks.

A *window* is the canvas at one place in one patch. Tensors keep the windows of a chunk in their
last axes, as (Y, X, n): places down, places across, patches. Whatever is the same for all n
patches has length 1 in that last axis.
"""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from mlgen.core.devices import upload
from mlgen.core.errors import InputError
from mlgen.core.images.patches import Patches, Size, SizeGroup, format_size, normalize_range
from mlgen.core.memory import Memory, check_chunk_size
from mlgen.templates.poses.warps import Warps

# What torch needs for each number of a chunk's windows and scores, with its temporaries.
BYTES_PER_NUMBER = 24
# On a CPU a larger chunk is slower, as it leaves the cache.
CPU_CHUNK_BYTES = BYTES_PER_NUMBER * 2**21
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
        return np.array(
            [(a, b) for a in amounts for b in amounts if a == 0 or b == 0 or a + b <= excess]
        )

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


@dataclass(frozen=True)
class Piece:
    """Patches of one size that are yet to be read."""

    group: SizeGroup
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def read(self) -> Tensor:
        return self.group.pixels[self.start : self.stop]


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
        chunk_size: the most patches in a chunk. Left out, ``memory`` alone decides.
        one_sided: the model's.

    Attributes:
        lowest: the correlation below which being unlike the background earns nothing.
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
        memory: Memory | None = None,
        one_sided: bool = True,
    ) -> None:
        self.patches = patches
        self.one_sided, self.lowest = one_sided, 0.0 if one_sided else -1.0
        self.n_templates, self.channels = n_templates, channels
        self.device = device
        self.dtype = torch.promote_types(dtype, torch.float32)
        self.chunk_size, self.memory = chunk_size, memory or Memory()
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
        """The same arrangement for some of the patches, so that statistics add up across parts."""
        part = copy.copy(self)
        part.patches = patches
        return part

    def sum_over_overlaps(self, canvases: Tensor) -> Tensor:
        """Sum (V, M, C, *canvas) images, zero off their supports, over each overlap: (V, M, J)."""
        if not self.rows.overhang:
            return canvases.sum((2, 3, 4))[..., None]
        rows, columns = self.kept_rows[:, None], self.kept_columns[:, None]
        planes = canvases.sum(2) if self.channels > 1 else canvases[:, :, 0]
        return (rows @ planes @ columns.mT).flatten(2)

    def paint_overlaps(self, values: Tensor) -> Tensor:
        """Add each of (V, M, J) values to its overlap's box; broadcasts to (V, M, C, *canvas)."""
        if not self.rows.overhang:
            return values[..., None, None]
        rows, columns = self.kept_rows[:, None], self.kept_columns[:, None]
        grid = values.unflatten(2, (rows.shape[2], columns.shape[2]))
        return (rows.mT @ grid @ columns)[:, :, None]

    def support_pixels(self) -> tuple[np.ndarray, ...]:
        """The warp, channel, row and column of every pixel in a warp's support."""
        return np.nonzero(self.warps.support.cpu().numpy()[:, None].repeat(self.channels, 1))

    def windows(self, size: Size) -> tuple[np.ndarray, ...]:
        """The warp, place down, place across and overlap of every pose in a patch of this size."""
        rows = self.rows.trim_at(np.array(size[:1]))[..., 0]
        columns = self.columns.trim_at(np.array(size[1:]))[..., 0]
        warp, down, across = np.nonzero((rows >= 0)[:, :, None] & (columns >= 0)[:, None])
        overlap = rows[warp, down] * len(self.columns.trims) + columns[warp, across]
        return warp, down, across, overlap

    def places_by_warp(self, size: Size) -> np.ndarray:
        """(V,) at how many places each warp may sit in a patch of this size."""
        down = self.rows.trim_at(np.array(size[:1])) >= 0
        across = self.columns.trim_at(np.array(size[1:])) >= 0
        return down.sum((1, 2)) * across.sum((1, 2))

    def fits(self, size: Size) -> np.ndarray:
        return self.places_by_warp(size) > 0

    def n_places(self, size: Size) -> Size:
        return self.rows.n_places(size[0]), self.columns.n_places(size[1])

    def chunks(self) -> Iterator[Chunk]:
        """The patches in the order of their size groups; ``Patches.in_order`` undoes that."""
        return map(self.chunk, self.plan())

    def plan(self, capacity: Callable[[Size], int] | None = None) -> Iterator[list[Piece]]:
        """Each chunk's pieces, given how many patches a chunk takes that is padded to a size."""
        capacity, most = capacity or self._capacity, self.chunk_size or len(self.patches)
        pieces: list[Piece] = []
        count, size = 0, (0, 0)
        for group in self.patches.groups:
            done = 0
            while done < len(group):
                size = (max(size[0], group.size[0]), max(size[1], group.size[1]))
                room = min(most, max(1, capacity(size))) - count
                if room <= 0:
                    yield pieces
                    pieces, count, size = [], 0, (0, 0)
                    continue
                pieces.append(Piece(group, done, min(done + room, len(group))))
                count, done = count + len(pieces[-1]), pieces[-1].stop
        if pieces:
            yield pieces

    def can_keep(self, bytes_per_patch: Callable[[Size], int]) -> bool:
        """Whether this much for every patch fits the budget for what outlives a chunk."""
        total = sum(len(group) * bytes_per_patch(group.size) for group in self.patches.groups)
        return total <= self.memory.half(self.device)

    def working_bytes(self, size: Size) -> int:
        """What torch needs for one patch's windows and scores."""
        numbers = max(self._numbers(size), self.channels * math.prod(size))
        return BYTES_PER_NUMBER * numbers * self.dtype.itemsize // 4

    def kept_bytes(self, size: Size) -> int:
        """What one patch takes in a chunk, with its windows' moments."""
        (down, across), (height, width) = self.n_places(size), self.warps.canvas
        frame, warps = (down + height - 1) * (across + width - 1), len(self.warps.boxes)
        numbers = (self.channels + 1) * frame + (1 + 2 * warps) * down * across
        return self.dtype.itemsize * numbers

    def _capacity(self, size: Size) -> int:
        budget = self.memory.half(self.device)
        if self.device.type == "cpu":
            budget = min(budget, CPU_CHUNK_BYTES)
        return budget // self.working_bytes(size)

    def _numbers(self, size: Size) -> int:
        """How many numbers the windows and scores of one patch take."""
        window = self.channels * math.prod(self.warps.canvas)
        return math.prod(self.n_places(size)) * (window + len(self.warps.boxes) * self.n_templates)

    def chunk(self, pieces: list[Piece]) -> Chunk:
        sizes = np.repeat([piece.group.size for piece in pieces], list(map(len, pieces)), axis=0)
        _, examples, members = np.unique(sizes, axis=0, return_index=True, return_inverse=True)
        uniform = len(examples) == 1
        heights, widths = (sizes[:1] if uniform else sizes).T
        row_trims, column_trims = self.rows.trim_at(heights), self.columns.trim_at(widths)
        fits = np.logical_and((row_trims >= 0).any(1), (column_trims >= 0).any(1))
        places = (row_trims.shape[1], column_trims.shape[1])

        pixels, gains, inside, anchors = [], [], [], []
        for piece in pieces:
            images, gain = normalize_range(upload(piece.read(), self.device), self.dtype)
            gains.append(gain)
            pixels.append(self.frame(images, places))
            inside.append(self.frame(torch.ones_like(images[: 1 if uniform else None, 0]), places))
            anchors.append(self.anchors(images.detach(), places))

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
            self._tensor(axis.nearest(np.arange(count), length), torch.long)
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
        return upload(torch.as_tensor(array, dtype=dtype), self.device)

    def _check(self) -> None:
        check_chunk_size(self.chunk_size)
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
