"""Patches from a folder or a stack, with their names, at the size that was asked for."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlgen.data import stacks
from mlgen.data.folders import ImageFolder
from mlgen.data.images import MAX_IMAGE_PIXELS, read_image
from mlgen.errors import InputError
from mlgen.files import PathLike
from mlgen.patches import Patches, Size, format_size, resize
from mlgen.storage import BATCH_PIXELS, Stack, batches, check_room

MAX_PATCH_PIXELS = 2**20
MAX_LISTED = 2**16


class PatchFiles(Patches):
    """Patches that were read from disk. Pass them to ``fit`` or a model as they are.

    Attributes:
        names: each patch's path relative to the folder, or its index in the stack.
        original_sizes: (N, 2) heights and widths before resizing.
        passed_over: the visible files that were not images.
    """

    def __init__(
        self,
        patches: Patches,
        source: Path,
        names: Sequence[str],
        original_sizes: Tensor,
        passed_over: Sequence[str] = (),
    ) -> None:
        super().__init__(patches.groups)
        self.source, self.names = source, names
        self.original_sizes, self.passed_over = original_sizes, passed_over

    def saved_sizes(self) -> Tensor:
        return self.original_sizes

    def describe(self, index: int) -> str:
        if self.source.is_dir():
            return str(self.source / self.names[index])
        return f"patch {index} of {self.source}" if len(self) > 1 else str(self.source)

    def in_original_pixels(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Undo the resizing for one position in each patch."""
        tall, wide = (self.original_sizes.double() / self.sizes()).T
        return (x + 0.5) * wide - 0.5, (y + 0.5) * tall - 0.5


class Numbers(Sequence[str]):
    """The names of a stack's patches, which take no memory however many they are."""

    def __init__(self, count: int) -> None:
        self.numbers = range(count)

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: Any) -> Any:
        chosen = self.numbers[index]
        return list(map(str, chosen)) if isinstance(chosen, range) else str(chosen)


def read_patches(
    path: PathLike, size: Sequence[int] | None = None, key: str | None = None
) -> PatchFiles:
    """Read a folder of images, one image, or a .npy, .npz or .pt stack, in grey.

    Args:
        size: (height, width) to resize every patch to; left out, they keep their sizes.
        key: which array to take from a file that holds several.
    """
    source, target = Path(path).expanduser(), checked_size(size)
    if source.suffix.lower() in stacks.SUFFIXES and source.is_file():
        files = _read_stack(source, target, key)
    else:
        folder = ImageFolder(source)
        limit = MAX_IMAGE_PIXELS if target else MAX_PATCH_PIXELS
        images = (read_image(file, limit)[None, None] for file in folder.paths)
        patches, sizes = _collect(images, len(folder), target)
        files = PatchFiles(patches, source, folder.names, sizes, folder.passed_over)
    files.check_finite()
    return files


def _read_stack(source: Path, target: Size | None, key: str | None) -> PatchFiles:
    parts = stacks.read_stack(source, key)
    if not parts or not all(math.prod(part.shape) for part in parts):
        raise InputError(f"{source} holds no patches; check how it was saved")
    names = Numbers(sum(map(len, parts)))
    if len(parts) == 1 and target in (None, parts[0].shape[2:]):
        patches = Patches.of_stack(parts[0])
        sizes = patches.sizes()
    else:
        patches, sizes = _collect(parts, len(names), target)
    return PatchFiles(patches, source, names[:] if len(names) <= MAX_LISTED else names, sizes)


def _collect(parts: Iterable[Stack], count: int, target: Size | None) -> tuple[Patches, Tensor]:
    """``count`` patches at the ``target`` size, and the (N, 2) sizes that they had."""
    if target:
        check_room(4 * count * math.prod(target))
    sizes = np.empty((count, 2), np.int64)

    def resized() -> Iterator[Tensor]:
        done = 0
        for part in parts:
            sizes[done : done + len(part)] = part.shape[2:]
            done += len(part)
            step = max(1, BATCH_PIXELS // max(math.prod(part.shape[1:]), math.prod(target or ())))
            yield from (resize(batch, target) if target else batch for batch in batches(part, step))

    return Patches.collect(resized()), torch.from_numpy(sizes)


def checked_size(size: Sequence[int] | None) -> Size | None:
    if size is None:
        return None
    if len(size) != 2 or min(size) < 2:
        raise InputError(f"data.size={list(size)}: give [height,width], each 2 or more")
    if size[0] * size[1] > MAX_PATCH_PIXELS:
        raise InputError(
            f"data.size of {format_size(size)} is over {MAX_PATCH_PIXELS:,} pixels; lower it"
        )
    return size[0], size[1]


def fingerprint(patches: Patches) -> str:
    """A digest of the pixels and their order, to tell whether data has changed."""
    digest = hashlib.sha256()
    for group in patches.groups:
        digest.update(np.concatenate([group.size, group.indices]).tobytes())
        for batch in batches(group.pixels):
            digest.update(batch.double().contiguous().numpy().data)
    return digest.hexdigest()
