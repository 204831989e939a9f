"""Pixels that need not fit in memory: stacks that are read on demand, and a spool on disk."""

import math
import mmap
import os
import shutil
import tempfile
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from mlgen.core.errors import InputError

# Up to this much is simply held as a tensor.
HELD_BYTES = 2**25
BATCH_PIXELS = 2**20

Rows = slice | np.ndarray  # an array of rows is in rising order


@dataclass(frozen=True)
class LazyStack:
    """(n, C, H, W) pixels that become a tensor only some rows at a time.

    ``read`` must pickle, for a ``DataLoader``'s workers.
    """

    shape: tuple[int, ...]
    read: Callable[[Rows], Tensor]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Rows) -> Tensor:
        return self.read(rows)


@dataclass(frozen=True)
class LargeImage:
    """``block`` reads some rows and columns of it, as (C, h, w)."""

    size: tuple[int, int]
    block: Callable[[range, range], Tensor]


Stack = Tensor | LazyStack


def as_tensor(pixels: Any) -> Tensor:
    """Real numbers as a tensor with their values intact, whatever their layout or byte order."""
    if not isinstance(pixels, Tensor):
        array = np.asarray(pixels)
        if array.dtype.kind not in "buif" or array.dtype.itemsize > 8:
            raise InputError(f"pixels must be real numbers, not {array.dtype}; convert them")
        pixels = torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
    if pixels.is_mps:  # which has no float64
        pixels = pixels.cpu()
    if pixels.is_complex():
        raise InputError(f"pixels must be real numbers, not {pixels.dtype}; convert them")
    # torch implements few operations for its wide unsigned types.
    wider = {torch.uint16: torch.int32, torch.uint32: torch.int64, torch.uint64: torch.float64}
    # Stacked with a half-precision patch, whole numbers would be rounded to it.
    wider |= dict.fromkeys((torch.float16, torch.bfloat16), torch.float32)
    return pixels.to(wider.get(pixels.dtype, pixels.dtype))


def as_stack(array: Tensor | np.ndarray, convert: Callable[[Any], Tensor] = as_tensor) -> Stack:
    """``convert(array)``, which for a large array is put off until rows are read."""
    if array.nbytes <= HELD_BYTES:
        return convert(array)
    shape = (len(array), *convert(array[:1]).shape[1:])
    return LazyStack(shape, partial(_converted, array, convert))


def _converted(array: Tensor | np.ndarray, convert: Callable[[Any], Tensor], rows: Rows) -> Tensor:
    return convert(array[rows])


def take_rows(stack: Stack, rows: np.ndarray) -> Stack:
    shape = (len(rows), *stack.shape[1:])
    if 4 * math.prod(shape) <= HELD_BYTES:
        return _read(stack, rows)
    return LazyStack(shape, partial(_read_some, stack, rows))


def _read_some(stack: Stack, rows: np.ndarray, some: Rows) -> Tensor:
    return _read(stack, rows[some])


def _read(stack: Stack | np.ndarray, rows: np.ndarray) -> Tensor:
    if len(rows) and rows[-1] - rows[0] == len(rows) - 1:  # a view, with no copy
        return as_tensor(stack[rows[0] : rows[-1] + 1])
    if not isinstance(stack, Tensor):
        return as_tensor(stack[rows])
    return stack.index_select(0, torch.as_tensor(rows, device=stack.device))


