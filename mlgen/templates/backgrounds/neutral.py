"""Scenes that hold nothing which anyone looks for, for when the user has none of their own."""

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFilter
from torch import Tensor

from mlgen.core.images.forms import Reader
from mlgen.core.seeds import Stream, seeded_numpy

TEXTURES = ("brick", "grass", "gravel")
N_HEAPS, SIDE, SHARDS = 9, 384, 1500


def neutral_scenes(channels: int) -> list[Tensor]:
    """(C, H, W) levels from 0 to 255: scikit-image's textures, and heaps of random shards."""
    from skimage import data

    random = seeded_numpy(0, Stream.CALIBRATION)
    textures = [getattr(data, name)()[:SIDE, :SIDE].astype(np.float32) for name in TEXTURES]
    planes = [
        texture[None].repeat(3, 0) * random.uniform(0.7, 1, (3, 1, 1)) for texture in textures
    ]
    for index in range(N_HEAPS):
        grain = textures[index % len(textures)] - textures[index % len(textures)].mean()
        planes.append(_heap(random) + random.uniform(0, 0.4) * grain)
    scenes = torch.from_numpy(np.stack(planes).clip(0, 255)).float()
    if channels not in (1, 3):
        return list(torch.stack([scenes[:, c % 3].roll(c // 3, 0) for c in range(channels)], 1))
    return list(Reader(channels).converted(scenes))


def _heap(random: np.random.Generator) -> np.ndarray:
    """Triangles that hide each other. Their sizes follow a power law, as in photographs."""
    draw = ImageDraw.Draw(image := Image.new("RGB", (2 * SIDE, 2 * SIDE), "grey"))
    vividness, sizes = random.uniform(5, 60), 10 / random.uniform(0.0005, 1, SHARDS) ** 0.5
    for size in sorted([*sizes, *[SIDE] * 12], reverse=True):
        corners = random.uniform(0, 2 * SIDE, 2) + random.normal(0, size, (3, 2))
        colour = (random.uniform(20, 235) + random.normal(0, vividness, 3)).clip(0, 255)
        draw.polygon(corners.ravel().tolist(), tuple(colour.astype(int).tolist()))
    blurred = image.filter(ImageFilter.GaussianBlur(random.uniform(0, 3))).reduce(2)
    return np.asarray(blurred, np.float32).transpose(2, 0, 1) + random.normal(0, 2, (1, SIDE, SIDE))
