"""The forms in which users hold images: arrays, PIL images, lists, datasets and loaders."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from mlgen.core.errors import InputError
from mlgen.core.images.colour import grey_of_bands, pixels_of
from mlgen.core.images.storage import Stack, as_stack, as_tensor, batches

BANDS = (1, 3, 4)  # grey, RGB, and RGB with one more
MOST_BANDS_LAST = 16  # that an array with no two equal sides is taken to end in
Array = Tensor | np.ndarray


@dataclass(frozen=True)
class Reader:
    """Turns any of them into (n, C, H, W) stacks.

    Args:
        channels: that the model takes. For 1, colour becomes grey, and for 3, grey becomes
            colour. With None they are kept, however many there are.
        narrowest: the least width of a patch. A last axis that is shorter holds bands.
    """

    channels: int | None = 1
    narrowest: int = max(BANDS) + 1

    def adapted(self, source: Any) -> Any:
        """Files that were opened in grey are opened again for a model that takes colour."""
        wants_colour = self.channels not in (1, None) and getattr(source, "in_colour", None)
        return source.in_colour() if wants_colour else source

    def stacks(self, source: Any) -> Iterator[Stack]:
        """One for an array, and one for each item or batch of anything else."""
        if isinstance(source := self.adapted(source), Array):
            yield self.stack(source)
        elif isinstance(source, Image.Image):
            if source.format != "MPO" and getattr(source, "n_frames", 1) > 1:
                raise InputError("this image has several frames; read it with mlgen.read_patches")
            yield self.item(source, "the image")
        elif isinstance(source, DataLoader):
            for number, batch in enumerate(source):
                yield from self._loaded(batch, source, f"batch {number}")
        else:
            names = (f"image {index}" for index in itertools.count())
            yield from map(self.item, _items_of(source), names)

    def each_image(self, source: Any) -> Iterator[Tensor]:
        """Each (1, C, H, W) image in turn, so that only one is in memory."""
        return (image for stack in self.stacks(source) for image in batches(stack, 1))

    def stack(self, array: Array, name: str = "the array") -> Stack:
        """From a stack, or from one image."""
        single = array.ndim == 2 or (array.ndim == 3 and self._is_one_image(array.shape))
        arranged = self._channels_first(array[None] if single else array, name)
        return as_stack(arranged, self.converted)

    def item(self, item: Any, name: str) -> Tensor:
        """From one image, or a batch with a channel axis. A tuple stands for its first element."""
        item = item[0] if isinstance(item, tuple) else item
        if isinstance(item, Image.Image):
            is_raw = self.channels in (2, 4) and len(item.getbands()) == self.channels
            item = np.asarray(item) if is_raw else pixels_of(item, self.channels != 1)
        array = item if isinstance(item, Array) else np.asarray(item)
        if array.ndim not in (2, 3, 4):
            found = f"has shape {tuple(array.shape)}" if array.ndim else "is no array"
            raise InputError(f"{name} {found}; pass (H, W), (C, H, W), (H, W, C) or a PIL image")
        arranged = self._channels_first(array if array.ndim == 4 else array[None], name)
        # A copy, as the item may be a view that keeps a whole photograph alive, or a reused buffer.
        return self.converted(arranged).clone()

    def _loaded(self, batch: Any, loader: DataLoader, name: str) -> Iterator[Tensor]:
        is_item = loader.batch_sampler is None
        # torch's own collation turns an (image, label) tuple into a list.
        pairs = tuple | list if is_item or loader.collate_fn is default_collate else tuple
        images = batch[0] if isinstance(batch, pairs) else batch
        if isinstance(images, list | tuple):
            yield from (self.item(image, f"an image of {name}") for image in images)
        elif isinstance(images, Array) and images.ndim == 3 and not is_item:
            yield self.item(images[:, None], name)
        else:
            yield self.item(images, name)

    def _is_one_image(self, shape: tuple[int, ...]) -> bool:
        if self.channels != 1 and self.channels in (shape[0], shape[2]):
            return True
        return shape[2] in BANDS and shape[2] < self.narrowest and shape[1] > max(BANDS)

    def _channels_first(self, array: Array, name: str) -> Array:
        if array.ndim == 3:
            return array[:, None]
        if array.ndim != 4:
            raise InputError(
                f"{name} has shape {tuple(array.shape)}; give (H, W), (H, W, C), (N, H, W), "
                "(N, C, H, W) or (N, H, W, C)"
            )
        first, middle, last = array.shape[1:]
        if self.channels == first:
            return array
        if self.channels == 1 and first in BANDS and last in BANDS[1:]:
            raise InputError(
                f"{name} has shape {tuple(array.shape)}, either end of which could be the "
                "channels; make it grey"
            )
        if self.channels is None:
            is_fewest = last < first and last <= MOST_BANDS_LAST
            is_last = middle != last and (is_fewest or first == middle > max(BANDS))
        else:
            is_last = last == self.channels or (last in BANDS and first not in BANDS)
        return array.swapaxes(1, 3).swapaxes(2, 3) if is_last else array

    def converts(self, channels: int) -> bool:
        return self.channels in (1, 3) and channels in BANDS and channels != self.channels

    def converted(self, rows: Array) -> Tensor:
        if not self.converts(rows.shape[1]):
            return as_tensor(rows)
        if self.channels == 1:
            return grey_of_bands(rows)[:, None]
        return as_tensor(rows)[:, :3].expand(-1, 3, -1, -1)

    def image(self, item: Any, name: str) -> Tensor:
        """(C, H, W), from one whole image in any form."""
        stack = self.item(item, name)
        if stack.shape[:2] != (1, self.channels) or not stack.numel():
            wanted = "grey or RGB" if self.channels in (1, 3) else f"{self.channels}-channel"
            raise InputError(f"{name} has shape {tuple(stack.shape[1:])}; pass one {wanted} image")
        return stack[0]


def _items_of(source: Any) -> Iterable[Any]:
    if isinstance(source, Dataset) and not isinstance(source, IterableDataset):
        # Iterating would wait for an IndexError, which not every dataset raises.
        return (source[index] for index in range(len(source)))  # type: ignore[arg-type]
    if isinstance(source, str) or not isinstance(source, Iterable):
        raise InputError(
            f"images cannot be a {type(source).__name__}; pass a tensor, array, PIL image, list, "
            "Dataset or DataLoader (mlgen.read_patches reads files)"
        )
    return source
