"""The images that false alarms are learned from, cut down to a budget."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from mlgen.templates.backgrounds.neutral import neutral_scenes
from mlgen.templates.backgrounds.photographic import Clutter, Natural
from mlgen.templates.backgrounds.photographs import photographs_for
from mlgen.templates.backgrounds.simple import Background
from mlgen.templates.fitting.detectors.reading import Annotated
from mlgen.templates.scanning.calibration import MAX_PHOTOGRAPHS
from mlgen.templates.scanning.layers import as_image

FOLDS = 4
LEAST_PIECE = 5  # times a thing's size
PIECES = 4  # that an image's share of the budget is spent on


@dataclass(frozen=True)
class Scene:
    """An image, or a piece of one with a rim that belongs to its neighbours."""

    name: str
    image: Tensor
    corners: Tensor  # (n, 4) of all the whole image's boxes, from this piece's corner
    kinds: Tensor
    core: Tensor  # (4,) without the rim
    weight: float  # how many pieces it stands for
    fold: int


def scenes_of(
    own: Annotated, size: float, allowed: float, fold: int | None, generator: torch.Generator
) -> tuple[list[Scene], Tensor]:
    """About ``allowed`` pixels of an image whose things are of this ``size``, and each box's fold.

    Without a ``fold`` it is the only image, and is divided between the folds.
    """
    height, width = own.image.shape[1:]
    centres = (own.corners[:, :2] + own.corners[:, 2:]) / 2
    side = math.inf if height * width <= allowed else math.sqrt(allowed / PIECES)
    side = min(side, max(height, width) / 2) if fold is None else max(side, LEAST_PIECE * size)
    across, down = (
        torch.linspace(0, n, max(1, round(n / side)) + 1).round() for n in (width, height)
    )
    cores = torch.tensor(
        [[x0, y0, x1, y1] for y0, y1 in pairwise(down) for x0, x1 in pairwise(across)]
    )
    homes = (
        (centres[:, None] - centres[:, None].clamp(cores[:, :2], cores[:, 2:] - 1e-3))
        .norm(dim=2)
        .argmin(1)
    )
    order = torch.randperm(len(cores), generator=generator)
    boxed, empty = (order[torch.isin(order, homes) == wanted] for wanted in (True, False))
    folds = (
        torch.cat([boxed, empty]).argsort() % FOLDS
        if fold is None
        else torch.full_like(order, fold)
    )
    count = max(2, round(len(cores) * allowed / (height * width)))
    n_boxed = min(len(boxed), max(count - len(empty), math.ceil(0.7 * count), 1))
    scenes = []
    for pieces, taken in ((boxed, n_boxed), (empty, max(1, count - n_boxed))):
        for index in pieces[:taken].tolist():
            left, top = corner = (cores[index, :2] - size).clamp(min=0).long()
            right, bottom = (cores[index, 2:] + size).long()
            shift, weight = corner.repeat(2), len(pieces) / min(taken, len(pieces))
            image = own.image[:, top:bottom, left:right].clone()
            scenes.append(
                Scene(
                    own.name,
                    image,
                    own.corners - shift,
                    own.kinds,
                    cores[index] - shift,
                    weight,
                    int(folds[index]),
                )
            )
    return scenes, folds[homes]


def backgrounds_of(
    background: Background | None, channels: int, are_needed: bool, generator: torch.Generator
) -> Iterator[Annotated]:
    """Images without the thing: the background's, or if there are no others, neutral ones."""
    images: Any = []
    if background is not None and background.source is not None:
        images = photographs_for(background.source, channels)
    elif are_needed and background is not None and not isinstance(background, Natural | Clutter):
        images = background.sample(2 * FOLDS, (channels, 256, 256), generator).patches
    elif are_needed:
        images = neutral_scenes(channels)
    for index in torch.randperm(len(images), generator=generator)[:MAX_PHOTOGRAPHS].tolist():
        image = as_image(images[index], name := f"background {index}", channels)
        yield Annotated(name, image, torch.zeros(0, 4), torch.zeros(0, dtype=torch.long))
