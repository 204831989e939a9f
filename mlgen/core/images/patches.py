"""Patches of mixed sizes, from tensors, arrays, lists and datasets."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, starmap
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from torch.utils.data import Dataset

from mlgen.core.errors import InputError
from mlgen.core.images.forms import Reader
from mlgen.core.images.storage import BATCH_PIXELS, Spool, Stack, batches, take_rows

Size = tuple[int, int]
Shape = tuple[int, int, int]
MAX_WHOLE_PIXELS = 2**30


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
    def channels(self) -> int:
        return self.pixels.shape[1]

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
        original_sizes: (N, 2) heights and widths as they were saved, before any resizing.
    """

    def __init__(
        self,
        groups: Iterable[SizeGroup],
        describe: Callable[[int], str] = "patch {}".format,
        original_sizes: Tensor | None = None,
    ) -> None:
        self.groups = sorted(filter(len, groups), key=lambda group: group.size)
        self.describe, self.original_sizes = describe, original_sizes

    @classmethod
    def of_stack(cls, stack: Stack) -> "Patches":
        return cls([SizeGroup(np.arange(len(stack)), stack)])

    @classmethod
    def collect(cls, parts: Iterable[Tensor]) -> "Patches":
        """From (n, C, H, W) batches of any sizes, each of which is read once."""
        spool = Spool()
        for part in parts:
            spool.add(part)
        return cls(starmap(SizeGroup, spool.stacks()))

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
        if not self.groups:
            return torch.zeros(0, 2, dtype=torch.long)
        return self.in_order([torch.from_numpy(np.tile(g.size, (len(g), 1))) for g in self.groups])

    def saved_sizes(self) -> Tensor:
        """(N, 2) the same, before any resizing on reading."""
        return self.sizes() if self.original_sizes is None else self.original_sizes

    def stack(self) -> Tensor:
        """(N, C, H, W), if all patches have one size."""
        if len(self.groups) != 1:
            raise InputError("the patches differ in size, so they cannot be stacked; resize them")
        return self._whole()[0]

    def unstacked(self) -> list[Tensor]:
        """The (C, H, W) patches, in order."""
        rows = [row for stack in self._whole() for row in stack]
        return [rows[place] for place in self._places.tolist()]

    def some(self, count: int) -> "Patches":
        """Up to ``count`` patches from across the set."""
        return self.select(self.spread(count))

    def spread(self, count: int) -> Tensor:
        """An (N,) mask of up to ``count`` patches from across the set."""
        mask = np.zeros(len(self), bool)
        count = min(count, len(self))
        mask[np.arange(count) * len(self) // max(1, count)] = True
        return torch.from_numpy(mask)

    def name(self, group: SizeGroup) -> str:
        """What to call a group's first patch in a message."""
        return self.describe(group.indices[0])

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
        sizes = None if self.original_sizes is None else self.original_sizes[indices]
        return Patches(groups, partial(_renumbered, self.describe, indices), sizes)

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
        """Change (n, C, H, W) batches of at most ``most`` patches, into ones of any shapes."""
        largest = max(math.prod(group.pixels.shape[1:]) for group in self.groups)
        count, spool = max(1, min(most or len(self), 4 * BATCH_PIXELS // max(1, largest))), Spool()
        for start in range(0, len(self), count):
            by_shape = defaultdict(list)
            for group in self.take(np.arange(start, min(start + count, len(self)))).groups:
                pixels = change(group.pixels[:])
                by_shape[pixels.shape[1:]].append((pixels, start + group.indices))
            for parts, places in (zip(*own, strict=True) for own in by_shape.values()):
                order = np.argsort(joined := np.concatenate(places))
                spool.add(torch.cat(parts)[order] if len(parts) > 1 else parts[0], joined[order])
        return Patches(starmap(SizeGroup, spool.stacks()), self.describe, self.original_sizes)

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
        for part in chain([first], parts):
            joined[done : done + len(part)], done = part, done + len(part)
        return self.in_order([joined])

    def batches(self) -> Iterator[Tensor]:
        """All the pixels, group after group, as small (n, C, H, W) tensors."""
        return (batch for group in self.groups for batch in batches(group.pixels))

    def check_not_empty(self) -> None:
        for group in self.groups:
            if min(group.size) == 0:
                raise InputError(f"{self.name(group)} has no pixels; remove it")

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
    reader = reader or Reader(None, narrowest=1)
    if isinstance(source := reader.adapted(source), Patches):
        patches = source
        if any(reader.converts(group.channels) for group in patches.groups):
            patches = patches.map(reader.converted)
    elif isinstance(source, Tensor | np.ndarray):
        patches = Patches.of_stack(reader.stack(source))
    else:
        patches = Patches.collect(stack[:] for stack in reader.stacks(source))
    for group in patches.groups:
        if reader.channels not in (None, group.channels):
            raise InputError(
                f"{patches.name(group)} has shape {tuple(group.pixels.shape[1:])}, where "
                f"({reader.channels}, H, W) is needed; pass images with that many channels"
            )
    return patches
