"""Scoring every window of an image, and keeping the peaks."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial, reduce
from itertools import chain, compress
from typing import Any

import torch
from torch import Tensor

from mlgen.core.boxes import DEFAULT_LABEL
from mlgen.core.devices import upload
from mlgen.core.errors import InputError
from mlgen.core.guest import as_guest
from mlgen.templates.front_ends.extractor import Extractor
from mlgen.templates.poses.table import PoseTable
from mlgen.templates.scanning.boxing import COLUMNS, Peaks, Sighting, boxed, detections_of
from mlgen.templates.scanning.detections import Detections
from mlgen.templates.scanning.head import BoxHead
from mlgen.templates.scanning.layers import layers_of
from mlgen.templates.scanning.scan import Scan
from mlgen.templates.scanning.suppression import least_voter, suppress
from mlgen.templates.scanning.tiles import Tile, Tiler
from mlgen.templates.scanning.views import View
from mlgen.templates.scoring.correlator import Correlator, group_size
from mlgen.templates.scoring.parameters import Parameters
from mlgen.templates.scoring.score import Score, lowest_correlation, window_log_priors

MAX_VIEW_PIXELS = 2**33
NOISE_DEVIATION = 0.1  # maps that vary less than this on noise have a smaller range than pixels
OVERLAP, DETECTOR_OVERLAP = 0.2, 0.3
OVERHANG = 0.3  # of a detector's window, so that it finds things that an edge cuts
BOXED_AT_ONCE = 1024
PEAKS_PER_BOX = 40  # that are kept when only the best boxes are wanted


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
        self.rank = bases.shape[1]
        reach = 1 if extractor.is_linear or self.head else float(extractor.probe().std())
        self.correlator = Correlator(
            bases.flatten(0, 1), None, min(1, reach / NOISE_DEVIATION), bool(self.head)
        )
        self.window, self.device = extractor.pixels(self.correlator.size), templates.device
        self.count = templates.new_tensor(templates[0].numel())
        self.log_prior = window_log_priors(self.count, torch.ones_like(self.count))
        self.members = self.head.members() if self.head else [slice(0, len(templates))]
        # Templates that score alike can be compared by their products.
        numbers = torch.stack(
            [self.parameters.weights, self.parameters.rates, self.parameters.sigmas], 1
        ).cpu()
        self.are_alike = [
            bool(self.head and (numbers[own] == numbers[own][0]).all()) for own in self.members
        ]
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

    def score(self, scan: Scan) -> Score:
        # Under the paper's score, a photographic negative would be as good as the thing itself.
        return Score.of(self.parameters, scan.table(self.trained), lowest_correlation(True))

    @as_guest
    @torch.no_grad()
    def tiles(self, image: Tensor, scan: Scan) -> Iterator[Tile]:
        """Of an image from ``as_image``."""
        table = scan.table(self.trained)
        if image[0].numel() * math.prod(self.zoom(table.axes[0][0])) > MAX_VIEW_PIXELS:
            raise InputError("the image is too large for such small boxes; raise `min_scale`")
        passes: dict[tuple[float, ...], dict[int, float]] = defaultdict(dict)
        for row, (scale, *turn) in compress(enumerate(table.rows), table.priors.any(1).tolist()):
            base = self.head.base_of(scale) if self.head else scale
            passes[base, *turn][row] = scale / base
        tiler = Tiler(self.extractor, self.correlator.size, OVERHANG if self.head else 0, scan.tile)
        for layer in layers_of(image):
            pixels = upload(layer.pixels, self.device)
            at_zoom = lru_cache(1)(partial(View.of, pixels))
            for (base, angle, flip), growths in passes.items():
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
        score, rows, tried = self.score(scan), scan.table(self.trained).rows, 0
        most = top_k and PEAKS_PER_BOX * max(top_k, 10)

        def sightings() -> Iterator[Sighting]:
            nonlocal tried
            for tile in self.tiles(image, scan) if tiles is None else tiles:
                tried += tile.count
                for peaks in self.peaks(tile, score, least, most):
                    yield self._sighting(tile, peaks, rows[tile.pose][0])

        parts = [torch.zeros(0, COLUMNS, dtype=torch.float64)]
        for part in self._rows(sightings()):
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

    def peaks(
        self, tile: Tile, score: Score, least: Sequence[float], most: int | None
    ) -> Iterator[Peaks]:
        """For each class, up to ``most`` that may be above its ``least``, and always the best."""
        products, factors = self.correlator(tile.maps)
        left_out = ~tile.usable | (factors == 0)
        for kind, members in enumerate(self.members):
            if self.head and not score.priors[tile.pose, members].any():
                continue
            best = self._best(score, tile, products, factors, kind).masked_fill_(
                left_out, -torch.inf
            )
            core, floor = best[1:-1, 1:-1], least[kind] - math.log(members.stop - members.start)
            around = best[:-2].maximum(best[1:-1]).maximum(best[2:])
            around = around[:, :-2].maximum(around[:, 1:-1]).maximum(around[:, 2:])
            bound = core.max().clamp(max=floor).clamp(min=torch.finfo(best.dtype).min)
            y, x = (core >= around.maximum(bound)).nonzero().T + 1
            if most and len(y) > most:
                kept = best[y, x].topk(most).indices
                y, x = y[kept], x[kept]
            if len(y):
                own = products[self._rows_of(members), y, x] * factors[y, x]
                terms = self._terms(score, tile, own[..., None], members)[..., 0].double()
                yield Peaks(kind, y, x, terms.logsumexp(0), own[:: self.rank], terms.argmax(0))

    @as_guest
    @torch.no_grad()
    def score_map(self, image: Tensor, scan: Scan) -> Tensor:
        """(H, W) the best log ratio of the windows that are centred nearest to each pixel."""
        result, score = torch.full(image.shape[1:], -torch.inf), self.score(scan)
        for tile in self.tiles(image, scan):
            products, factors = self.correlator(tile.maps)
            terms = (
                self._terms(score, tile, products[self._rows_of(own)] * factors, own)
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
        first, score = self.members[kind].start, self.score(Scan())
        own = score.part(int(score.priors[:, first].argmax()), slice(first, first + 1))
        return (
            own(correlations.to(self.device).view(1, 1, 1, -1), self.count, self.log_prior)[0]
            .flatten()
            .cpu()
        )

    def _terms(self, score: Score, tile: Tile, correlations: Tensor, some: slice) -> Tensor:
        """(templates, ...) log ratios, from those templates' (templates, Y, X) correlations."""
        own = score.part(tile.pose, some)
        return own(correlations[None, ..., None], self.count, self.log_prior)[0][0, ..., 0]

    def _rows_of(self, templates: slice) -> slice:
        """The correlator's rows for these templates and their further directions."""
        return slice(templates.start * self.rank, templates.stop * self.rank)

    def _best(
        self, score: Score, tile: Tile, products: Tensor, factors: Tensor, kind: int
    ) -> Tensor:
        """(Y, X) the log ratio of a class's best template."""
        members = self.members[kind]
        if self.are_alike[kind]:
            best = (products[members].amax(0) * factors)[None]
            return self._terms(score, tile, best, slice(members.start, members.start + 1))[0]
        step = group_size(factors)
        groups = (
            slice(n, min(n + step, members.stop)) for n in range(members.start, members.stop, step)
        )
        terms = (
            self._terms(score, tile, products[self._rows_of(own)] * factors, own).amax(0)
            for own in groups
        )
        return reduce(torch.maximum, terms)

    def _sighting(self, tile: Tile, peaks: Peaks, scale: float) -> Sighting:
        centres = torch.stack([tile.u[peaks.x.cpu()], tile.v[peaks.y.cpu()]], 1)
        windows = tile.windows(peaks.y, peaks.x) if self.head else None
        return Sighting(peaks, centres, windows, tile.view, scale)

    def _rows(self, sightings: Iterable[Sighting]) -> Iterator[Tensor]:
        """Making boxes costs about as much for one peak as for hundreds, so tiles are gathered."""
        waiting: dict[Any, list[Sighting]] = defaultdict(list)
        count, has_icons = 0, self.head is not None and self.head.icons is not None
        for own in chain(sightings, [None]):
            if own is not None:
                waiting[own.peaks.kind, own.view.rotation, own.view.mirrored].append(own)
                count += len(own.centres)
            if own is None or has_icons or count > BOXED_AT_ONCE:
                for (kind, *_), some in waiting.items():
                    yield boxed(some, self.members[kind], self.window, self.head)
                count = 0
                waiting.clear()
