"""The examples, drawn anew at any pose. They are warped as images, before the front end."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate

from mlgen.core.images.affine import affine_grid, cut
from mlgen.core.images.ranges import IMAGE
from mlgen.core.images.resizing import resize
from mlgen.templates.fitting.detectors.framing import Framing
from mlgen.templates.fitting.detectors.reading import Annotated
from mlgen.templates.fitting.detectors.scenes import Scene
from mlgen.templates.fitting.detectors.symmetries import pose_matrices
from mlgen.templates.front_ends.extractor import Extractor
from mlgen.templates.front_ends.projection import LEAST_STRIDE
from mlgen.templates.scanning.features import ScanFeatures
from mlgen.templates.scanning.head import diagonals

SHIFT = 0.6  # cells
LOOSE_SHIFT, LOOSE_SCALE = 0.15, 0.55  # of a thing's size, and octaves
ASPECT, TILT, TONE = 0.15, 6.0, 0.4  # octaves, degrees, and octaves of contrast and saturation
COPY_VARIETY = 0.3  # the share of those that near copies have
CUT_SHARE, CUT_DEPTH = 0.15, 0.3  # of the crops that an image's edge cuts, and of their sides


@dataclass(frozen=True)
class Example:
    """A box's surroundings, at about the resolution that the templates see."""

    pixels: Tensor  # (1, C, H, W); a crop has its opacity as one more channel
    extent: Tensor  # (2,) the width and height of those, in a view
    centre: Tensor  # (2,) of the box within them
    sides: Tensor  # (2,) of the box
    kind: int
    fold: int
    slant: float = 0.0  # with the squared sides, the moments of the ellipse that the box bounds

    @classmethod
    def of(cls, own: Annotated, row: int, fold: int, size: float, reach: float) -> "Example":
        """``reach`` is how far from the centre a drawing can read, in a view."""
        box, pixels = own.corners[row], own.image[None]
        centre, sides = (box[:2] + box[2:]) / 2, box[2:] - box[:2]
        zoom = size / float(diagonals(sides))
        if own.alpha is None:
            left, top = corner = (centre - reach / zoom).clamp(min=0).long()
            right, bottom = (centre + reach / zoom + 1).long()
            pixels, centre = pixels[..., top:bottom, left:right], centre - corner
        else:
            pixels = torch.cat([pixels, own.alpha[None]], 1)
        extent = zoom * torch.tensor(pixels.shape[:1:-1])
        shrunk = [max(1, round(side * min(1, 1.1 * zoom))) for side in pixels.shape[2:]]
        pixels = resize(pixels.nan_to_num(0.5).clamp(0, 1), shrunk, dtype=torch.float32)
        return cls(pixels, extent, zoom * centre, zoom * sides, int(own.kinds[row]), fold)


class Drawn(NamedTuple):
    maps: Tensor  # (n, C, h, w) windows
    images: Tensor  # their pixels
    shifts: Tensor  # (n, 2) of the box from the window's centre
    sides: Tensor  # (n, 2) of the upright box
    folds: Tensor


