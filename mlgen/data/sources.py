"""A folder or a stack, read one stretch of images at a time."""

import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mlgen.core.errors import InputError
from mlgen.core.files import PathLike
from mlgen.core.guest import as_guest
from mlgen.core.images.forms import Reader
from mlgen.core.images.outliers import mended, mostly_known
from mlgen.core.images.patches import Patches, Size, as_patches
from mlgen.core.images.resizing import resize
from mlgen.core.images.storage import BATCH_PIXELS, Stack, batches, check_room, take_rows
from mlgen.data import microscopy, stacks
from mlgen.data.folders import ImageFolder
from mlgen.data.images import MAX_IMAGE_PIXELS
from mlgen.data.patch_files import MAX_PATCH_PIXELS, Numbers, PatchFiles, checked_size

MAX_LISTED = 2**16


@as_guest
def read_patches(
    path: PathLike,
    size: Sequence[int] | None = None,
    key: str | None = None,
    whole: bool = False,
    colour: bool = False,
) -> PatchFiles:
    """Read a folder of images, one image, or a TIFF, MRC, .npy, .npz or .pt stack.

    Args:
        size: (height, width) to resize every patch to; left out, they keep their sizes.
        key: which array to take from a file that holds several.
        whole: they are whole images, for ``detect`` or a library, and may have missing pixels.
        colour: keep the channels, however many there are. Without it, images become grey.
    """
    files = ImageSource(path, size, key, whole, None if colour else 1).read_all()
    if not colour:
        files.in_colour = partial(read_patches, files.source.absolute(), size, key, whole, True)
    return files


class Source(ABC):
    """Named images, or tables of points."""

    path: Path
    names: Sequence[str]
    folder: ImageFolder | None = None

    def __len__(self) -> int:
        return len(self.names)

    @abstractmethod
    def read(self, rows: range) -> PatchFiles: ...

    def read_all(self) -> PatchFiles:
        return self.read(range(len(self)))

    def checksum(self, rows: range, running: int = 0) -> int:
        """Carry a checksum on over the names and files of these rows."""
        if self.folder is None:
            return _file_checksum(self.path, running) if 0 in rows else running
        paths = self.folder.paths
        for row in rows:
            running = zlib.crc32(ascii(self.names[row]).encode(), running)
            if row == 0 or paths[row] != paths[row - 1]:
                running = _file_checksum(paths[row], running)
        return running


class ImageSource(Source):
    """The arguments are those of ``read_patches``, and ``channels`` is ``Reader``'s."""

    def __init__(
        self,
        path: PathLike,
        size: Sequence[int] | None,
        key: str | None,
        whole: bool,
        channels: int | None,
    ) -> None:
        self.path, self.target, self.whole = Path(path).expanduser(), checked_size(size), whole
        if self.path.suffix.lower() not in stacks.SUFFIXES or not self.path.is_file():
            self.folder = ImageFolder(self.path, colour=channels != 1)
            self.names = self.folder.names
            return
        self.stacks = stacks.read_stack(self.path, key, Reader(channels))
        if not self.stacks or not all(math.prod(stack.shape) for stack in self.stacks):
            raise InputError(f"{self.path} holds no patches; check how it was saved")
        self.starts = np.cumsum([0, *map(len, self.stacks)])
        self.names = Numbers(int(self.starts[-1]))

    def read(self, rows: range) -> PatchFiles:
        parts = self._parts(rows)
        if (
            self.folder is None
            and len(self.stacks) == 1
            and self.target in (None, self.stacks[0].shape[2:])
        ):
            patches = Patches.of_stack(next(parts))
            sizes = patches.sizes()
        else:
            patches, sizes = self._collect(parts, len(rows))
        is_all = len(rows) == len(self) > MAX_LISTED
        names = self.names if is_all else self.names[rows.start : rows.stop]
        files = PatchFiles(patches, self.path, names, sizes)
        if len(counts := {group.channels for group in patches.groups}) > 1:  # grey among colour
            files.groups = as_patches(files, Reader(min(counts - {1}))).groups
        files.passed_over = self.folder.passed_over if self.folder else []
        if not self.whole:
            files.check_finite()
        return files

    @property
    def is_mrc(self) -> bool:
        paths = set(self.folder.paths) if self.folder else {self.path}
        return all(path.suffix.lower() in microscopy.SUFFIXES for path in paths)

    def mrc_frames(self) -> list[tuple[Path, int]]:
        """Each image's file, and its number there."""
        if self.folder is None:
            return [(self.path, row) for row in range(len(self))]
        return list(zip(self.folder.paths, self.folder.frames, strict=True))

    def image(self, row: int) -> Tensor:
        """One (C, H, W) image as it was saved."""
        return next(self._parts(range(row, row + 1)))[:][0]

    def _parts(self, rows: range) -> Iterator[Stack]:
        if self.folder is not None:
            limit = MAX_IMAGE_PIXELS if self.target or self.whole else MAX_PATCH_PIXELS
            yield from (self.folder.read(row, limit)[None] for row in rows)
            return
        first, last = np.searchsorted(self.starts, [rows[0], rows[-1]], "right") - 1
        for stack, start in zip(self.stacks[first : last + 1], self.starts[first:], strict=False):
            own = np.arange(max(0, rows.start - start), min(len(stack), rows.stop - start))
            yield stack if len(own) == len(stack) else take_rows(stack, own)

    def _collect(self, parts: Iterable[Stack], count: int) -> tuple[Patches, Tensor]:
        """``count`` patches at the target size, and the (N, 2) sizes that they had."""
        target, change = self.target, _resize_whole if self.whole else resize
        if target:
            check_room(4 * count * math.prod(target))
        sizes = np.empty((count, 2), np.int64)

        def resized() -> Iterator[Tensor]:
            done = 0
            for part in parts:
                sizes[done : done + len(part)] = part.shape[2:]
                done += len(part)
                pixels = max(math.prod(part.shape[1:]), math.prod(target or ()))
                for batch in batches(part, max(1, BATCH_PIXELS // pixels)):
                    yield change(batch, target) if target else batch

        return Patches.collect(resized()), torch.from_numpy(sizes)


def _resize_whole(images: Tensor, size: Size) -> Tensor:
    """Bad pixels are not smeared into their neighbours. What they mostly cover is missing."""
    if images.shape[2:] == size:
        return images
    pixels, holes = mended(images)
    pixels = resize(pixels, size)
    return pixels if holes is None else pixels.where(mostly_known(holes, size), torch.nan)


def _file_checksum(path: Path, running: int) -> int:
    with path.open("rb") as file:
        while block := file.read(2**20):
            running = zlib.crc32(block, running)
    return running
