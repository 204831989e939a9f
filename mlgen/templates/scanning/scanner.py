"""Scoring every window of an image, and keeping the peaks."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlgen.core.boxes import DEFAULT_LABEL, areas
from mlgen.core.devices import upload
from mlgen.core.errors import InputError
from mlgen.core.guest import as_guest
from mlgen.templates.front_ends.extractor import Extractor
from mlgen.templates.poses.table import PoseTable
from mlgen.templates.scanning.copies import CHECKED, LEAST, gain_of, matched
from mlgen.templates.scanning.detections import Detections
from mlgen.templates.scanning.head import BoxHead, turned
from mlgen.templates.scanning.layers import layers_of
from mlgen.templates.scanning.scan import Scan
from mlgen.templates.scanning.suppression import least_voter, suppress
from mlgen.templates.scanning.tiles import Tile, tiles_of
from mlgen.templates.scanning.views import View
from mlgen.templates.scoring.correlator import Correlator, group_size
from mlgen.templates.scoring.parameters import Parameters
from mlgen.templates.scoring.score import Score, lowest_correlation, window_log_priors

MAX_VIEW_PIXELS = 2**33
NOISE_DEVIATION = 0.1  # maps that vary less than this on noise have a smaller range than pixels
OVERLAP, DETECTOR_OVERLAP = 0.2, 0.3
OVERHANG = 0.3  # of a detector's window, so that it finds things that an edge cuts
LEAST_SHOWN = 0.35  # of a box's area, for it to count as in the image
PEAKS_PER_BOX = 40  # that are kept when only the best boxes are wanted


class Peaks(NamedTuple):
    """Local maxima of one class's score in a tile."""

    kind: int
    y: Tensor
    x: Tensor
    log_ratio: Tensor
    correlations: Tensor  # (the class's templates, n)
    template: Tensor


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
        reach = 1 if extractor.is_linear or self.head else float(extractor.probe().std())
        self.correlator = Correlator(templates, reach=min(1, reach / NOISE_DEVIATION))
        self.window, self.device = extractor.pixels(self.correlator.size), templates.device
        self.count = templates.new_tensor(templates[0].numel())
        self.log_prior = window_log_priors(self.count, torch.ones_like(self.count))
        self.members = self.head.members() if self.head else [slice(0, len(templates))]
        self.labels = tuple(self.head.labels) if self.head else (DEFAULT_LABEL,)

    def zoom(self, scale: float = 1.0) -> tuple[float, float]:
        return self.window[0] / self.box[0] / scale, self.window[1] / self.box[1] / scale

    def windows_per_pixel(self, scan: Scan) -> float:
        areas = (math.prod(self.zoom(pose[0])) for pose in scan.table(self.trained).rows)
        return sum(areas) / self.extractor.stride**2

    def score(self, scan: Scan) -> Score:
        # Under the paper's score, a photographic negative would be as good as the thing itself.
        return Score.of(self.parameters, scan.table(self.trained), lowest_correlation(True))

    @as_guest
    @torch.no_grad()
    def tiles(self, image: Tensor, scan: Scan) -> Iterator[Tile]:
        """Of an image from ``as_image``."""
        table, overhang = scan.table(self.trained), OVERHANG if self.head else 0
        if image[0].numel() * math.prod(self.zoom(table.axes[0][0])) > MAX_VIEW_PIXELS:
            raise InputError("the image is too large for such small boxes; raise `min_scale`")
        for layer in layers_of(image):
            at_zoom = lru_cache(1)(partial(View.of, upload(layer.pixels, self.device)))
            for row, (scale, angle, flip) in enumerate(table.rows):
                if table.priors[row].any():
                    view = replace(at_zoom(self.zoom(scale)), rotation=angle, mirrored=bool(flip))
                    yield from tiles_of(
                        layer, view, row, self.extractor, self.correlator.size, scan.tile, overhang
                    )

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
        parts = [torch.zeros(0, 13, dtype=torch.float64)]
        for tile in self.tiles(image, scan) if tiles is None else tiles:
            parts += [
                self._boxes(tile, peaks, rows[tile.pose][0])
                for peaks in self.peaks(tile, score, least, most)
            ]
            tried += tile.count
            if most and sum(map(len, parts)) > 2 * most:
                parts = [(joined := torch.cat(parts))[joined[:, 0].topk(most).indices]]
        every = self._detections(torch.cat(parts), image.shape[1:])[:most]
        overlap = (
            (DETECTOR_OVERLAP if self.head else OVERLAP) if scan.overlap is None else scan.overlap
        )
        wanted = every.log_ratio > thresholds[every.label]
        wanted &= every.correlation > self.least_correlation
        found = suppress(every, wanted, overlap, top_k or math.inf, votes=self.head is not None)
        return replace(found, nearest=None if len(found) else every[:1]), tried

    def peaks(
        self, tile: Tile, score: Score, least: Sequence[float], most: int | None
    ) -> Iterator[Peaks]:
        """For each class, up to ``most`` that may be above its ``least``, and always the best."""
        correlations, textured = self.correlator(tile.maps)
        for kind, members in enumerate(self.members):
            if not score.priors[tile.pose, members].any():
                continue
            step, best = group_size(correlations[0]), torch.full_like(correlations[0], -torch.inf)
            for start in range(members.start, members.stop, step):
                some = slice(start, min(start + step, members.stop))
                best = torch.maximum(best, self._terms(score, tile, correlations, some).amax(0))
            best.masked_fill_(~(tile.usable & textured), -torch.inf)
            around = best.unfold(0, 3, 1).amax(2)
            around = torch.maximum(torch.maximum(around[:, :-2], around[:, 1:-1]), around[:, 2:])
            core = best[1:-1, 1:-1].where(best[1:-1, 1:-1] == around, -torch.inf)
            floor = least[kind] - math.log(members.stop - members.start)
            y, x = ((core >= core.max().clamp(max=floor)) & core.isfinite()).nonzero().T + 1
            if most and len(y) > most:
                y, x = (along[best[y, x].topk(most).indices] for along in (y, x))
            terms = self._terms(score, tile, correlations[:, y, x, None], members)[..., 0].double()
            yield Peaks(
                kind, y, x, terms.logsumexp(0), correlations[members, y, x], terms.argmax(0)
            )

    @as_guest
    @torch.no_grad()
    def score_map(self, image: Tensor, scan: Scan) -> Tensor:
        """(H, W) the best log ratio of the windows that are centred nearest to each pixel."""
        result, score = torch.full(image.shape[1:], -torch.inf), self.score(scan)
        for tile in self.tiles(image, scan):
            correlations, textured = self.correlator(tile.maps)
            terms = (self._terms(score, tile, correlations, members) for members in self.members)
            best = torch.stack([each.logsumexp(0) for each in terms]).amax(0)
            best = best.masked_fill(~(tile.usable & textured), -torch.inf).cpu()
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
        own = score.part(tile.pose, some)
        return own(correlations[some, None], self.count, self.log_prior)[0][:, 0]

    def _boxes(self, tile: Tile, peaks: Peaks, at_scale: float) -> Tensor:
        """Rows for ``_detections``."""
        view, members, ratio = tile.view, self.members[peaks.kind], peaks.log_ratio.cpu()
        correlation = peaks.correlations.gather(0, peaks.template[None])[0].cpu().double()
        template, zeros = members.start + peaks.template, torch.zeros_like(ratio)
        u, v = tile.u[peaks.x.cpu()], tile.v[peaks.y.cpu()]
        scale, angle, mirrored = zeros + at_scale, zeros, zeros
        upright = own = ratio.new_tensor(self.window[::-1]).expand(len(ratio), 2)
        if self.head is not None:
            refined = self.head.refined(
                peaks.kind, template, tile.windows(peaks.y, peaks.x), at_scale
            )
            turns = self.head.angles(members, peaks.correlations)
            shift, upright, own, scale, prior, angle, mirrored = (
                value.cpu().double() for value in (*refined, *turns)
            )
            u, v, ratio = u + shift[:, 0], v + shift[:, 1], ratio + prior
        if self.head is not None and self.head.icons is not None and len(ratio):
            best = ratio.topk(min(CHECKED, len(ratio))).indices
            places = torch.stack([u, v, scale / at_scale], 1)[best].to(view.pixels)
            places, agreement = (
                each.cpu().double()
                for each in matched(self.head.icons[peaks.kind].float(), view, places)
            )
            rows, places = best[is_copy := agreement > LEAST], places[is_copy]
            ratio[rows] += gain_of(agreement[is_copy])
            u[rows], v[rows], correlation[rows] = places[:, 0], places[:, 1], agreement[is_copy]
            shape = self.head.shapes[members.start, :2].cpu()
            upright[rows] = own[rows] = shape * places[:, 2:]
            scale[rows], angle[rows], mirrored[rows] = at_scale * places[:, 2], 0, 0
        if view.mirrored:
            angle, mirrored = -angle, 1 - mirrored
        zoom, (x, y) = ratio.new_tensor(view.zoom[::-1]), view.to_image(u, v)
        pose = template.cpu(), scale, view.rotation + angle, x - 0.5, y - 0.5, *(own / zoom).T
        rest = correlation, mirrored, zeros + peaks.kind, *turned(upright / zoom, view.rotation).T
        return torch.stack([ratio, *pose, *rest], 1)[correlation > 0]

    def _detections(self, rows: Tensor, size: Sequence[int]) -> Detections:
        """Best first, with the upright boxes cut to the image."""
        rows = rows[rows[:, 0].argsort(descending=True, stable=True)]
        centres, halves = rows[:, 4:6] + 0.5, rows[:, 11:] / 2
        whole = torch.cat([centres - halves, centres + halves], 1)
        upright = whole.clamp(min=0).minimum(rows.new_tensor([size[1], size[0]] * 2))
        ratio, template, *pose, mirrored, kind = rows[:, :11].T
        fields = dict(
            zip(
                ("scale", "rotation", "x", "y", "width", "height", "correlation"), pose, strict=True
            )
        )
        found = Detections(
            ratio,
            template.long(),
            **fields,
            mirrored=mirrored.bool(),
            label=kind.long(),
            upright=upright,
            labels=self.labels,
        )
        return found[areas(upright) >= LEAST_SHOWN * areas(whole)]
