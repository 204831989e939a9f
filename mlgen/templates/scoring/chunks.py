"""Feature maps, cut into chunks that fit the memory budget.

Tensors keep the windows of a chunk in their last axes, as (Y, X, n): places down, places across,
patches. Whatever is the same for all n patches has length 1 in that last axis.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from mlgen.core.devices import upload
from mlgen.core.errors import InputError, check_range
from mlgen.core.images.patches import Patches, Size, SizeGroup, format_size
from mlgen.core.images.ranges import stretch_losslessly
from mlgen.core.memory import Memory
from mlgen.templates.poses.places import Axis, Places
from mlgen.templates.poses.table import Poses

# What torch needs for each number of a chunk's windows and scores, with its temporaries.
BYTES_PER_NUMBER = 24
# On a CPU a larger chunk is slower, as it leaves the cache.
CPU_CHUNK_BYTES = BYTES_PER_NUMBER * 2**21
MAX_PATCH_NUMBERS = 2**28


@dataclass(frozen=True)
class Piece:
    """Patches of one size that are yet to be read."""

    group: SizeGroup
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def split(self, most: int) -> Iterator["Piece"]:
        starts = range(self.start, self.stop, most)
        return (Piece(self.group, start, min(start + most, self.stop)) for start in starts)

    def read(self) -> Tensor:
        return self.group.pixels[self.start : self.stop]


@dataclass(frozen=True)
class Chunk:
    """Patches of similar size, padded to a common one, with all that cutting windows takes."""

    pixels: Tensor  # (C, Y + canvas - 1, X + canvas - 1, n), zero outside each patch
    anchors: Tensor  # (Y, X, n)
    inside: Tensor  # as the pixels, with one channel: 1 inside each patch
    gains: Tensor  # (n,) from these pixels to the patches' own units
    size_members: Tensor  # (S, n) which of the chunk's S distinct sizes each patch has
    size_examples: Tensor  # (S,) a patch of each size
    row_trims: Tensor  # (V, 1, Y, 1, n); negative where the warp may not sit
    column_trims: Tensor  # (V, 1, 1, X, n); their sum numbers the overlap
    fits: Tensor | None  # (V, n) whether a warp has any place in a patch; None if all have
    support: Tensor  # (V, C, *canvas)
    overlap_counts: Tensor  # (V, 1, J)
    is_plain: bool  # whether each patch has one window, which fills the canvas
    moments: tuple[Tensor, Tensor] | None = None  # the windows' sums and inverse norms, if kept


@dataclass(frozen=True)
class Chunks:
    """Iterating gives the patches in the order of their size groups; ``Patches.gather`` undoes it.

    Args:
        chunk_size: the most patches in a chunk. Left out, ``memory`` alone decides.
    """

    patches: Patches
    places: Places
    n_templates: int
    dtype: torch.dtype
    chunk_size: int | None
    memory: Memory
    rank: int = field(default=1, kw_only=True)

    @property
    def poses(self) -> Poses:
        return self.places.warps.poses

    @property
    def device(self) -> torch.device:
        return self.places.device

    @property
    def are_plain(self) -> bool:
        """Whether each patch, as it is, is its only window."""
        sizes = {group.size for group in self.patches.groups}
        return (
            self.poses.is_unwarped
            and not self.places.rows.overhang
            and sizes == {self.places.warps.size}
        )

    def select(self, keep: Tensor) -> Self:
        return self.of(self.patches.select(keep))

    def of(self, patches: Patches) -> Self:
        """The same for some of the patches, so that statistics add up across parts."""
        return replace(self, patches=patches)

    def __iter__(self) -> Iterator[Any]:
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
        numbers = max(self._numbers(size), self.places.channels * math.prod(size))
        return BYTES_PER_NUMBER * numbers * self.dtype.itemsize // 4

    def kept_bytes(self, size: Size) -> int:
        """What one patch takes in a chunk, with its windows' moments."""
        down, across = self.places.count(size)
        warps, channels, height, width = self.places.support.shape
        frame = (down + height - 1) * (across + width - 1)
        return self.dtype.itemsize * ((channels + 1) * frame + (1 + 2 * warps) * down * across)

    def _capacity(self, size: Size) -> int:
        most = CPU_CHUNK_BYTES if self.device.type == "cpu" else 2**62
        return min(self.memory.half(self.device), most) // self.working_bytes(size)

    def _numbers(self, size: Size) -> int:
        """How many numbers the windows and scores of one patch take."""
        warps, *window = self.places.support.shape
        return math.prod(self.places.count(size)) * (
            math.prod(window) + warps * self.n_templates * self.rank
        )

    def chunk(self, pieces: list[Piece]) -> Any:
        sizes = np.repeat([piece.group.size for piece in pieces], list(map(len, pieces)), axis=0)
        _, examples, members = np.unique(sizes @ [2**32, 1], True, True)
        places, shared = self.places, 1 if len(examples) == 1 else None
        rows, columns = map(Axis.trim_at, places.axes, sizes[:shared].T)
        fits = np.logical_and((rows >= 0).any(1), (columns >= 0).any(1))
        count, parts = (rows.shape[1], columns.shape[1]), []
        for piece in pieces:
            images, gains = stretch_losslessly(upload(piece.read(), self.device), self.dtype)
            inside = places.frame(torch.ones_like(images[:shared, :1]), count)[0]
            parts.append((*places.frame(images, count), inside, gains))

        def tensor(array: np.ndarray, dtype: torch.dtype = self.dtype) -> Tensor:
            return upload(torch.as_tensor(array, dtype=dtype), self.device)

        joined = (
            parts[0]
            if len(parts) == 1
            else [torch.cat(own, -1) for own in zip(*parts, strict=True)]
        )
        # With one place, the products can take the patches as they lie in memory.
        pixels, anchors, inside, gains = (
            own if count == (1, 1) else own.contiguous() for own in joined
        )
        return Chunk(
            *(pixels, anchors, inside, gains),
            size_members=tensor(np.eye(len(examples))[:, members.ravel()]),
            size_examples=tensor(examples, torch.long),
            row_trims=tensor(rows[:, None, :, None] * len(places.columns.trims), torch.long),
            column_trims=tensor(columns[:, None, None], torch.long),
            fits=None if fits.all() else tensor(fits),
            support=self._support,
            overlap_counts=places.overlap_counts.to(self.dtype),
            is_plain=count == (1, 1) and self.poses.is_unwarped,
        )

    @cached_property
    def _support(self) -> Tensor:
        return self.places.support.to(self.dtype).contiguous()

    def checked(self) -> Self:
        check_range("chunk_size", self.chunk_size, 1)
        places, first = self.places, self.patches.groups[0]
        for group in self.patches.groups:
            name = f"{self.patches.name(group)} ({format_size(group.size)})"
            if not places.rows.shifts and group is not first:
                raise InputError(
                    f"{name} differs from {self.patches.name(first)} ({format_size(first.size)}); "
                    "resize them with `read_patches(size)`, or use `Poses(shifts=True)`"
                )
            if min(*group.size, *places.count(group.size)) < 1 or not places.fits(group.size).any():
                raise InputError(
                    f"a template of {format_size(places.warps.size)} is too large for {name}; "
                    "train with a smaller `size`, or enlarge the patches with `read_patches(size)`"
                )
            if self._numbers(group.size) > MAX_PATCH_NUMBERS:
                raise InputError(
                    f"{name} has too many poses for templates of {format_size(places.warps.size)}; "
                    "crop it, or shrink it with `read_patches(size)`"
                )
        return self
