"""How much memory the work on patches may take."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeVar

import torch

from mlgen.core.devices import free_megabytes
from mlgen.core.errors import check_range

MOST_CUDA_MEGABYTES = 8192


Key = TypeVar("Key", bound=Hashable)
Arrays = TypeVar("Arrays", bound=tuple[Any, ...])


@dataclass(frozen=True)
class Memory:
    """Megabytes for chunks of patches, on each kind of device.

    Half is for the chunks that are being worked on. Training keeps its prepared chunks between
    iterations if they all fit in the other half, and otherwise streams them. The budget changes a
    model only by rounding. Left out, ``cuda`` is 8,192, halved until twice that much is free.
    """

    cpu: float = 256
    cuda: float | None = None

    def __post_init__(self) -> None:
        for kind, megabytes in vars(self).items():
            check_range(kind, megabytes, 1)

    def half(self, device: torch.device) -> int:
        """In bytes."""
        return int((self.cpu if device.type == "cpu" else self.cuda or _fitting(device)) * 2**19)


def _fitting(device: torch.device) -> float:
    if device.type != "cuda":
        return MOST_CUDA_MEGABYTES
    free = free_megabytes(torch.cuda.current_device() if device.index is None else device.index)
    return min(MOST_CUDA_MEGABYTES, 2 ** math.floor(math.log2(max(1, free / 2))))


def kept_within(budget: int, make: Callable[[Key], Arrays]) -> Callable[[Key], Arrays]:
    """Cache until ``budget`` bytes are full. Dropping the oldest would miss on every pass."""
    kept: dict[Key, Arrays] = {}
    make = lru_cache(1)(make)

    def look_up(key: Key) -> Arrays:
        nonlocal budget
        if key in kept:
            return kept[key]
        arrays = make(key)
        if (size := sum(array.nbytes for array in arrays)) <= budget:
            kept[key], budget = arrays, budget - size
        return arrays

    return look_up
