"""Images for people to look at, as PIL images."""

import io
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from PIL import Image, ImageDraw
from torch import Tensor

from mlgen.core.images.ranges import stretch

GRID_PIXELS, GAP, LINE_PIXELS = 1028, 4, 16


def as_picture(image: Tensor, missing: float = 0.5) -> Image.Image:
    """From (C, H, W) values between 0 and 1. Channels other than grey or RGB stand side by side."""
    scaled = image.detach().cpu().nan_to_num(missing).clamp_(0, 1).mul_(255).round_()
    levels = scaled.numpy().astype("uint8")
    if len(image) == 3:
        return Image.merge("RGB", list(map(Image.fromarray, levels)))
    return Image.fromarray(levels.swapaxes(0, 1).reshape(image.shape[1], -1))


def image_grid(
    images: Tensor | Sequence[Tensor],
    captions: Sequence[str] = (),
    columns: int = 8,
    fixed: bool = False,
) -> Image.Image:
    """(C, h, w) images at one scale, each stretched from black to white, over their captions.

    Many images get more ``columns``, unless those are ``fixed``.
    """
    tiles = [as_picture(stretch(image.detach().double())) for image in images]
    width, height = (max(sides) for sides in zip(*(tile.size for tile in tiles), strict=True))
    if not fixed:
        columns = max(columns * images[0].shape[2] // tiles[0].width, math.isqrt(len(tiles)))
    right = max(4 * GAP, (GRID_PIXELS - GAP) // max(columns, 8 * fixed))
    zoom, lines = (right - GAP) / max(width, height), captions[0].count("\n") + 1 if captions else 0
    down = math.ceil(zoom * height) + GAP + LINE_PIXELS * lines
    size = (min(columns, len(tiles)) * right + GAP, math.ceil(len(tiles) / columns) * down + GAP)
    draw = ImageDraw.Draw(grid := Image.new(tiles[0].mode, size, "white"))
    for index, tile in enumerate(tiles):
        x, y = GAP + index % columns * right, GAP + index // columns * down
        shown = tile.resize([math.ceil(zoom * side) for side in tile.size], Image.Resampling.BOX)
        grid.paste(shown, (x, y))
        draw.text(
            (x, y + zoom * height), "".join(captions[index : index + 1]), "black", font_size=13
        )
    return grid


def encoded(picture: Any, kind: str = "png", **options: Any) -> bytes:
    """The bytes of a PIL image, or of a matplotlib figure."""
    save = picture.save if isinstance(picture, Image.Image) else partial(picture.savefig, dpi=100)
    save(buffer := io.BytesIO(), format=kind, **options)
    return buffer.getvalue()
