"""Scanning an image that is too large to hold, a block at a time."""

import math
from dataclasses import replace
from itertools import pairwise, product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlgen.core.images.forms import Reader
from mlgen.core.images.outliers import bad_pixels, ordinary_range
from mlgen.core.images.storage import LargeImage
from mlgen.templates.scanning.detections import Detections, Preview
from mlgen.templates.scanning.layers import as_image
from mlgen.templates.scanning.scan import Scan
from mlgen.templates.scanning.scanner import Scanner
from mlgen.templates.scanning.suppression import suppress
from mlgen.templates.scanning.views import View

BLOCK_SIDE = 3072
GLANCES, GLANCE_SIDE = 8, 256  # along each side, from which the range of the values is taken


def detect_in(
    scanner: Scanner,
    source: Any,
    name: str,
    scan: Scan,
    thresholds: Any,
    top_k: int | None,
    side: int,
) -> Detections:
    """In an image of any form or a ``LargeImage``, with a preview if ``side`` is not 0."""
    channels = scanner.extractor.channels
    if not isinstance(source, LargeImage):
        found = scanner.detect(image := as_image(source, name, channels), scan, thresholds, top_k)[
            0
        ]
        return replace(found, preview=Preview.of(image, side) if side else None)
    largest = math.hypot(*scanner.box) * max(scan.table(scanner.trained).axes[0])
    rim, extent, zoom = (
        math.ceil(largest),
        _range_of(source, name, channels),
        side / max(source.size),
    )
    picture, parts, nearest = torch.zeros(channels, *(round(zoom * n) for n in source.size)), [], []
    for cores in product(*(_spans(length, max(BLOCK_SIDE, 2 * rim)) for length in source.size)):
        rows, columns = (
            range(n)[max(0, own.start - rim) : own.stop + rim]
            for n, own in zip(source.size, cores, strict=True)
        )
        image = as_image(source.block(rows, columns), name, channels, extent)
        found = scanner.detect(image, scan, thresholds, top_k and 2 * top_k)[0]
        # Neighbouring blocks both report what is near their seam, so that neither can miss it.
        parts.append(_near(_moved(found, rows, columns), cores, rim / 8))
        nearest.append(_near(_moved(found.nearest or found[:0], rows, columns), cores, rim / 8))
        if side:
            small = View.of(image.nan_to_num_(0), (zoom, zoom)).pixels
            target = picture[:, round(zoom * rows.start) :, round(zoom * columns.start) :]
            target[:, : small.shape[1], : small.shape[2]] = small[
                :, : target.shape[1], : target.shape[2]
            ]
    every = _joined(parts)
    wanted = torch.ones(len(every), dtype=torch.bool)
    found = suppress(every, wanted, scanner.overlap(scan), top_k or math.inf, votes=False)
    preview = Preview.of(picture, side)._replace(zoom=zoom) if side else None
    return replace(found, nearest=None if found else _joined(nearest)[:1], preview=preview)


def _spans(length: int, most: int) -> list[range]:
    ends = np.linspace(0, length, math.ceil(length / most) + 1).round().astype(int)
    return [range(start, stop) for start, stop in pairwise(ends)]


def _range_of(source: LargeImage, name: str, channels: int) -> tuple[float, float] | None:
    """All blocks share it, or a blank one's noise would be stretched to full contrast."""
    starts = (np.linspace(0, max(0, n - GLANCE_SIDE), GLANCES).astype(int) for n in source.size)
    values = []
    for corner in product(*starts):
        spans = (range(n)[at : at + GLANCE_SIDE] for n, at in zip(source.size, corner, strict=True))
        pixels = Reader(channels).image(source.block(*spans), name).numpy()
        values.append(pixels[:, ~bad_pixels(pixels)].ravel())
    low, high = ordinary_range(np.concatenate(values))
    return (low, high) if low < high else None


def _moved(found: Detections, rows: range, columns: range) -> Detections:
    upright = found.upright + found.upright.new_tensor([columns.start, rows.start] * 2)
    return replace(found, x=found.x + columns.start, y=found.y + rows.start, upright=upright)


def _near(found: Detections, cores: tuple[range, ...], slack: float) -> Detections:
    down, across = (
        (at > core.start - slack) & (at < core.stop + slack)
        for at, core in zip((found.y, found.x), cores, strict=True)
    )
    return found[down & across]


def _joined(parts: list[Detections]) -> Detections:
    names = [name for name, value in vars(parts[0]).items() if isinstance(value, Tensor)]
    columns: Any = {name: torch.cat([getattr(own, name) for own in parts]) for name in names}
    every = replace(parts[0], **columns, nearest=None)
    return every[every.log_ratio.argsort(descending=True, stable=True)]
