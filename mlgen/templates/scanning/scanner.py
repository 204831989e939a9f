"""Scoring every window of an image, tile by tile, and keeping the peaks."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import torch
from torch import Tensor

from mlgen.core.devices import upload
from mlgen.core.errors import InputError
from mlgen.core.guest import as_guest
from mlgen.templates.front_ends.extractor import FrontEnd
from mlgen.templates.scanning.detections import Detections, Scan
from mlgen.templates.scanning.layers import Layer, layers_of
from mlgen.templates.scanning.views import View
from mlgen.templates.scoring.correlator import Correlator, group_size
from mlgen.templates.scoring.parameters import Parameters
from mlgen.templates.scoring.score import background_log_density, feature_log_density

CPU_TILE_PIXELS, GPU_TILE_PIXELS = 256, 1024
MAX_PEAKS = 20_000  # in an image; suppression takes the square of their number
MAX_VIEW_PIXELS = 2**31


class Scanner:
    """A mixture's templates, ready to scan on one device.

    Args:
        box: the (height, width) that a template covers in an image, at scale 1.
    """

    def __init__(
        self,
        parameters: Parameters,
        front_end: FrontEnd,
        box: tuple[float, float],
        device: torch.device,
    ) -> None:
        exact = parameters.map(lambda value: value.detach().to(device, torch.float64))
        self.front_end, self.box, self.device = front_end, box, device
        self.correlator = Correlator(exact.templates)
        self.window = tuple(side * front_end.stride for side in self.correlator.size)
        self.tables = front_end.tables((self.window[0], self.window[1]), device)
        offsets = exact.weights.log() + feature_log_density(0.0, exact.rates)
        offsets = offsets - background_log_density(0.0, exact.sigmas)
        self.offsets, self.rates, self.curvatures = (
            value.float()[:, None, None] for value in (offsets, exact.rates, 0.5 / exact.sigmas**2)
        )

    def zoom(self, scale: float = 1.0) -> tuple[float, float]:
        return self.window[0] / self.box[0] / scale, self.window[1] / self.box[1] / scale

    def windows_per_pixel(self, scan: Scan) -> float:
        areas = sum(math.prod(self.zoom(scale)) for scale in scan.scales)
        return len(scan.rotations) * areas / self.front_end.stride**2

    @as_guest
    @torch.no_grad()
    def detect(self, image: Tensor, scan: Scan, threshold: float) -> tuple[Detections, int]:
        """The boxes above ``threshold`` in an image from ``as_image``, and the windows tried."""
        from torchvision.ops import nms  # torchvision takes seconds to import

        if image.numel() * math.prod(self.zoom(scan.min_scale)) > MAX_VIEW_PIXELS:
            raise InputError("the image is too large for such small boxes; raise scan.min_scale")
        peaks, tried = torch.zeros(0, 7, dtype=torch.float64), 0
        for layer, view, scale in self._views(image, scan):
            for found, count in self._tiles(layer, view, scale, scan, threshold):
                peaks, tried = torch.cat([peaks, found]), tried + count
                if len(peaks) > 2 * MAX_PEAKS:
                    peaks = peaks[peaks[:, 0].topk(MAX_PEAKS).indices]
        peaks = peaks[peaks[:, 0].argsort(descending=True, stable=True)[:MAX_PEAKS]]
        score, template, scales, rotation, x, y, correlation = peaks.T
        sizes = self.box[1] * scales, self.box[0] * scales
        every = Detections(score, template.long(), scales, rotation, x, y, *sizes, correlation)
        return every[nms(every.boxes, score, scan.overlap)], tried

    def _views(self, image: Tensor, scan: Scan) -> Iterator[tuple[Layer, View, float]]:
        for layer in layers_of(image):
            pixels = upload(layer.pixels, self.device)
            for scale in scan.scales:
                upright = View.of(pixels, self.zoom(scale))
                for angle in scan.rotations:
                    yield layer, replace(upright, rotation=angle), scale

    def _tiles(
        self, layer: Layer, view: View, scale: float, scan: Scan, threshold: float
    ) -> Iterator[tuple[Tensor, int]]:
        """Each tile's peaks as rows, and how many of its windows lie on the image."""
        stride, size = self.front_end.stride, self.correlator.size
        # A peak is compared with its neighbours, which need the front end's context too.
        halo = self.front_end.halo
        pixels = CPU_TILE_PIXELS if self.device.type == "cpu" else GPU_TILE_PIXELS
        tile = scan.tile or max(round(pixels / stride**0.5), 2 * max(size))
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
            extent = [
                (len(a) + side - 1 + 2 * halo) * stride
                for a, side in zip((v, u), size, strict=True)
            ]
            corner = [(span.start - 1 - halo) * stride for span in (rows, columns)]
            maps = self.front_end.dense(view.tile(corner, extent), self.tables)[0]
            correlations, textured = self.correlator(
                maps[:, halo : -halo or None, halo : -halo or None]
            )
            y, x, *facts = self._peaks(correlations, inside & textured, threshold)
            at = [along - 0.5 for along in view.to_image(u[x.long()], v[y.long()])]
            pose = [torch.full_like(at[0], value) for value in (scale, view.rotation)]
            yield torch.stack([*facts[:2], *pose, *at, facts[2]], 1), count

    def _peaks(self, correlations: Tensor, usable: Tensor, threshold: float) -> Tensor:
        """Each local maximum's row, column, log ratio, template and correlation, on the CPU."""
        step, best = group_size(correlations[0]), torch.full_like(correlations[0], -torch.inf)
        for start in range(0, len(correlations), step):
            some = slice(start, start + step)
            best = torch.maximum(best, self._terms(correlations[some], some).amax(0))
        best.masked_fill_(~usable, -torch.inf)
        around = best.unfold(0, 3, 1).amax(2)
        around = torch.maximum(torch.maximum(around[:, :-2], around[:, 1:-1]), around[:, 2:])
        core, least = best[1:-1, 1:-1], threshold - math.log(len(correlations))
        y, x = ((core == around) & (core > least)).nonzero().T + 1
        at_peaks = self._terms(correlations[:, y, x, None], slice(None))[..., 0].double()
        scores, template = at_peaks.logsumexp(0), at_peaks.argmax(0)
        correlation = correlations[template, y, x]
        facts = (y, x, scores, template, correlation)
        peaks = torch.stack([value.double() for value in facts]).cpu()
        return peaks[:, (peaks[2] > threshold) & (peaks[4] > 0)]

    def _terms(self, correlations: Tensor, templates: slice) -> Tensor:
        # The likelihood's square would make a photographic negative as good as the thing itself.
        s = correlations.clamp(min=0)
        slopes = (s * self.curvatures[templates]).add_(self.rates[templates])
        return s.mul_(slopes).add_(self.offsets[templates])


def _spans(start: int, stop: int, most: int) -> list[range]:
    """Runs of equal length, but for the last."""
    if stop <= start:
        return []
    length = math.ceil((stop - start) / math.ceil((stop - start) / most))
    return [range(at, min(at + length, stop)) for at in range(start, stop, length)]
