"""Scoring every window of an image, tile by tile, and keeping the peaks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import product

import numpy as np
import torch
from torch import Tensor

from mlgen.core.devices import upload
from mlgen.core.errors import InputError
from mlgen.core.guest import as_guest
from mlgen.templates.front_ends.extractor import Extractor
from mlgen.templates.poses.table import PoseTable
from mlgen.templates.scanning.detections import Detections
from mlgen.templates.scanning.layers import Layer, layers_of
from mlgen.templates.scanning.scan import Scan
from mlgen.templates.scanning.views import View
from mlgen.templates.scoring.correlator import Correlator, group_size
from mlgen.templates.scoring.parameters import Parameters
from mlgen.templates.scoring.score import Score, lowest_correlation, window_log_priors

CPU_TILE_PIXELS, GPU_TILE_PIXELS = 256, 1024
MAX_PEAKS = 20_000  # in an image; suppression takes the square of their number
MAX_VIEW_PIXELS = 2**31
NOISE_DEVIATION = 0.1  # maps that vary less than this on noise have a smaller range than pixels


@dataclass
class Scanner:
    """A mixture, ready to scan on its own device."""

    parameters: Parameters
    trained: PoseTable  # the poses that it was trained with
    extractor: Extractor
    box: tuple[float, float]  # the (height, width) that a template covers in an image, at scale 1

    def __post_init__(self) -> None:
        templates, extractor = self.parameters.templates, self.extractor
        reach = 1 if extractor.is_linear else float(extractor.probe().std())
        self.correlator = Correlator(templates, reach=min(1, reach / NOISE_DEVIATION))
        self.window, self.device = extractor.pixels(self.correlator.size), templates.device
        self.count = templates.new_tensor(templates[0].numel())
        self.log_prior = window_log_priors(self.count, torch.ones_like(self.count))

    def zoom(self, scale: float = 1.0) -> tuple[float, float]:
        return self.window[0] / self.box[0] / scale, self.window[1] / self.box[1] / scale

    def windows_per_pixel(self, scan: Scan) -> float:
        areas = (math.prod(self.zoom(pose[0])) for pose in scan.table(self.trained).rows)
        return sum(areas) / self.extractor.stride**2

    @as_guest
    @torch.no_grad()
    def detect(self, image: Tensor, scan: Scan, threshold: float) -> tuple[Detections, int]:
        """The boxes above ``threshold`` in an image from ``as_image``, and the windows tried."""
        from torchvision.ops import nms  # torchvision takes seconds to import

        table = scan.table(self.trained)
        if image[0].numel() * math.prod(self.zoom(table.axes[0][0])) > MAX_VIEW_PIXELS:
            raise InputError("the image is too large for such small boxes; raise `min_scale`")
        # Under the paper's score, a photographic negative would be as good as the thing itself.
        score = Score.of(self.parameters, table, lowest_correlation(one_sided=True))
        peaks, tried = torch.zeros(0, 6, dtype=torch.float64), 0
        for layer, view, pose in self._views(image, table):
            for correlations, usable, centres, count in self._tiles(layer, view, scan.tile):
                y, x, *facts = self._peaks(score, pose, correlations, usable, threshold)
                at = [along - 0.5 for along in view.to_image(centres[1][x], centres[0][y])]
                found = torch.stack([*facts, torch.full_like(at[0], pose), *at], 1)
                peaks, tried = torch.cat([peaks, found]), tried + count
                if len(peaks) > 2 * MAX_PEAKS:
                    peaks = peaks[peaks[:, 0].topk(MAX_PEAKS).indices]
        peaks = peaks[peaks[:, 0].argsort(descending=True, stable=True)[:MAX_PEAKS]]
        ratio, template, correlation, row, x, y = peaks.T
        scale, rotation, mirrored = peaks.new_tensor(table.rows)[row.long()].T
        box = x, y, self.box[1] * scale, self.box[0] * scale
        what = template.long(), scale, rotation
        every = Detections(ratio, *what, *box, correlation, mirrored.bool())
        return every[nms(every.boxes, ratio, scan.overlap)], tried

    def _views(self, image: Tensor, table: PoseTable) -> Iterator[tuple[Layer, View, int]]:
        for layer in layers_of(image):
            at_zoom = lru_cache(1)(partial(View.of, upload(layer.pixels, self.device)))
            for row, (scale, angle, flip) in enumerate(table.rows):
                upright = at_zoom(self.zoom(scale))
                yield layer, replace(upright, rotation=angle, mirrored=bool(flip)), row

    def _tiles(
        self, layer: Layer, view: View, tile: int | None
    ) -> Iterator[tuple[Tensor, Tensor, tuple[Tensor, Tensor], int]]:
        """Each tile's correlations, its usable windows, their centres, and how many it tried."""
        stride, size = self.extractor.stride, self.correlator.size
        # A peak is compared with its neighbours, which need the front end's context too.
        margin = self.extractor.margin
        pixels = CPU_TILE_PIXELS if self.device.type == "cpu" else GPU_TILE_PIXELS
        tile = tile or max(round(pixels / stride**0.5), 2 * max(size))
        spans = [
            _spans(math.floor(low / stride) - 1, math.ceil(high / stride) - side + 2, tile)
            for (low, high), side in zip(view.bounds(), size, strict=True)
        ]
        for rows, columns in product(*spans):
            v, u = (
                (torch.arange(span.start - 1, span.stop + 1).double() + side / 2) * stride
                for span, side in zip((rows, columns), size, strict=True)
            )
            # Windows on a coarse grid may stick out by less than its step.
            across, down = (upload(along.float(), self.device) for along in (u, v[:, None]))
            inside = view.holds(across, down, self.window, stride - 1)
            first = [(span.start - 1) * stride for span in (rows, columns)]
            for mask, is_wanted in ((layer.needed, True), (layer.spoiled, False)):
                if mask is not None:
                    holding = view.windows_holding(mask, first, inside.shape, size, stride)
                    inside &= upload(holding == is_wanted, self.device)
            if not (count := int(inside[1:-1, 1:-1].sum())):
                continue
            extent = self.extractor.pixels((np.add(inside.shape, size) - 1 + 2 * margin).tolist())
            corner = [(span.start - 1 - margin) * stride for span in (rows, columns)]
            maps = self.extractor.dense(view.tile(corner, extent))[0].float()
            core = slice(margin, -margin or None)
            correlations, textured = self.correlator(maps[:, core, core])
            yield correlations, inside & textured, (v, u), count

    def _peaks(
        self, score: Score, pose: int, correlations: Tensor, usable: Tensor, threshold: float
    ) -> list[Tensor]:
        """Each local maximum's row, column, log ratio, template and correlation, on the CPU."""

        def terms(values: Tensor, some: slice) -> Tensor:
            return score.part(pose, some)(values[some, None], self.count, self.log_prior)[0][:, 0]

        step, best = group_size(correlations[0]), torch.full_like(correlations[0], -torch.inf)
        for start in range(0, len(correlations), step):
            best = torch.maximum(best, terms(correlations, slice(start, start + step)).amax(0))
        best.masked_fill_(~usable, -torch.inf)
        around = best.unfold(0, 3, 1).amax(2)
        around = torch.maximum(torch.maximum(around[:, :-2], around[:, 1:-1]), around[:, 2:])
        core, least = best[1:-1, 1:-1], threshold - math.log(len(correlations))
        y, x = ((core == around) & (core > least)).nonzero().T + 1
        at_peaks = terms(correlations[:, y, x, None], slice(None))[..., 0].double()
        ratio, template = at_peaks.logsumexp(0), at_peaks.argmax(0)
        facts = (y, x, ratio, template, correlations[template, y, x])
        peaks = torch.stack([value.double() for value in facts]).cpu()
        peaks = peaks[:, (peaks[2] > threshold) & (peaks[4] > 0)]
        return [*peaks[:2].long(), *peaks[2:]]


def _spans(start: int, stop: int, most: int) -> list[range]:
    """Runs of equal length, but for the last."""
    total = max(1, stop - start)
    length = math.ceil(total / math.ceil(total / most))
    return [range(at, min(at + length, stop)) for at in range(start, stop, length)]