@dataclass
class Studio:
    """Draws examples, and random windows of the scenes."""

    framing: Framing
    extractor: Extractor
    scenes: Sequence[Scene]
    zoom: float  # of the scenes, at scale 1
    generator: torch.Generator

    def __post_init__(self) -> None:
        self.stride, self.window = self.extractor.stride, self.extractor.pixels(self.framing.cells)
        self.variety = COPY_VARIETY if self.framing.are_copies else 1.0
        self.context = context_pixels(self.extractor)
        self.height, self.width = (side + 2 * self.context for side in self.window)

    def draw(
        self, examples: Sequence[Example], poses: Tensor, varied: bool, loose: bool = False
    ) -> Drawn:
        """Example ``i % len(examples)`` at each pose. ``varied`` ones differ as real things do.

        ``loose`` ones are framed badly, as by a scan's windows at other scales and places.
        """
        n, which = len(poses), torch.arange(len(poses)) % len(examples)
        spread = float(varied)
        step = math.log2(self.framing.scales[1] / self.framing.scales[0])
        shift = LOOSE_SHIFT * self.framing.size if loose else SHIFT * self.stride
        shifts = spread * shift * self._even(n, 2)
        stretches = (LOOSE_SCALE if loose else 0.6 * step) * self._even(
            n, 1
        ) + self.variety * ASPECT * self._even(n, 1) * torch.tensor([1, -1])
        matrices = (spread * stretches).exp2()[..., None] * pose_matrices(
            poses, spread * self.variety * TILT * self._even(n)
        )
        offsets = affine_grid((self.height, self.width), torch.ones(1), torch.zeros(1))
        images, sides = (
            torch.empty(n, self.extractor.channels, self.height, self.width),
            torch.empty(n, 2),
        )
        for index, example in enumerate(examples[:n]):
            own = which == index
            points = (offsets - shifts[own, None, None]) @ matrices[own, None].inverse().mT
            images[own] = self._rendered(
                example, (points + example.centre) / example.extent * 2 - 1, varied
            )
            moments = example.sides.square().diag() + example.slant * (1 - torch.eye(2))
            sides[own] = (matrices[own] @ moments @ matrices[own].mT).diagonal(0, 1, 2).sqrt()
        images = torch.lerp(images, self._toned(images), self.variety) if varied else images
        folds = torch.tensor([example.fold for example in examples])[which]
        return Drawn(self.maps(images, varied), self.within(images), shifts, sides, folds)

    def icon(self, example: Example) -> Tensor:
        """(C + 1, h, w) a crop in the middle of a window, transparent around it."""
        offsets = affine_grid(self.window, torch.ones(1), torch.zeros(1))
        grid = 2 * offsets / example.extent
        icon = grid_sample(example.pixels, grid, "bilinear", "border", False)[0]
        icon[-1] *= (grid[0].abs() < 1).all(2)
        return icon

    def maps(self, images: Tensor, varied: bool = False) -> Tensor:
        """``varied`` ones are resampled from other sizes, as a scan's are."""
        rim, cells = self.context // self.stride, [side // self.stride for side in images.shape[2:]]
        features, parts = ScanFeatures(self.extractor), []
        for batch, growth in zip(images.split(25), cycle(self.framing.growths if varied else [1])):
            size = self.extractor.pixels([round(growth * side) for side in cells])
            maps = features.shared(resize(batch, size, dtype=torch.float32))
            maps = interpolate(maps, cells, mode="bilinear")
            parts.append((maps + features.own(batch) if features.has_own else maps).cpu())
        return torch.cat(parts)[..., rim : cells[0] - rim, rim : cells[1] - rim]

    def within(self, images: Tensor) -> Tensor:
        return cut(images, (self.context, self.context), self.window)

    def grounds(self, count: int) -> Tensor:
        """(count, C, H, W) random places in the scenes, at scale 1."""
        picked = torch.randint(len(self.scenes), (count,), generator=self.generator)
        parts = []
        for index, own in zip(*picked.unique(return_counts=True), strict=True):
            image = self.scenes[index].image
            size = [math.ceil(side / self.zoom) for side in (self.height, self.width)]
            room = (torch.tensor(image.shape[1:]) - torch.tensor(size)).clamp(min=0)
            for corner in (torch.rand(own, 2, generator=self.generator) * room).long().tolist():
                part = cut(image[None], corner, size, "replicate").nan_to_num(0.5).clamp(0, 1)
                parts.append(resize(part, (self.height, self.width), dtype=torch.float32))
        return torch.cat(parts)[torch.randperm(count, generator=self.generator)]

    def varied_grounds(self, count: int) -> Tensor:
        """Their maps. Were only the examples varied, that in itself would tell them apart."""
        return self.maps(self._toned(self.grounds(count)), varied=True)

    def _rendered(self, example: Example, grid: Tensor, varied: bool) -> Tensor:
        n, is_crop = len(grid), example.pixels.shape[1] > self.extractor.channels
        if is_crop and varied:  # a scan repeats an image's edge over what lies beyond it
            is_cut = self._even(n, 1, 1, 1).abs() < CUT_SHARE
            side = torch.randint(4, (n, 1, 1, 1), generator=self.generator) == torch.arange(4)
            bounds = torch.where(
                is_cut & side, 1 - 2 * CUT_DEPTH * self._even(n, 1, 1, 1).abs(), 99
            )
            grid = grid.clamp(-bounds[..., :2], bounds[..., 2:])
        images = grid_sample(
            example.pixels.expand(n, -1, -1, -1), grid, "bilinear", "border", False
        )
        if not is_crop:
            return images
        images, alpha = images[:, :-1], images[:, -1:]
        # What lies around a crop is unknown: its own edge, a plain colour, or anything.
        inside = (1 - ((grid.abs() - 1) * example.extent / 2).amax(3)[:, None] / self.stride).clamp(
            0, 1
        )
        colours = 0.5 + 0.45 * self._even(n, 1, 1, 1) + 0.1 * self._even(n, images.shape[1], 1, 1)
        grounds = self.grounds(n).where(self._even(n, 1, 1, 1) > 0, colours) if varied else 0.5
        if example.pixels[:, -1].min() < 0.5:  # it was laid over white
            return torch.lerp(
                torch.as_tensor(grounds).expand_as(images),
                images + (1 - alpha) * (grounds - 1),
                inside,
            )
        return torch.lerp(
            images,
            images * inside + grounds * (1 - inside),
            (self._even(n, 1, 1, 1) > 0) * float(varied),
        )

    def _toned(self, images: Tensor) -> Tensor:
        n, grey, mean = len(images), images.mean(1, keepdim=True), images.mean(IMAGE, keepdim=True)
        images = torch.lerp(grey, images, (TONE * self._even(n, 1, 1, 1)).exp2())
        contrast = TONE * self._even(n, 1, 1, 1)
        if not self.framing.margin:  # a crop was stretched, and is fainter within a whole image
            contrast = 2 * contrast - 1.5 * TONE
            images = images + 0.015 * self._even(n, 1, 1, 1) * torch.randn(
                grey.shape, generator=self.generator
            )
        cast = 0.05 * self._even(n, images.shape[1], 1, 1) * (images.shape[1] > 1)
        return (
            torch.lerp(mean, images, contrast.exp2())
            + TONE * (0.25 * self._even(n, 1, 1, 1) + cast)
        ).clamp(0, 1)

    def _even(self, *shape: int) -> Tensor:
        return 2 * torch.rand(shape, generator=self.generator) - 1


def context_pixels(extractor: Extractor) -> int:
    """Around a window, for the front end to look at. Its further reach matters little."""
    stride = (
        extractor.stride if extractor.projection else extractor.stride * gathering(extractor.stride)
    )
    return stride * min(extractor.margin, 3 if stride <= LEAST_STRIDE else 2)


def gathering(stride: int) -> int:
    return -(-LEAST_STRIDE // stride)