def batches(stack: Stack, count: int | None = None) -> Iterator[Tensor]:
    """The rows in order, ``count`` at a time; left out, about a million pixels at a time."""
    count = count or max(1, BATCH_PIXELS // max(1, math.prod(stack.shape[1:])))
    return (stack[start : start + count] for start in range(0, len(stack), count))


class Spool:
    """Collects patches of any shapes. Past ``HELD_BYTES`` they go to a temporary file.

    So a source that is slow to decode, random, or can be read only once is read once. The file
    has no name, and the system frees it with the last stack that maps it.
    """

    def __init__(self) -> None:
        self._count = self._waiting_bytes = 0
        self._places: dict[torch.Size, array[int]] = defaultdict(partial(array, "q"))
        self._waiting: dict[torch.Size, list[Tensor]] = defaultdict(list)
        self._written: dict[torch.Size, list[tuple[int, int, np.dtype]]] = defaultdict(list)
        self._file: IO[bytes] | None = None
        self._can_write = True

    def add(self, batch: Tensor, places: np.ndarray | None = None) -> None:
        """Append (n, C, H, W) patches. Left out, their places in the set are the next ones."""
        own = range(self._count, self._count + len(batch)) if places is None else places.tolist()
        self._places[batch.shape[1:]].extend(own)
        self._count += len(batch)
        waiting = self._waiting[batch.shape[1:]]
        waiting.append(batch)
        # Many small tensors would split up the memory that their making freed. Merging like
        # with like, as in binary counting, keeps them few at little cost.
        while len(waiting) > 1 and len(waiting[-2]) <= len(waiting[-1]):
            waiting[-2:] = [torch.cat(waiting[-2:])]
        self._waiting_bytes += batch.numel() * batch.element_size()
        self._can_write &= batch.device.type == "cpu" and not batch.requires_grad
        if self._can_write and self._waiting_bytes > HELD_BYTES:
            self._write()

    def stacks(self) -> Iterator[tuple[np.ndarray, Stack]]:
        """For each shape, the patches' places in the set, and their pixels."""
        if self._file is not None:
            if self._can_write:
                self._write()
            with self._file as file:
                size = max(1, os.fstat(file.fileno()).st_size)
                file.truncate(size)  # an empty file cannot be mapped
                mapped = mmap.mmap(file.fileno(), size)
        for shape, places in self._places.items():
            # As arrays, which pickle as their own bytes, and not through shared memory.
            blocks: list[Any] = [
                np.ndarray((count, *shape), dtype, mapped, start)
                for start, count, dtype in self._written[shape]
            ]
            if self._waiting[shape]:
                blocks.append(torch.cat(self._waiting[shape]))
            yield np.array(places), _joined(blocks)

    def _write(self) -> None:
        try:
            self._file = file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            for shape, parts in self._waiting.items():
                block = torch.cat(parts).contiguous().numpy()
                file.write(bytes(-file.tell() % 8))  # so that any dtype is aligned
                self._written[shape].append((file.tell(), len(block), block.dtype))
                file.write(block.data)
            file.flush()
        except OSError as error:
            raise _no_room(str(error.strerror)) from None
        self._waiting.clear()
        self._waiting_bytes = 0


def check_room(n_bytes: int) -> None:
    """Refuse at once what would fill the temporary folder's disk."""
    if n_bytes > HELD_BYTES and n_bytes > shutil.disk_usage(tempfile.gettempdir()).free:
        raise _no_room(f"they take {n_bytes / 2**30:,.1f} GiB")


def _no_room(reason: str) -> InputError:
    return InputError(
        f"the patches do not fit in a temporary file in {tempfile.gettempdir()} ({reason}); "
        "set TMPDIR to a larger disk, or use fewer or smaller patches"
    )


def _joined(blocks: Sequence[Tensor | np.ndarray]) -> Stack:
    if len(blocks) == 1:
        return blocks[0] if isinstance(blocks[0], Tensor) else as_stack(blocks[0])
    starts = np.cumsum([0, *map(len, blocks)])
    dtype = reduce(torch.promote_types, (as_tensor(block[:0]).dtype for block in blocks))
    shape = (int(starts[-1]), *blocks[0].shape[1:])
    return LazyStack(shape, partial(_read_blocks, blocks, starts, dtype))


def _read_blocks(
    blocks: Sequence[Tensor | np.ndarray], starts: np.ndarray, dtype: torch.dtype, rows: Rows
) -> Tensor:
    rows = np.arange(*rows.indices(starts[-1])) if isinstance(rows, slice) else rows
    cuts = np.searchsorted(rows, starts)
    touched = np.flatnonzero(np.diff(cuts)).tolist()
    parts = [_read(blocks[i], rows[cuts[i] : cuts[i + 1]] - starts[i]) for i in touched]
    parts = [part.to(dtype) for part in parts or [as_tensor(blocks[0][:0])]]
    return parts[0] if len(parts) == 1 else torch.cat(parts)
