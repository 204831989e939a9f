"""Patches saved as .npy, .npz, .pt or MRC."""

import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlgen.core.errors import InputError
from mlgen.core.images.forms import Reader
from mlgen.core.images.patches import MAX_WHOLE_PIXELS
from mlgen.core.images.storage import LazyStack, Rows, Stack
from mlgen.data import microscopy

SUFFIXES = frozenset({".npy", ".npz", ".pt", ".pth"}) | microscopy.SUFFIXES


def read_stack(path: Path, key: str | None, reader: Reader) -> list[Stack]:
    """(n, C, H, W) pixels: one for a stack, and one for each patch of a saved list.

    A large .npy or .pt stays on disk.
    """
    try:
        content = _choose(_load(path), key)
        if isinstance(content, list | tuple):
            return [_read(_array(patch), reader, is_item=True)[:] for patch in content]
        if isinstance(stack := _read(_array(content), reader), Tensor):
            return [stack]
        return [LazyStack(stack.shape, _Reopened(path, key, reader, stack))]
    except InputError as error:
        raise InputError(f"{path} {str(error).lstrip()}") from None
    except Exception as error:  # each kind of damage raises its own
        raise InputError(
            f"{path} is truncated, damaged or holds pickled objects; save plain arrays or "
            "tensors to it again"
        ) from error


def read_labels(path: Path, count: int) -> np.ndarray:
    """The ``labels`` array of an archive whose stack has been read."""
    labels = None
    if path.suffix.lower() == ".npz" and path.is_file():
        with suppress(KeyError, ValueError):
            labels = np.load(path)["labels"]
    if labels is None or labels.size != count:
        raise InputError(f"{path} lacks labels; give an .npz with images, and {count} labels")
    return labels.ravel()


def _load(path: Path) -> Any:
    if path.suffix.lower() in microscopy.SUFFIXES:
        return microscopy.read_sections(path)[:, None]
    if path.suffix.lower() not in (".npy", ".npz"):
        # Only torch's present format, which is a zip file, can be mapped.
        return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    content = np.load(path, mmap_mode="r")
    members = content.zip.infolist() if isinstance(content, Mapping) else []  # type: ignore[attr-defined]
    if any(member.file_size > 8 * MAX_WHOLE_PIXELS + 4096 for member in members):
        raise InputError("holds an array of over 8 GiB; save it as .npy, which is read in chunks")
    return content


def _choose(content: Any, key: str | None) -> Any:
    """Find the patches in an archive, a dict or an ``(images, labels)`` pair."""
    if not isinstance(content, Mapping):
        if key is not None:
            raise InputError("holds no named arrays; leave `read_patches(key)` out")
        is_pair = isinstance(content, list | tuple) and len(content) == 2
        return content[0] if is_pair and np.ndim(content[0]) > np.ndim(content[1]) + 1 else content
    stacks = [key] if key is not None else [n for n, value in content.items() if _is_stack(value)]
    stacks = stacks or (list(content) if len(content) == 1 else [])  # which may be one image
    if len(stacks) != 1 or stacks[0] not in content:
        names = ", ".join(map(str, content)) or "nothing"
        raise InputError(f"holds {names}; name one stack of patches in it with `read_patches(key)`")
    return content[stacks[0]]


def _is_stack(value: Any) -> bool:
    if isinstance(value, list) and value:
        return getattr(value[0], "ndim", 0) >= 2
    return getattr(value, "ndim", 0) >= 3


def _array(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    array = np.asarray(value)
    if array.dtype.kind not in "buif" or array.dtype.itemsize > 8:
        raise InputError(f"holds {array.dtype} values; save real numbers of up to 64 bits")
    return array


def _read(array: np.ndarray, reader: Reader, is_item: bool = False) -> Stack:
    array = array.view()
    array.flags.writeable = False  # so rows are copied when read, and do not change with the file
    stack = reader.item(array, "") if is_item else reader.stack(array, "")
    if reader.channels == 1 != stack.shape[1]:
        raise InputError(
            f"has shape {array.shape}; save images with 1, 3 or 4 channels, or keep them all with "
            "`read_patches(colour=True)`"
        )
    return stack


class _Reopened:
    """Reads the rows of a large stack. It pickles as the file's name, and not as its pixels."""

    def __init__(
        self, path: Path, key: str | None, reader: Reader, stack: Stack | None = None
    ) -> None:
        self.arguments = path.resolve(), key, reader
        self.stack = read_stack(*self.arguments)[0] if stack is None else stack

    def __call__(self, rows: Rows) -> Tensor:
        return self.stack[rows]

    def __reduce__(self) -> tuple[Any, ...]:
        return _Reopened, self.arguments
