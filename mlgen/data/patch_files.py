"""Patches that were read from disk, with their names."""

import hashlib
import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from mlgen.core.errors import InputError, check_size
from mlgen.core.images.patches import Patches, Size
from mlgen.core.images.storage import batches

MAX_PATCH_PIXELS = 2**20


class PatchFiles(Patches):
    """Patches that were read from disk. Pass them to ``fit`` or a model as they are.

    Attributes:
        names: each patch's path relative to the folder, or its index in the stack.
        original_sizes: (N, 2) heights and widths before resizing.
        passed_over: the visible files that were not images.
    """

    in_colour: Callable[[], "PatchFiles"] | None = None  # reads again what was read in grey

    def __init__(
        self, patches: Patches, source: Path, names: Sequence[str], original_sizes: Tensor
    ) -> None:
        super().__init__(patches.groups, partial(self.name_in_full, source, names), original_sizes)
        self.source, self.names, self.passed_over = source, names, list[str]()

    @staticmethod
    def name_in_full(source: Path, names: Sequence[str], index: int) -> str:
        if source.is_dir():
            return str(source / names[index])
        return str(source) if names[index] == source.name else f"patch {names[index]} of {source}"


class Numbers(Sequence[str]):
    """The names of a stack's patches, which take no memory however many they are."""

    def __init__(self, count: int) -> None:
        self.numbers = range(count)

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: Any) -> Any:
        chosen = self.numbers[index]
        return list(map(str, chosen)) if isinstance(chosen, range) else str(chosen)


def checked_size(size: Sequence[int] | None) -> Size | None:
    if size is None:
        return None
    if math.prod(checked := check_size("read_patches(size={})", size)) > MAX_PATCH_PIXELS:
        raise InputError(f"`read_patches(size)` is over {MAX_PATCH_PIXELS:,} pixels; lower it")
    return checked


def fingerprint(patches: Patches) -> str:
    """A digest of the pixels and their order, to tell whether data has changed."""
    digest = hashlib.sha256()
    for group in patches.groups:
        digest.update(np.concatenate([group.size, group.indices]).tobytes())
        for batch in batches(group.pixels):
            digest.update(batch.double().contiguous().numpy().data)
    return digest.hexdigest()
