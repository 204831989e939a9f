"""Patches from a folder or a stack, with their names, at the size that was asked for."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mlgen.data import stacks
from mlgen.data.folders import ImageFolder
from mlgen.data.images import MAX_IMAGE_PIXELS, read_image
from mlgen.errors import InputError
from mlgen.files import PathLike
from mlgen.patches import Patches, Size, as_patches, as_tensor, format_size, resize

MAX_PATCH_PIXELS = 2**20
MAX_TOTAL_PIXELS = 2**30


class PatchFiles(Patches):
    """Patches that were read from disk. Pass them to ``fit`` or a model as they are.

    Attributes:
        names: each patch's path relative to the folder, or its index in the stack.
        original_sizes: (N, 2) heights and widths before resizing.
        passed_over: the visible files that were not images.
    """

    names: Sequence[str]

    def __init__(
        self,
        patches: Patches,
        source: Path,
        names: Sequence[str],
        original_sizes: Tensor,
        passed_over: Sequence[str] = (),
    ) -> None:
        super().__init__(patches.groups, names)
        self.source, self.original_sizes, self.passed_over = source, original_sizes, passed_over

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


def read_patches(
    path: PathLike, size: Sequence[int] | None = None, key: str | None = None
) -> PatchFiles:
    """Read a folder of images, one image, or a .npy, .npz or .pt stack, in grey.

    Args:
        size: (height, width) to resize every patch to; left out, they keep their sizes.
        key: which array to take from a file that holds several.
    """
    source, target = Path(path).expanduser(), checked_size(size)
    passed_over: Sequence[str] = ()
    if source.suffix.lower() in stacks.SUFFIXES and source.is_file():
        arrays = stacks.read_stack(source, key)
        if not arrays or not all(array.size for array in arrays):
            raise InputError(f"{source} holds no patches; check how it was saved")
        names = [str(index) for index in range(sum(map(len, arrays)))]
        _check_total(sum(array.size for array in arrays), source)
        batches: Iterable[Tensor] = map(as_tensor, arrays)
    else:
        folder = ImageFolder(source)
        names, passed_over = folder.names, folder.passed_over
        limit = MAX_IMAGE_PIXELS if target else MAX_PATCH_PIXELS
        batches = (read_image(file, limit)[None] for file in folder.paths)
    if target:
        _check_total(len(names) * target[0] * target[1], source)

    kept, sizes, total = [], [], 0
    for batch in batches:
        sizes += [batch.shape[1:]] * len(batch)
        kept.append(resize(batch[:, None], target) if target else batch[:, None])
        total += kept[-1].numel()
        _check_total(total, source)
    patches = as_patches(kept[0] if len(kept) == 1 else [batch[0] for batch in kept])
    files = PatchFiles(patches, source, names, torch.tensor(sizes), passed_over)
    files.check_finite()
    return files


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
        digest.update(np.array([*group.size, *group.indices]).tobytes())
        for batch in group.pixels.split(4096):
            digest.update(batch.double().contiguous().numpy())
    return digest.hexdigest()


def _check_total(pixels: int, source: Path) -> None:
    if pixels > MAX_TOTAL_PIXELS:
        raise InputError(
            f"{source} holds more than {MAX_TOTAL_PIXELS:,} pixels; use fewer or smaller patches"
        )
