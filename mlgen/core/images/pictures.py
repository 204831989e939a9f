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
GAP, CAPTION_PIXELS = 4, 18


def as_picture(image: Tensor) -> Image.Image:
    """From (C, H, W) values between 0 and 1. Channels other than grey or RGB stand side by side."""
    levels = (255 * image.detach().cpu().nan_to_num(0.5).clamp(0, 1)).round().byte()
    is_rgb = len(image) == 3
    return Image.fromarray(
        (levels.movedim(0, 2) if is_rgb else levels.movedim(0, 1).flatten(1)).numpy()
    )


def image_grid(images: Tensor, captions: Sequence[str] = (), columns: int = 8) -> Image.Image:
    """(n, C, h, w) images, enlarged, and each stretched from black to white."""
    tiles = list(map(as_picture, stretch(images.float())))
    columns = min(
        len(tiles), max(columns * images.shape[3] // tiles[0].width, math.isqrt(len(tiles)))
    )
    zoom = max(
        1, min(TILE_PIXELS // max(images.shape[2:]), MAX_GRID_PIXELS // columns // tiles[0].width)
    )
    width, height = (zoom * side for side in tiles[0].size)
    right, down = (
        max(width, 56 * bool(captions)) + GAP,
        height + GAP + CAPTION_PIXELS * bool(captions),
    )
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
