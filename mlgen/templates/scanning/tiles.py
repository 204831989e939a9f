"""An image's feature maps at each pose of a scan, a tile at a time."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise, product

import numpy as np
import torch
from torch import Tensor

from mlgen.core.devices import upload
from mlgen.core.images.patches import Size
from mlgen.templates.front_ends.extractor import Extractor
from mlgen.templates.scanning.features import ScanFeatures
from mlgen.templates.scanning.layers import Layer
from mlgen.templates.scanning.resampling import resampled
from mlgen.templates.scanning.views import View

CPU_TILE_PIXELS, GPU_TILE_PIXELS = 320, 1024
NETWORK_RIM = 1  # cells that a network sees beyond an edge; its maps are repeated from there
OWN_MARGIN = 2  # cells, for the gradients beside a network


@dataclass(frozen=True)
class Tile:
    """Windows of one view. Those at its rim are there only for their neighbours to compare with."""

    maps: Tensor  # (C, Y + h - 1, X + w - 1)
    usable: Tensor  # (Y, X) whether a window lies on the image
    v: Tensor  # (Y,) the windows' centres in the view
    u: Tensor  # (X,)
    view: View
    pose: int  # its row in the scan's table
    count: int  # of the usable windows, without the rim
    parity: tuple[int, int]  # of its first row and column among all the view's windows

    def windows(self, y: Tensor | int, x: Tensor | int) -> Tensor:
        """(..., C, h, w)"""
        down, across = self.maps.shape[1] - len(self.v) + 1, self.maps.shape[2] - len(self.u) + 1
        return self.maps.unfold(1, down, 1).unfold(2, across, 1).permute(1, 2, 0, 3, 4)[y, x]


@dataclass(frozen=True)
class Tiler:
    """For windows of ``size`` cells, of which the share ``overhang`` may lie past an edge."""

    extractor: Extractor
    size: Size
    overhang: float
    tile: int | None  # the most windows along a side

    @cached_property
    def features(self) -> ScanFeatures:
        return ScanFeatures(self.extractor)

    def __call__(self, layer: Layer, base: View, growths: Mapping[int, float]) -> Iterator[Tile]:
        """The front end runs once, on ``base``. Each pose's things are that much larger."""
        stride, margin = self.extractor.stride, self.extractor.margin
        views = {
            pose: replace(base, zoom=(base.zoom[0] / growth, base.zoom[1] / growth))
            for pose, growth in growths.items()
        }
        wholes = {pose: self._starts(view) for pose, view in views.items()}
        pixels = CPU_TILE_PIXELS if base.pixels.is_cpu else GPU_TILE_PIXELS
        most = self.tile or max(round(pixels / stride**0.5), 2 * max(self.size))
        counts = [max(1, math.ceil((high - low) / stride / most)) for low, high in base.bounds()]
        for part in product(*map(range, counts)):
            spans = {pose: list(map(_share, own, part, counts)) for pose, own in wholes.items()}
            tiles = {pose: self._placed(layer, views[pose], pose, spans[pose]) for pose in spans}
            # Where in the base's cells each cell of each tile lies.
            places = {
                pose: [
                    (np.arange(span.start - 1, span.stop + side) + 0.5) * growths[pose] - 0.5
                    for span, side in zip(spans[pose], self.size, strict=True)
                ]
                for pose, tile in tiles.items()
                if tile.count
            }
            if not places:
                continue
            ends = np.array([[along[[0, -1]] for along in own] for own in places.values()])
            first, last = np.floor(ends.min((0, 2))), np.ceil(ends.max((0, 2)))
            first, last = first - margin, last + margin
            if self.features.has_own:  # in a small image, most of its work would be on the rim
                lowest, highest = np.transpose(base.bounds()) / stride
                lowest, highest = np.floor(lowest) - NETWORK_RIM, np.ceil(highest) + NETWORK_RIM - 1
                first, last = first.clip(lowest, highest - 1), last.clip(lowest + 1, highest)
            maps = self.features.shared(self._pixels(base, first, last - first + 1))[0]
            for pose, own in places.items():
                part_maps = resampled(
                    maps, *(along - at for along, at in zip(own, first, strict=True))
                )
                if self.features.has_own:
                    part_maps = self._own_maps(views[pose], spans[pose]).add_(part_maps)
                yield replace(tiles[pose], maps=part_maps)

    def _pixels(self, view: View, corner: np.ndarray, cells: np.ndarray) -> Tensor:
        return view.tile(
            *(self.extractor.pixels(own.astype(int).tolist()) for own in (corner, cells))
        )

    def _own_maps(self, view: View, spans: list[range]) -> Tensor:
        rim = OWN_MARGIN
        corner, cells = np.array([[span.start - 1, len(span) + 1] for span in spans]).T
        maps = self.features.own(self._pixels(view, corner - rim, cells + self.size + 2 * rim))
        return maps[0, :, rim:-rim, rim:-rim]

    def _starts(self, view: View) -> list[range]:
        """The cells, down and across, at which a window may start."""
        stride, ranges = self.extractor.stride, []
        for (low, high), side in zip(view.bounds(), self.size, strict=True):
            spare = 1 + math.ceil(self.overhang * side)
            stop = math.ceil(high / stride) - side + 1 + spare
            ranges.append(range(math.floor(low / stride) - spare, stop))
        return ranges

    def _placed(self, layer: Layer, view: View, pose: int, spans: list[range]) -> Tile:
        """A tile without its maps. The host works it out, so that a GPU is not waited for."""
        stride = self.extractor.stride
        v, u = (
            (np.arange(span.start - 1, span.stop + 1) + side / 2) * stride
            for span, side in zip(spans, self.size, strict=True)
        )
        held = [(1 - 2 * self.overhang) * side for side in self.extractor.pixels(self.size)]
        # Windows on a coarse grid may stick out by less than its step.
        usable = view.holds(u, v[:, None], held, stride - 1)
        first = [(span.start - 1) * stride for span in spans]
        for mask, is_wanted in ((layer.needed, True), (layer.spoiled, False)):
            if mask is not None and usable.any():
                holding = view.windows_holding(mask, first, usable.shape, self.size, stride)
                usable &= holding.numpy() == is_wanted
        on_device, count = upload(torch.from_numpy(usable), view.pixels.device), usable[1:-1, 1:-1]
        down, across = map(torch.from_numpy, (v, u))
        parity = (spans[0].start - 1) % 2, (spans[1].start - 1) % 2
        return Tile(
            on_device, on_device, down, across, view, pose, int(np.count_nonzero(count)), parity
        )


def _share(whole: range, index: int, count: int) -> range:
    bounds = list(pairwise(len(whole) * n // count for n in range(count + 1)))[index]
    return whole[slice(*bounds)]
