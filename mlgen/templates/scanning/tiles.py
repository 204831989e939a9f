"""An image's feature maps at each pose of a scan, a tile at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from torch import Tensor

from mlgen.core.devices import upload
from mlgen.core.images.patches import Size
from mlgen.templates.front_ends.extractor import Extractor
from mlgen.templates.scanning.layers import Layer
from mlgen.templates.scanning.views import View

CPU_TILE_PIXELS, GPU_TILE_PIXELS = 256, 1024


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

    def windows(self, y: Tensor | int, x: Tensor | int) -> Tensor:
        """(..., C, h, w)"""
        down, across = self.maps.shape[1] - len(self.v) + 1, self.maps.shape[2] - len(self.u) + 1
        return self.maps.unfold(1, down, 1).unfold(2, across, 1).permute(1, 2, 0, 3, 4)[y, x]


def tiles_of(
    layer: Layer,
    view: View,
    pose: int,
    extractor: Extractor,
    size: Size,
    tile: int | None,
    overhang: float,
) -> Iterator[Tile]:
    """For windows of ``size`` cells, of which the share ``overhang`` may lie past an edge."""
    stride, margin, device = extractor.stride, extractor.margin, view.pixels.device
    pixels = CPU_TILE_PIXELS if device.type == "cpu" else GPU_TILE_PIXELS
    tile = tile or max(round(pixels / stride**0.5), 2 * max(size))
    spare = [1 + math.ceil(overhang * side) for side in size]
    spans = [
        _spans(math.floor(low / stride) - more, math.ceil(high / stride) - side + 1 + more, tile)
        for (low, high), side, more in zip(view.bounds(), size, spare, strict=True)
    ]
    held = [(1 - 2 * overhang) * side for side in extractor.pixels(size)]
    for rows, columns in product(*spans):
        v, u = (
            (torch.arange(span.start - 1, span.stop + 1).double() + side / 2) * stride
            for span, side in zip((rows, columns), size, strict=True)
        )
        # Windows on a coarse grid may stick out by less than its step.
        across, down = (upload(along.float(), device) for along in (u, v[:, None]))
        usable = view.holds(across, down, held, stride - 1)
        first = [(span.start - 1) * stride for span in (rows, columns)]
        for mask, is_wanted in ((layer.needed, True), (layer.spoiled, False)):
            if mask is not None:
                holding = view.windows_holding(mask, first, usable.shape, size, stride)
                usable &= upload(holding == is_wanted, device)
        if count := int(usable[1:-1, 1:-1].sum()):
            extent = extractor.pixels((np.add(usable.shape, size) - 1 + 2 * margin).tolist())
            maps = extractor.dense(view.tile([at - margin * stride for at in first], extent))[0]
            core = slice(margin, -margin or None)
            yield Tile(maps[:, core, core].float(), usable, v, u, view, pose, count)


def _spans(start: int, stop: int, most: int) -> list[range]:
    """Runs of equal length, but for the last."""
    total = max(1, stop - start)
    length = math.ceil(total / math.ceil(total / most))
    return [range(at, min(at + length, stop)) for at in range(start, stop, length)]
