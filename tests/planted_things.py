"""Scenes with things at known boxes."""

import numpy as np
import torch
from PIL import Image, ImageDraw
from skimage import data

import mlgen

ARROW = [(15, 70), (85, 10), (85, 45), (150, 45), (150, 150), (110, 150), (110, 95), (85, 130)]


def tensors(found):
    return {key: value for key, value in vars(found).items() if isinstance(value, torch.Tensor)}


def thing(kind="arrow", colour=(210, 40, 40), side=40):
    draw = ImageDraw.Draw(image := Image.new("RGBA", (160, 160)))
    if kind == "arrow":
        draw.polygon(ARROW, colour)
        draw.ellipse([60, 55, 90, 85], "white")
    elif kind == "ring":
        draw.ellipse([8, 8, 152, 152], outline=(40, 60, 220), width=30)
    else:
        draw.rectangle([4, 62, 156, 98], (250, 230, 60))
        draw.rectangle([14, 70, 54, 90], "black")
    return image.resize((side, side), Image.LANCZOS)


def scenes(seed, count, kinds=("arrow",), turned=False):
    """Images of 180x240 with six things each, and their boxes. Images are named by number."""
    rng, images, rows = np.random.default_rng(seed), [], []
    for index in range(count):
        top, left = rng.integers(0, 250, 2)
        image = Image.fromarray(data.gravel()[top : top + 180, left : left + 240] // 2 + 50)
        image = image.convert("RGB")
        for place in range(6):
            kind, side = kinds[place % len(kinds)], int(rng.integers(40, 54))
            own = thing(kind, side=side).rotate(turned * rng.uniform(0, 360), Image.BICUBIC, True)
            x, y = np.array([place % 3 * 80, place // 3 * 90]) + rng.integers(0, 10, 2)
            image.paste(own, (int(x), int(y)), own)
            box = own.getchannel("A").point(lambda alpha: 255 * (alpha > 127)).getbbox()
            rows.append((str(index), kind, np.add(box, [x, y, x, y])))
        images.append(np.array(image))
    names, labels, corners = zip(*rows, strict=True)
    corners = torch.tensor(np.stack(corners)).double()
    return images, mlgen.Boxes(names, labels, corners, dict.fromkeys(names))
