"""Patches of mixed sizes, from tensors, arrays, lists and datasets."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from torch.nn.functional import interpolate
from torch.utils.data import Dataset

from mlgen.core.devices import repeatable_device
from mlgen.core.errors import InputError
from mlgen.core.images.forms import Reader
from mlgen.core.images.storage import BATCH_PIXELS, Spool, Stack, batches, take_rows

Size = tuple[int, int]
MAX_WHOLE_PIXELS = 2**30
MAX_CUDA_REDUCTION = 32


def format_size(size: Sequence[int]) -> str:
    return "x".join(str(side) for side in size)


@dataclass(frozen=True)
class SizeGroup:
    """The patches that share one size."""

    indices: np.ndarray  # their places in the whole set, rising
    pixels: Stack  # (n, C, H, W), of any real dtype; a slice of it is a tensor

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def size(self) -> Size:
        return self.pixels.shape[2], self.pixels.shape[3]

    def batches(self) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Indices and pixels, a few patches at a time."""
        done = 0
        for pixels in batches(self.pixels):
            yield self.indices[done : done + len(pixels)], pixels
            done += len(pixels)


class Patches:
    """An ordered set of (C, H, W) patches, stacked by size so that work can be batched.

    The pixels may be on disk. Only ``stack`` and ``unstacked`` bring them all into memory.

    Args:
        describe: what to call the patch with an index in a message.
    """

    def __init__(
        self, groups: Iterable[SizeGroup], describe: Callable[[int], str] | None = None
    ) -> None:
        self.groups = sorted(filter(len, groups), key=lambda group: group.size)
        self._describe = describe or "patch {}".format

    @classmethod
    def of_stack(cls, stack: Stack) -> "Patches":
        return cls([SizeGroup(np.arange(len(stack)), stack)])

    @classmethod
    def collect(
        cls, parts: Iterable[Tensor], describe: Callable[[int], str] | None = None
    ) -> "Patches":
        """From (n, C, H, W) batches of any sizes, each of which is read once."""
        spool = Spool()
        for part in parts:
            spool.add(part)
        return cls((SizeGroup(*group) for group in spool.stacks()), describe)

    def __len__(self) -> int:
        return sum(map(len, self.groups))

    def __getitem__(self, index: int) -> Tensor:
        """One (C, H, W) patch, so that the set can serve as a ``Dataset``."""
        place = int(self._places[index])
        for group in self.groups:
            if place < len(group):
                break
            place -= len(group)
        return group.pixels[place : place + 1][0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    @property
    def smallest(self) -> Size:
        """The least height and the least width."""
        return min(g.size[0] for g in self.groups), min(g.size[1] for g in self.groups)

    def sizes(self) -> Tensor:
        """(N, 2) each patch's height and width."""
        return self.in_order([torch.from_numpy(np.tile(g.size, (len(g), 1))) for g in self.groups])

    def saved_sizes(self) -> Tensor:
        """(N, 2) the same, before any resizing on reading."""
        return self.sizes()

    def stack(self) -> Tensor:
        """(N, C, H, W), if all patches have one size."""
        if len(self.groups) != 1:
            raise InputError("the patches differ in size, so they cannot be stacked; resize them")
        return self._whole()[0]

    def unstacked(self) -> list[Tensor]:
        """The (C, H, W) patches, in order."""
        rows = [row for stack in self._whole() for row in stack]
        return [rows[place] for place in self._places.tolist()]

    def spread(self, count: int) -> Tensor:
        """An (N,) mask of up to ``count`` patches from across the set."""
        mask = np.zeros(len(self), bool)
        count = min(count, len(self))
        mask[np.arange(count) * len(self) // max(1, count)] = True
        return torch.from_numpy(mask)

    def describe(self, index: int) -> str:
        """What to call a patch in a message."""
        return self._describe(index)

    def select(self, keep: Tensor) -> "Patches":
        """The patches where the (N,) mask ``keep`` is true, in their old order."""
        return self.take(np.flatnonzero(keep.cpu().numpy()))

    def take(self, indices: np.ndarray) -> "Patches":
        """The patches at rising ``indices``. The time does not grow with the rest of the set."""
        places = self._places[indices]
        order = np.argsort(places, kind="stable")
        starts = np.cumsum([0, *map(len, self.groups)])
        by_group = np.split(order, np.searchsorted(places[order], starts[1:-1]))
        groups = [
            SizeGroup(own, take_rows(group.pixels, places[own] - start))
            for group, start, own in zip(self.groups, starts, by_group, strict=False)
            if len(own)
        ]
        return Patches(groups, partial(_renumbered, self._describe, indices))

    def shard(self, index: int, count: int) -> "Patches":
        """One of ``count`` nearly equal parts. It has a stretch of each size, which reads fast."""
        if count == 1:
            return self
        parts, before = [], 0
        for group in self.groups:
            # As if they were dealt in turn, so that no part gets all the remainders.
            lengths = np.bincount((before + np.arange(len(group))) % count, minlength=count)
            parts.append(group.indices[lengths[:index].sum() :][: lengths[index]])
            before += len(group)
        return self.take(np.sort(np.concatenate(parts)))

    def map(self, change: Callable[[Tensor], Tensor], most: int | None = None) -> "Patches":
        """Turn (n, C, H, W) batches of at most ``most`` patches into ones that all share a size."""
        largest = max(math.prod(group.pixels.shape[1:]) for group in self.groups)
        count = max(1, min(most or len(self), 4 * BATCH_PIXELS // max(1, largest)))

        def changed() -> Iterator[Tensor]:
            for start in range(0, len(self), count):
                part = self.take(np.arange(start, min(start + count, len(self))))
                yield part.in_order([change(group.pixels[:]) for group in part.groups])

        return Patches.collect(changed(), self._describe)

    def in_order(self, per_group: Sequence[Tensor]) -> Tensor:
        """Join results that were computed group after group into the set's own order."""
        joined = per_group[0] if len(per_group) == 1 else torch.cat(list(per_group))
        if len(self.groups) < 2:
            return joined
        return joined[torch.as_tensor(self._places, device=joined.device)]

    def gather(self, parts: Iterator[Tensor]) -> Tensor:
        """``in_order`` for many parts of one dtype, each copied as it comes.

        Small results that stay behind split up the freed memory, until little of it can be reused.
        """
        first = next(parts)
        if first.requires_grad or len(first) == len(self):
            return self.in_order([first, *parts])
        joined, done = first.new_empty(len(self), *first.shape[1:]), 0
        for part in itertools.chain([first], parts):
            joined[done : done + len(part)], done = part, done + len(part)
        return self.in_order([joined])

    def batches(self) -> Iterator[Tensor]:
        """All the pixels, group after group, as small (n, C, H, W) tensors."""
        return (batch for group in self.groups for batch in batches(group.pixels))

    def check_channels(self, group: SizeGroup, channels: int) -> None:
        if group.pixels.shape[1] != channels:
            raise InputError(
                f"{self.describe(group.indices[0])} has shape {tuple(group.pixels.shape[1:])}, but "
                f"the model takes ({channels}, H, W); pass as many channels as it has"
            )

    def check_grey(self) -> None:
        for group in self.groups:
            self.check_channels(group, 1)
            if min(group.size) == 0:
                raise InputError(f"{self.describe(group.indices[0])} has no pixels; remove it")

    def check_finite(self) -> None:
        for group in self.groups:
            for indices, pixels in group.batches():
                if not pixels.is_floating_point():
                    break
                # The sum is the quick test, but finite pixels can overflow it.
                if not pixels.detach().sum().isfinite() and not pixels.isfinite().all():
                    row = int(pixels.isfinite().flatten(1).all(1).int().argmin())
                    name = self.describe(indices[row])
                    raise InputError(
                        f"{name} holds NaN, infinity or a no-data value; repair or remove it"
                    )

    def flat(self) -> Tensor:
        """(N,) whether each patch has one value throughout."""
        flat, done = torch.ones(len(self), dtype=torch.bool, device="cpu"), 0
        for batch in self.batches():
            if batch.numel():
                rows = batch.detach().flatten(1)
                flat[done : done + len(rows)] = rows.amin(1) == rows.amax(1)
            done += len(batch)
        return self.in_order([flat])

    @cached_property
    def _places(self) -> np.ndarray:
        """(N,) where each patch comes when the groups are laid end to end."""
        if len(self.groups) < 2:
            return self.groups[0].indices if self.groups else np.arange(0)
        return np.argsort(np.concatenate([group.indices for group in self.groups]))

    def _whole(self) -> list[Tensor]:
        if sum(math.prod(group.pixels.shape) for group in self.groups) > MAX_WHOLE_PIXELS:
            raise InputError(
                f"this needs all the images in memory, and they hold more than "
                f"{MAX_WHOLE_PIXELS:,} pixels; use fewer or smaller ones"
            )
        return [group.pixels[:] for group in self.groups]


def _renumbered(describe: Callable[[int], str], indices: np.ndarray, index: int) -> str:
    return describe(int(indices[index]))


PatchesLike = Tensor | np.ndarray | Image | Iterable[Any] | Dataset | Patches


def as_patches(source: PatchesLike, reader: Reader | None = None) -> Patches:
    """Read images in any form, once. Without a ``reader`` their channels are kept."""
    if isinstance(source, Patches):
        return source
    reader = reader or Reader(None)
    if isinstance(source, Tensor | np.ndarray):
        return Patches.of_stack(reader.stack(source))
    return Patches.collect(stack[:] for stack in reader.stacks(source))


def normalize_range(pixels: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Bring each of (n, C, H, W) patches into [-1, 1], losing no precision that matters.

    Correlation ignores offset and gain, but float32 does not. Magnitudes only shrink towards
    zero and the gain is a power of two, so integer-valued pixels stay exact.
    Returns the patches, and the (n,) gains that they were divided by.
    """
    pixels = pixels.double()
    low = pixels.detach().amin((1, 2, 3), keepdim=True)
    high = pixels.detach().amax((1, 2, 3), keepdim=True)
    offset = torch.zeros_like(low).clamp(low, high)
    reach = torch.maximum(high - offset, offset - low)
    gain = torch.where(reach == 0, 1, reach).log2().ceil().exp2()
    return ((pixels - offset) / gain).to(dtype), gain.flatten().to(dtype)


def unit_range(pixels: Tensor) -> Tensor:
    """Stretch each of (n, C, H, W) patches from 0 to 1, in float32. A flat one becomes 0.

    Unlike ``normalize_range``, this undoes any gain whole, and can be exported.
    """
    pixels = pixels - pixels.amin((1, 2, 3), keepdim=True)
    reach = pixels.amax((1, 2, 3), keepdim=True)
    return (pixels / reach.masked_fill(reach == 0, 1)).float()


def resample(pixels: Tensor, size: Sequence[int]) -> Tensor:
    """Anti-aliased bilinear interpolation of (n, C, H, W) floats."""
    reduction = max(have / want for have, want in zip(pixels.shape[2:], size, strict=True))
    # On CUDA the filter must fit in shared memory.
    source = pixels.cpu() if reduction > MAX_CUDA_REDUCTION else pixels
    source = source.to(repeatable_device(source)) if source.requires_grad else source
    return interpolate(source, list(size), mode="bilinear", antialias=True).to(pixels.device)


def resize(pixels: Tensor, size: Size) -> Tensor:
    """Resize (n, C, H, W) patches with anti-aliasing, in a dtype that holds their values."""
    if pixels.shape[2:] == size:
        return pixels
    wide = pixels.dtype in (torch.float64, torch.int32, torch.int64)
    parts = []
    for batch in pixels.split(max(1, 2**22 // pixels[0].numel())):
        corner = batch[:, :1, :1, :1].double()  # resizing around it keeps a flat patch exactly flat
        resized = resample(batch.double() - corner, size) + corner
        parts.append(resized if wide else resized.float())
    return torch.cat(parts)
