"""What a scan finds."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from PIL import Image, ImageDraw
from torch import Tensor

from mlgen.core.boxes import DEFAULT_LABEL
from mlgen.core.errors import InputError
from mlgen.core.images.pictures import as_picture, encoded
from mlgen.templates.scanning.views import View

MAX_DRAWN = 5000
COLOURS = ("lime", "cyan", "yellow", "magenta", "deepskyblue", "white")


def _is_plain(image: Tensor) -> bool:
    low, high = image.aminmax()
    return bool(low >= 0 and high <= 1)


class Preview(NamedTuple):
    """An image, kept small for drawing on."""

    jpeg: bytes
    zoom: float

    @classmethod
    def of(cls, image: Tensor, side: int) -> "Preview":
        """From ``as_image``, with at most ``side`` pixels along a side."""
        zoom = min(1.0, side / max(image.shape[1:]))
        shown = image if len(image) in (1, 3) else image.mean(0, keepdim=True)
        if zoom < 1:
            shown = View.of(
                shown if _is_plain(shown) else shown.clamp(0, 1).nan_to_num_(0), (zoom, zoom)
            ).pixels
        return cls(encoded(as_picture(shown, missing=0), "jpeg", quality=90), zoom)


@dataclass(frozen=True)
class Detections:
    """One image's boxes, best first. Each tensor is (n,), and on the CPU.

    ``x`` and ``y`` give the centre, with (0, 0) at the centre of the top left pixel. ``width`` and
    ``height`` are those of the box before it is turned.
    """

    log_ratio: Tensor
    template: Tensor
    scale: Tensor
    rotation: Tensor
    x: Tensor
    y: Tensor
    width: Tensor
    height: Tensor
    correlation: Tensor
    mirrored: Tensor
    label: Tensor  # an index into ``labels``
    upright: Tensor  # (n, 4) left, top, right and bottom as an annotator would draw them
    labels: Sequence[str] = (DEFAULT_LABEL,)
    nearest: "Detections | None" = None  # if there is no box, the one that came nearest
    preview: Preview | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.log_ratio)

    def __getitem__(self, rows: Tensor | slice) -> "Detections":
        own: Any = {k: v[rows] for k, v in vars(self).items() if isinstance(v, Tensor)}
        return replace(self, **own)

    @property
    def boxes(self) -> Tensor:
        """(n, 4) unturned, as torchvision's left, top, right, bottom, from the image's corner."""
        centres = torch.stack([self.x, self.y], 1) + 0.5
        halves = torch.stack([self.width, self.height], 1) / 2
        return torch.cat([centres - halves, centres + halves], 1)

    @property
    def corners(self) -> Tensor:
        """(n, 4, 2) of the turned boxes, in the coordinates of ``x`` and ``y``."""
        cos, sin = self.rotation.deg2rad().cos()[:, None], self.rotation.deg2rad().sin()[:, None]
        across = self.width[:, None] * self.x.new_tensor([-0.5, 0.5, 0.5, -0.5])
        down = self.height[:, None] * self.x.new_tensor([-0.5, -0.5, 0.5, 0.5])
        x = self.x[:, None] + cos * across + sin * down
        y = self.y[:, None] - sin * across + cos * down
        return torch.stack([x, y], 2)

    def picture(self) -> Image.Image:
        """The boxes over their image, with their log ratios. A near miss is drawn in red."""
        if self.preview is None:
            raise InputError("these detections have no image; take them from a model's detect")
        picture = Image.open(io.BytesIO(self.preview.jpeg)).convert("RGB")
        shown, draw = (self.nearest or self)[:MAX_DRAWN], ImageDraw.Draw(picture)
        corners = (self.preview.zoom * (shown.corners + 0.5) - 0.5).flatten(1).tolist()
        for box, score, kind in zip(
            corners, shown.log_ratio.tolist(), shown.label.tolist(), strict=True
        ):
            colour = "red" if self.nearest else COLOURS[kind % len(COLOURS)]
            name = "nearest " if self.nearest else f"{self.labels[kind]} " * (len(self.labels) > 1)
            draw.line(box + box[:2], colour, 1 + max(picture.size) // 600)
            draw.text((min(box[::2]) + 3, min(box[1::2]) + 1), f"{name}{score:.0f}", colour)
        return picture

    def _repr_png_(self) -> bytes | None:
        return None if self.preview is None else encoded(self.picture())
