"""The lower-case alphabet, rendered in the DejaVu fonts that matplotlib ships."""

import string
from importlib.resources import files

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from mlgen.core.errors import InputError
from mlgen.core.seeds import seeded_numpy

LETTERS = string.ascii_lowercase
FONT_SHARE = 0.75  # the font's size, as a share of the image's side
OVERSAMPLING = 4
MAX_SIDE = 512
# The largest jitter either way: shift as a share of the side (8 px of 64), degrees, and scale.
JITTER = (0.125, 5.0, 0.05)


def render_letters(
    font: str = "DejaVuSans", side: int = 64, jitter_seed: int | None = None
) -> Tensor:
    """(26, side, side) uint8, black on white; centred, unless a seed jitters them."""
    folder = files("matplotlib") / "mpl-data" / "fonts" / "ttf"
    stems = (file.name.removesuffix(".ttf") for file in folder.iterdir())
    known = sorted(name for name in stems if name.startswith("DejaVu") and "Display" not in name)
    if font not in known:
        raise InputError(f"study.font={font}: choose from {', '.join(known)}")
    if not 16 <= side <= MAX_SIDE:
        raise InputError(f"letters of {side} px: give a data.size from 16 to {MAX_SIDE}")
    jitter = np.zeros((len(LETTERS), 4))
    if jitter_seed is not None:
        jitter = seeded_numpy(jitter_seed).uniform(-1, 1, jitter.shape)
    large, images = side * OVERSAMPLING, []
    for letter, (x, y, turn, grow) in zip(LETTERS, jitter, strict=True):
        size = FONT_SHARE * large * (1 + JITTER[2] * grow)
        face = ImageFont.truetype(str(folder / f"{font}.ttf"), size)
        left, top, right, bottom = face.getbbox(letter)
        image = Image.new("L", (large, large), 255)
        corner = (large - left - right) / 2, (large - top - bottom) / 2
        ImageDraw.Draw(image).text(corner, letter, 0, face)
        shift = (JITTER[0] * large * x, JITTER[0] * large * y)
        bilinear = Image.Resampling.BILINEAR
        image = image.rotate(JITTER[1] * turn, bilinear, translate=shift, fillcolor=255)
        images.append(np.asarray(image.reduce(OVERSAMPLING)))
    return torch.from_numpy(np.stack(images))
