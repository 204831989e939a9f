"""The user's images and boxes, or crops, as examples of numbered classes."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import pad

from mlgen.core.boxes import DEFAULT_LABEL, Boxes, NameIndex
from mlgen.core.errors import InputError
from mlgen.core.images.colour import alpha_of
from mlgen.core.images.forms import BANDS, Reader
from mlgen.core.images.patches import Patches
from mlgen.core.images.resizing import resize
from mlgen.core.images.storage import as_tensor
from mlgen.templates.backgrounds.photographs import as_photographs
from mlgen.templates.scanning.layers import as_image

MAX_IMAGES = 64  # with boxes; of more, so many are taken from across the set
MAX_CROPS = 400  # of a class
FEW_CROPS = 3
LEAST_SIDE = 2  # pixels


@dataclass(frozen=True)
class Annotated:
    """One image, from ``as_image``. A crop is an image with one box that fills it."""

    name: str
    image: Tensor
    corners: Tensor  # (n, 4)
    kinds: Tensor  # (n,)
    alpha: Tensor | None = None  # (1, H, W), for a crop


class Annotations:
    """Iterating reads one image at a time.

    Attributes:
        are_crops: whether there were no boxes.
        are_copies: whether each class has so few distinct crops that near copies must be wanted.
        sides: (n, 2) every box's width and height, with its class in ``kinds``.
    """

    def __init__(
        self, images: Any, boxes: Any, labels: Sequence[str] | None, channels: int | None
    ) -> None:
        self.source: Any = Reader(channels or 3).adapted(as_photographs(images))
        self.names = list(getattr(self.source, "names", map(str, range(len(self.source)))))
        self.are_crops, labels = boxes is None, labels and list(map(str, labels))
        self.are_copies = False
        if self.are_crops:
            self._warn_of_annotations()
            self.boxes = self._of_crops(labels)
        else:
            self.boxes = boxes if isinstance(boxes, Boxes) else self._of_arrays(boxes)
        known = sorted(set(self.boxes.labels))
        self.labels = list(dict.fromkeys(labels or known))
        if not known or (unknown := set(self.labels) - set(known)):
            found = (
                f"`labels` has {min(unknown)}, but the examples are of {', '.join(known)}"
                if known
                else "there are no examples"
            )
            raise InputError(f"{found}; check the `patches` and the `boxes`")
        numbers = {label: number for number, label in enumerate(self.labels)}
        self.all_kinds = torch.tensor([numbers.get(label, -1) for label in self.boxes.labels])
        corners = self.boxes.corners
        self.all_kinds[(corners[:, 2:] - corners[:, :2]).amin(1) < LEAST_SIDE] = -1
        self.rows = self._chosen(self.boxes.by_image(self.names))
        used = [row for _, rows in self.rows.values() for row in rows if self.all_kinds[row] >= 0]
        self.sides, self.kinds = (
            (corners[used, 2:] - corners[used, :2]).float(),
            self.all_kinds[used],
        )
        if len(self.kinds.unique()) < len(self.labels):
            raise InputError(
                f"a class has no example of {LEAST_SIDE} pixels or more; give `boxes` in pixels"
            )
        self.channels = channels or max(
            map(self._channels, list(self.rows)[:: 1 + len(self.rows) // 16])
        )

    def __iter__(self) -> Iterator[Annotated]:
        for index, (name, rows) in self.rows.items():
            image = as_image(self.source[index], self.names[index], self.channels)
            kinds, corners = self.all_kinds[rows], self.boxes.corners[rows].float()
            alpha = None
            if self.are_crops:  # at the size that it was saved with
                size = corners[0, 2:].flip(0).long().tolist()
                image, alpha = (
                    resize(each[None], size)[0] for each in (image, self._alpha(index, image))
                )
            else:
                self.boxes.check_size(name, rows, image.shape[1:])
            yield Annotated(self.names[index], image, corners[kinds >= 0], kinds[kinds >= 0], alpha)

    def _chosen(self, rows: dict[int, tuple[str, list[int]]]) -> dict[int, tuple[str, list[int]]]:
        """Images from across the set, for each class."""
        most = MAX_CROPS if self.are_crops else max(8, MAX_IMAGES // len(self.labels))
        holders: dict[int, list[int]] = defaultdict(list)
        for index, (_, own) in rows.items():
            for kind in set(self.all_kinds[own].tolist()) - {-1} or {-1}:
                holders[kind].append(index)
        if self.are_crops:  # those of other labels
            holders.pop(-1, None)
        chosen = {index for own in holders.values() for index in own[:: -(-len(own) // most)]}
        return {index: rows[index] for index in sorted(chosen)}

    def _warn_of_annotations(self) -> None:
        index = NameIndex(self.names)
        for name in getattr(self.source, "passed_over", ()):
            if name.endswith((".xml", ".json", ".txt")) and (index.find(name) or "annot" in name):
                warnings.warn(
                    f"the images are taken for crops; if {name} has boxes, give them as `boxes`",
                    stacklevel=2,
                )
                return

    def _of_crops(self, labels: Sequence[str] | None) -> Boxes:
        folders = [name.partition("/")[0] if labels else DEFAULT_LABEL for name in self.names]
        counts, seen, chosen = Counter(folders), Counter[str](), []
        for index, folder in enumerate(folders):
            if seen[folder] % -(-counts[folder] // MAX_CROPS) == 0:
                chosen.append(index)
            seen[folder] += 1
        saved, kept, sizes = (
            self.source.saved_sizes() if isinstance(self.source, Patches) else None,
            [],
            [],
        )
        distinct: dict[str, set[int]] = defaultdict(set)
        for index in chosen:
            pixels = self._pixels(index)
            if pixels.numel() and pixels.amax() != pixels.amin():
                kept.append(index)
                distinct[folders[index]].add(hash(pixels.cpu().double().numpy().tobytes()))
                sizes.append(list(pixels.shape[1:]) if saved is None else saved[index].tolist())
        self.are_copies = all(len(own) <= FEW_CROPS for own in distinct.values())
        corners = pad(torch.tensor(sizes, dtype=torch.float64).view(-1, 2).flip(1), (2, 0))
        names = [self.names[index] for index in kept]
        return Boxes(names, [folders[index] for index in kept], corners, dict.fromkeys(names))

    def _of_arrays(self, boxes: Any) -> Boxes:
        try:
            tables = [torch.as_tensor(each, dtype=torch.float64).view(-1, 4) for each in boxes]
            names = [name for name, own in zip(self.names, tables, strict=True) for _ in own]
        except (TypeError, ValueError, RuntimeError):
            raise InputError(
                "`boxes` must come from read_boxes, or be an (n, 4) table for each image"
            ) from None
        return Boxes(
            names, [DEFAULT_LABEL] * len(names), torch.cat(tables), dict.fromkeys(self.names)
        )

    def _pixels(self, index: int) -> Tensor:
        return Reader(None).item(self.source[index], self.names[index])[0]

    def _channels(self, index: int) -> int:
        pixels = self._pixels(index)
        if len(pixels) not in BANDS:
            return len(pixels)
        return 1 if (pixels[:3] == pixels[:1]).all() else 3

    def _alpha(self, index: int, image: Tensor) -> Tensor:
        if hasattr(self.source, "alpha"):
            alpha = self.source.alpha(index)
        else:
            alpha = alpha_of(item) if isinstance(item := self.source[index], Image.Image) else None
        return torch.ones_like(image[:1]) if alpha is None else as_tensor(alpha) / 255
