"""Scoring every window of an image, and keeping the peaks."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import chain, compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlgen.core.boxes import DEFAULT_LABEL
from mlgen.core.devices import upload
from mlgen.core.errors import InputError
from mlgen.core.guest import as_guest
from mlgen.templates.front_ends.extractor import Extractor
from mlgen.templates.poses.table import PoseTable
from mlgen.templates.scanning.boxing import COLUMNS, Sighting, boxed, detections_of
from mlgen.templates.scanning.detections import Detections
from mlgen.templates.scanning.head import BoxHead
from mlgen.templates.scanning.layers import layers_of
from mlgen.templates.scanning.peaks import EveryWindow, PromisingWindows
from mlgen.templates.scanning.scan import Scan
from mlgen.templates.scanning.suppression import least_voter, suppress
from mlgen.templates.scanning.tiles import Tile, Tiler
from mlgen.templates.scanning.views import View
from mlgen.templates.scoring.correlator import Correlator
from mlgen.templates.scoring.parameters import Parameters
from mlgen.templates.scoring.score import Score, lowest_correlation

MAX_VIEW_PIXELS = 2**33
NOISE_DEVIATION = 0.1  # maps that vary less than this on noise have a smaller range than pixels
OVERLAP, DETECTOR_OVERLAP = 0.2, 0.3
OVERHANG = 0.3  # of a detector's window, so that it finds things that an edge cuts
BOXED_AT_ONCE = 1024
LEAST_ROW = 16  # numbers in a template's row, for the compiled search
PEAKS_PER_BOX = 40  # that are kept when only the best boxes are wanted


class Plan(NamedTuple):
    scales: list[float]  # of each pose
    passes: dict[tuple[float, ...], dict[int, float]]  # of the front end, and its poses' growths
    peaks: EveryWindow


@dataclass
class Scanner:
    """A mixture, ready to scan on its own device."""

    parameters: Parameters
    trained: PoseTable  # the poses that it was trained with
    extractor: Extractor
    box: tuple[float, float]  # the (height, width) that a template covers in an image, at scale 1
    head: BoxHead | None = None
    least_correlation: float = 0.0  # of a box

    def __post_init__(self) -> None:
        templates, extractor = self.parameters.templates, self.extractor
        bases = self.parameters.orthonormal_bases
        reach = 1 if extractor.is_linear or self.head else float(extractor.probe().std())
        self.correlator = Correlator(
            bases.flatten(0, 1), None, min(1, reach / NOISE_DEVIATION), bool(self.head)
        )
        self.window, self.device = extractor.pixels(self.correlator.size), templates.device
        self.members = self.head.members() if self.head else [slice(0, len(templates))]
        numbers = torch.stack(
            [self.parameters.weights, self.parameters.rates, self.parameters.sigmas], 1
        )
        # Training by hand may have left a class's templates with different scores.
        self.may_skip = (
            self.head is not None
            and templates.is_cpu
            and templates[0, :, 0].numel() >= LEAST_ROW
            and all((numbers[own] == numbers[own.start]).all() for own in self.members)
        )
        self.plan = lru_cache(4)(self._plan)
        self.labels = tuple(self.head.labels) if self.head else (DEFAULT_LABEL,)

    def zoom(self, scale: float = 1.0) -> tuple[float, float]:
        return self.window[0] / self.box[0] / scale, self.window[1] / self.box[1] / scale

    def windows_per_pixel(self, scan: Scan) -> float:
        areas = (math.prod(self.zoom(pose[0])) for pose in scan.table(self.trained).rows)
        return sum(areas) / self.extractor.stride**2

    def overlap(self, scan: Scan) -> float:
        return (
            (DETECTOR_OVERLAP if self.head else OVERLAP) if scan.overlap is None else scan.overlap
        )

    def _plan(self, scan: Scan, least: tuple[float, ...] | None = None) -> Plan:
        """For peaks above each class's ``least`` log ratio. The images of a call share it."""
        table, least = scan.table(self.trained), least or (-math.inf,) * len(self.members)
        # Under the paper's score, a photographic negative would be as good as the thing itself.
        score = Score.of(self.parameters, table, lowest_correlation(True))
        peaks = (PromisingWindows if self.may_skip else EveryWindow)(
            self.correlator, score, self.members, least
        )
        passes: dict[tuple[float, ...], dict[int, float]] = defaultdict(dict)
        for row, (scale, *turn) in compress(enumerate(table.rows), table.priors.any(1).tolist()):
            base = self.head.base_of(scale) if self.head else scale
            passes[base, *turn][row] = scale / base
        return Plan([row[0] for row in table.rows], passes, peaks)

    @as_guest
    @torch.no_grad()
    def tiles(self, image: Tensor, scan: Scan) -> Iterator[Tile]:
        """Of an image from ``as_image``."""
        yield from self._tiles(image, scan, self.plan(scan))

    def _tiles(self, image: Tensor, scan: Scan, plan: Plan) -> Iterator[Tile]:
        if image[0].numel() * math.prod(self.zoom(plan.scales[0])) > MAX_VIEW_PIXELS:
            raise InputError("the image is too large for such small boxes; raise `min_scale`")
        tiler = Tiler(self.extractor, self.correlator.size, OVERHANG if self.head else 0, scan.tile)
        for layer in layers_of(image):
            pixels = upload(layer.pixels.contiguous(), self.device)
            at_zoom = lru_cache(1)(partial(View.of, pixels))
            for (base, angle, flip), growths in plan.passes.items():
                if self.head and self.head.bases and not (angle or flip):
                    view = View(
                        pixels, (image.shape[1], image.shape[2]), self.zoom(base), is_whole=True
                    )
                else:
                    view = replace(at_zoom(self.zoom(base)), rotation=angle, mirrored=bool(flip))
                yield from tiler(layer, view, growths)

    @as_guest
    @torch.no_grad()
    def detect(
        self,
        image: Tensor,
        scan: Scan,
        threshold: Any,
        top_k: int | None = None,
        tiles: Iterable[Tile] | None = None,
    ) -> tuple[Detections, int]:
        """The boxes above ``threshold`` in an image from ``as_image``, and the windows tried.

        Args:
            threshold: a log ratio, or one for each class.
            top_k: the most boxes. Without it, every box above the threshold is given.
            tiles: the image's, if they were kept.
        """
        thresholds = torch.as_tensor(threshold, dtype=torch.float64).expand(len(self.members))
        least = (least_voter(thresholds) if self.head else thresholds).tolist()
        plan, tried = self.plan(scan, tuple(least)), 0
        most = top_k and PEAKS_PER_BOX * max(top_k, 10)

        def sightings() -> Iterator[Sighting]:
            nonlocal tried
            for tile in self._tiles(image, scan, plan) if tiles is None else tiles:
                tried += tile.count
                for peaks in plan.peaks(tile, most):
                    yield Sighting.of(tile, peaks, plan.scales[tile.pose], self.head is not None)

        parts = [torch.zeros(0, COLUMNS, dtype=torch.float64)]
        for part in self._rows(sightings(), plan.peaks):
            parts.append(part)
            if most and sum(map(len, parts)) > 2 * most:
                parts = [(joined := torch.cat(parts))[joined[:, 0].topk(most).indices]]
        every = detections_of(torch.cat(parts), image.shape[1:], self.labels)[:most]
        wanted = every.log_ratio > thresholds[every.label]
        wanted &= every.correlation > self.least_correlation
        found = suppress(
            every, wanted, self.overlap(scan), top_k or math.inf, votes=self.head is not None
        )
        return replace(found, nearest=None if len(found) else every[:1]), tried

    @as_guest
    @torch.no_grad()
    def score_map(self, image: Tensor, scan: Scan) -> Tensor:
        """(H, W) the best log ratio of the windows that are centred nearest to each pixel."""
        result, peaks = torch.full(image.shape[1:], -torch.inf), self.plan(scan).peaks
        for tile in self.tiles(image, scan):
            products, factors = self.correlator(tile.maps)
            terms = (
                peaks.terms(tile.pose, products[peaks.rows_of(own)] * factors, own)
                for own in self.members
            )
            best = torch.stack([each.logsumexp(0) for each in terms]).amax(0)
            best = best.masked_fill(~tile.usable | (factors == 0), -torch.inf).cpu()
            xs, ys = tile.view.to_image(tile.u[[0, -1]], tile.v[[0, -1], None])
            region = [slice(max(0, int(a.min())), max(0, int(a.max()) + 1)) for a in (ys, xs)]
            y, x = (torch.arange(n)[own] + 0.5 for n, own in zip(result.shape, region, strict=True))
            u, v = tile.view.from_image(x, y[:, None])
            row, column = (
                ((at - grid[0]) / self.extractor.stride).round().long()
                for at, grid in ((v, tile.v), (u, tile.u))
            )
            within = (row > 0) & (row < len(tile.v) - 1) & (column > 0) & (column < len(tile.u) - 1)
            values = best[row * within, column * within].masked_fill(~within, -torch.inf)
            result[*region] = result[*region].maximum(values)
        return result

    def log_ratios(self, kind: int, correlations: Tensor) -> Tensor:
        """Of windows that have these (n,) correlations with one of a class's templates."""
        return self.plan(Scan()).peaks.log_ratios(kind, correlations).cpu()

    def _rows(self, sightings: Iterable[Sighting], peaks: EveryWindow) -> Iterator[Tensor]:
        """Making boxes costs about as much for one peak as for hundreds, so tiles are gathered."""
        waiting: dict[Any, list[Sighting]] = defaultdict(list)
        count = 0
        for own in chain(sightings, [None]):
            if own is not None:
                # A detector's scales score alike, but an icon is matched in one view at a time.
                pose = None if self.head and self.head.icons is None else own.pose
                waiting[own.peaks.kind, own.view.rotation, own.view.mirrored, pose].append(own)
                count += len(own.centres)
            if own is None or count > BOXED_AT_ONCE:
                yield from (boxed(some, peaks, self.window, self.head) for some in waiting.values())
                count = 0
                waiting.clear()
