"""Patches of mixed sizes, from tensors, arrays, lists and datasets."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate
from torch.utils.data import Dataset, IterableDataset

from mlgen.errors import InputError

Size = tuple[int, int]


def format_size(size: Sequence[int]) -> str:
    return "x".join(str(side) for side in size)


@dataclass(frozen=True)
class SizeGroup:
    """The patches that share one size."""

    indices: list[int]  # their places in the whole set
    pixels: Tensor  # (n, C, H, W), of any real dtype

    @property
    def size(self) -> Size:
        return self.pixels.shape[2], self.pixels.shape[3]


class Patches:
    """An ordered set of (C, H, W) patches, stacked by size so that work can be batched."""

    def __init__(self, groups: Iterable[SizeGroup], names: Sequence[str] | None = None) -> None:
        self.groups = sorted((group for group in groups if group.indices), key=lambda g: g.size)
        self.names = names

    def __len__(self) -> int:
        return sum(len(group.indices) for group in self.groups)

    @property
    def smallest(self) -> Size:
        """The least height and the least width."""
        return min(g.size[0] for g in self.groups), min(g.size[1] for g in self.groups)

    def sizes(self) -> Tensor:
        """(N, 2) each patch's height and width."""
        return self.in_order([torch.tensor([g.size] * len(g.indices)) for g in self.groups])

    def saved_sizes(self) -> Tensor:
        """(N, 2) the same, before any resizing on reading."""
        return self.sizes()

    def stack(self) -> Tensor:
        """(N, C, H, W), if all patches have one size."""
        if len(self.groups) != 1:
            raise InputError("the patches differ in size, so they cannot be stacked; resize them")
        return self.groups[0].pixels

    def unstacked(self) -> list[Tensor]:
        """The (C, H, W) patches, in order."""
        rows = {i: row for g in self.groups for i, row in zip(g.indices, g.pixels, strict=True)}
        return [rows[index] for index in range(len(self))]

    def spread(self, count: int) -> Tensor:
        """An (N,) mask of up to ``count`` patches from across the set."""
        every, numbers = max(1, len(self) // count), torch.arange(len(self))
        return (numbers % every == 0) & (numbers < every * count)

    def describe(self, index: int) -> str:
        """What to call a patch in a message."""
        return f"patch {index}" if self.names is None else self.names[index]

    def select(self, keep: Tensor) -> "Patches":
        """The patches where the (N,) mask ``keep`` is true, in their old order."""
        renumbered = keep.cumsum(0) - 1
        groups = [
            SizeGroup(renumbered[g.indices][keep[g.indices]].tolist(), g.pixels[keep[g.indices]])
            for g in self.groups
        ]
        return Patches(groups, [self.describe(index) for index in keep.nonzero()[:, 0].tolist()])

    def in_order(self, per_group: Sequence[Tensor]) -> Tensor:
        """Join results that were computed group after group into the set's own order."""
        joined = torch.cat(list(per_group))
        order = np.argsort([index for group in self.groups for index in group.indices])
        return joined[torch.as_tensor(order, device=joined.device)]

    def check_channels(self, group: SizeGroup, channels: int) -> None:
        if group.pixels.shape[1] != channels:
            raise InputError(
                f"{self.describe(group.indices[0])} has shape {tuple(group.pixels.shape[1:])}, but "
                f"the model takes ({channels}, H, W); make colour grey, and put channels first"
            )

    def check_grey(self) -> None:
        for group in self.groups:
            self.check_channels(group, 1)
            if min(group.size) == 0:
                raise InputError(f"{self.describe(group.indices[0])} has no pixels; remove it")

    def check_finite(self) -> None:
        for group in self.groups:
            finite = group.pixels.isfinite().flatten(1).all(1)
            if not finite.all():
                name = self.describe(group.indices[int(finite.int().argmin())])
                raise InputError(f"{name} holds NaN or infinity; repair or remove it")

    def flat(self) -> Tensor:
        """(N,) whether each patch has one value throughout."""
        rows = [group.pixels.flatten(1) for group in self.groups]
        return self.in_order([(row == row[:, :1]).all(1).cpu() for row in rows])


PatchesLike = Tensor | np.ndarray | Sequence[Any] | Dataset | Patches


def as_tensor(pixels: Any) -> Tensor:
    """Real numbers as a tensor with their values intact, whatever their layout or byte order."""
    if not isinstance(pixels, Tensor):
        array = np.asarray(pixels)
        if array.dtype.kind not in "buif" or array.dtype.itemsize > 8:
            raise InputError(f"pixels must be real numbers, not {array.dtype}; convert them")
        pixels = torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
    if pixels.is_complex():
        raise InputError(f"pixels must be real numbers, not {pixels.dtype}; convert them")
    # torch implements few operations for its wide unsigned types.
    wider = {torch.uint16: torch.int32, torch.uint32: torch.int64, torch.uint64: torch.float64}
    # Stacked with a half-precision patch, whole numbers would be rounded to it.
    wider |= dict.fromkeys((torch.float16, torch.bfloat16), torch.float32)
    return pixels.to(wider.get(pixels.dtype, pixels.dtype))


def as_patches(source: PatchesLike, names: Sequence[str] | None = None) -> Patches:
    """Read an (N, H, W) or (N, C, H, W) stack, or a list or dataset of (H, W) or (C, H, W) items.

    An item that is a tuple, such as a dataset's ``(image, label)``, stands for its first element.
    """
    if isinstance(source, Patches):
        return source
    if isinstance(source, Tensor | np.ndarray):
        stack = as_tensor(source)
        if stack.ndim not in (3, 4):
            raise InputError(
                f"patches have shape {tuple(stack.shape)}; pass (N, H, W) or (N, C, H, W)"
            )
        stack = stack[:, None] if stack.ndim == 3 else stack
        return Patches([SizeGroup(list(range(len(stack))), stack)], names)

    by_shape: dict[torch.Size, dict[int, Tensor]] = defaultdict(dict)
    for index, item in enumerate(items_of(source)):
        patch = as_tensor(item[0] if isinstance(item, tuple) else item)
        if patch.ndim not in (2, 3):
            raise InputError(
                f"patch {index} has shape {tuple(patch.shape)}; pass (H, W) or (C, H, W)"
            )
        patch = patch[None] if patch.ndim == 2 else patch
        by_shape[patch.shape][index] = patch
    groups = [SizeGroup(list(same), torch.stack(list(same.values()))) for same in by_shape.values()]
    return Patches(groups, names)


def items_of(source: Any) -> Iterable[Any]:
    if isinstance(source, Dataset) and not isinstance(source, IterableDataset):
        # Iterating would wait for an IndexError, which not every dataset raises.
        return (source[index] for index in range(len(source)))  # type: ignore[arg-type]
    if isinstance(source, str) or not isinstance(source, Iterable):
        raise InputError(
            f"patches cannot be a {type(source).__name__}; pass a tensor, array, list or "
            "Dataset (mlgen.read_patches reads files)"
        )
    return source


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


def resize(pixels: Tensor, size: Size) -> Tensor:
    """Resize (n, C, H, W) patches with anti-aliasing, in a dtype that holds their values."""
    if pixels.shape[2:] == size:
        return pixels
    wide = pixels.dtype in (torch.float64, torch.int32, torch.int64)
    parts = []
    for batch in pixels.split(max(1, 2**22 // pixels[0].numel())):
        corner = batch[:, :1, :1, :1].double()  # resizing around it keeps a flat patch exactly flat
        resized = (
            interpolate(batch.double() - corner, size, mode="bilinear", antialias=True) + corner
        )
        parts.append(resized if wide else resized.float())
    return torch.cat(parts)
