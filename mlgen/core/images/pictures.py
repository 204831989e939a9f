"""Images for people to look at, as PIL images."""

import io
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from PIL import Image, ImageDraw
from torch import Tensor

from mlgen.core.images.ranges import stretch

TILE_PIXELS, MAX_GRID_PIXELS = 96, 2048
GAP, CAPTION_WIDTH, CAPTION_HEIGHT = 4, 56, 18


def as_picture(image: Tensor) -> Image.Image:
    """From (C, H, W) values between 0 and 1. Channels other than grey or RGB stand side by side."""
    levels = (255 * image.detach().cpu().nan_to_num(0.5).clamp(0, 1)).round().byte()
    shown = levels.movedim(0, 2) if len(image) == 3 else levels.movedim(0, 1).flatten(1)
    return Image.fromarray(shown.numpy())


def image_grid(images: Tensor, captions: Sequence[str] = (), columns: int = 8) -> Image.Image:
    """(n, C, h, w) images, enlarged, and each stretched from black to white."""
    tiles = list(map(as_picture, stretch(images.float())))
    columns = max(columns * images.shape[3] // tiles[0].width, math.isqrt(len(tiles)))
    columns = min(columns, len(tiles))
    zoom = min(TILE_PIXELS // max(images.shape[2:]), MAX_GRID_PIXELS // columns // tiles[0].width)
    width, height = (max(1, zoom) * side for side in tiles[0].size)
    right = max(width, CAPTION_WIDTH * bool(captions)) + GAP
    down = height + GAP + CAPTION_HEIGHT * bool(captions)
    size = (columns * right + GAP, math.ceil(len(tiles) / columns) * down + GAP)
    draw = ImageDraw.Draw(grid := Image.new(tiles[0].mode, size, "white"))
    for index, tile in enumerate(tiles):
        x, y = GAP + index % columns * right, GAP + index // columns * down
        grid.paste(tile.resize((width, height), Image.Resampling.NEAREST), (x, y))
        if captions:
            draw.text((x, y + height + 1), captions[index], "black", font_size=13)
    return grid


def encoded(picture: Any, kind: str = "png", **options: Any) -> bytes:
    """The bytes of a PIL image, or of a matplotlib figure."""
    save = picture.save if isinstance(picture, Image.Image) else partial(picture.savefig, dpi=100)
    save(buffer := io.BytesIO(), format=kind, **options)
    return buffer.getvalue()
