"""The steps from annotated images to a detector with a threshold, in their order."""

import copy
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, compress
from typing import Any, cast

import torch
from torch import Tensor

from mlgen.core.boxes import overlaps
from mlgen.core.devices import resolve_device
from mlgen.core.errors import InputError
from mlgen.core.guest import as_guest
from mlgen.core.seeds import seeded
from mlgen.templates.backgrounds.simple import KEPT_PATCHES, Background, Recorded
from mlgen.templates.fitting.detectors.classes import Alarms, ClassFit, Learned
from mlgen.templates.fitting.detectors.examples import Example, Studio, context_pixels, gathering
from mlgen.templates.fitting.detectors.framing import Framing
from mlgen.templates.fitting.detectors.reading import Annotations
from mlgen.templates.fitting.detectors.scenes import FOLDS, backgrounds_of, scenes_of
from mlgen.templates.fitting.detectors.stationary import Whitening
from mlgen.templates.fitting.detectors.symmetries import GROUPS
from mlgen.templates.fitting.options import FitOptions
from mlgen.templates.front_ends.colour_gradients import ColourGradients
from mlgen.templates.front_ends.extractor import Extractor
from mlgen.templates.front_ends.projection import LEAST_STRIDE, Projection
from mlgen.templates.models.detector import Detector
from mlgen.templates.poses.table import Poses
from mlgen.templates.scanning.calibration import (
    KEPT_SCORES,
    LOWEST,
    Calibration,
    against_false_alarms,
    best_threshold,
    for_all_folds,
    just_above,
    with_unboxed,
)
from mlgen.templates.scanning.evaluation import Evaluation
from mlgen.templates.scanning.head import BoxHead
from mlgen.templates.scanning.scan import Scan
from mlgen.templates.scanning.scanner import Scanner
from mlgen.templates.scanning.tiles import Tile
from mlgen.templates.scoring.densities import solve_rate
from mlgen.templates.scoring.parameters import Parameters
from mlgen.templates.sphere import standardize

# Of all the scenes' views together, for a front end with fine cells and for one with coarse ones.
FINE_PIXELS, COARSE_PIXELS, CROP_SHARE = 40e6, 14e6, 0.25
MAX_EXAMPLES = 400  # of a class
PROJECTED_GROUNDS, PROJECTED_THINGS = 120, 40
MINED = 6000  # peaks of each candidate
NOT_IT = 0.3  # a window that overlaps every box of its class by less is a false alarm
LEAST_SIGMA = 0.02


@dataclass(frozen=True)
class ClassReport:
    n_examples: int
    poses: str
    n_templates: int
    scales: tuple[float, float]
    threshold: float
    is_validated: bool  # false if no example could be held out


@dataclass(frozen=True)
class DetectorReport:
    classes: dict[str, ClassReport]
    evaluation: Evaluation | None  # cross-validated by image; crops have none

    def __str__(self) -> str:
        lines = [
            f"{label}: {own.n_examples} examples; poses: {own.poses}; "
            f"templates: {own.n_templates}; scales {own.scales[0]:.2f} to {own.scales[1]:.2f}; "
            f"threshold {own.threshold:.1f}."
            + ("" if own.is_validated else " No example could be held out.")
            for label, own in self.classes.items()
        ]
        held_out = ["On held-out images:", str(self.evaluation)] if self.evaluation else []
        return "\n".join(lines + held_out)


class DetectorFit:
    """Making one reads and checks the input. ``finish`` does the work, and changes the model."""

    @as_guest
    @torch.no_grad()
    def __init__(
        self,
        model: Detector,
        images: Any,
        background: Background | None,
        options: FitOptions,
        boxes: Any = None,
        labels: Sequence[str] | None = None,
    ) -> None:
        self.model, self.generator = model, seeded(options.seed)
        self.given = given = Annotations(
            images,
            boxes,
            labels,
            model.asked["channels"] or (model.channels if model.asked["own"] else None),
        )
        front_end = model.front_end if model.asked["own"] else ColourGradients(given.channels)
        self.device = resolve_device(options.device)
        self.front_end: Any = copy.deepcopy(front_end).to(self.device, torch.float32)  # type: ignore[union-attr]
        self.raw = Extractor(
            self.front_end, None, given.channels, torch.empty(0, device=self.device)
        )
        self.gather = gathering(self.raw.stride)
        self.framing = Framing.of(given, self.raw.stride * self.gather)
        self.photographs = background.source if background else None
        self._read(background)

    def _read(self, background: Background | None) -> None:
        given, framing, stride = self.given, self.framing, self.raw.stride * self.gather
        others = list(backgrounds_of(background, given.channels, given.are_crops, self.generator))
        budget = (FINE_PIXELS if stride <= LEAST_STRIDE else COARSE_PIXELS) / framing.work
        self.zoom, count = framing.zoom, len(others) + (0 if given.are_crops else len(given.rows))
        if given.are_crops:
            # Photographs look alike at any scale, and large things would leave few windows in them.
            budget *= CROP_SHARE
            self.zoom = max(
                self.zoom, min(1.0, math.sqrt(budget / sum(o.image[0].numel() for o in others)))
            )
        split_up = partial(
            scenes_of,
            size=framing.size / self.zoom,
            allowed=budget / self.zoom**2 / count,
            generator=self.generator,
        )
        self.scenes = [s for n, own in enumerate(others) for s in split_up(own, fold=n % FOLDS)[0]]
        reach = 0.7 * math.hypot(
            *(stride * side + 2 * context_pixels(self.raw) for side in framing.cells)
        )
        self.examples: list[list[Example]] = [[] for _ in given.labels]
        share, seen = (MAX_EXAMPLES / given.kinds.bincount()).tolist(), Counter[int]()
        n_boxed, number = (
            len({self.given.boxes.names[row] for _, rows in given.rows.values() for row in rows}),
            0,
        )
        for own in given:
            folds = torch.full_like(
                own.kinds, seen[int(own.kinds[0])] % FOLDS if given.are_crops else 0
            )
            if not given.are_crops:
                scenes, folds = split_up(own, fold=number % FOLDS if n_boxed > 1 else None)
                self.scenes, number = self.scenes + scenes, number + bool(len(own.kinds))
            for row, kind in enumerate(own.kinds.tolist()):
                seen[kind] += 1
                if len(self.examples[kind]) < seen[kind] * share[kind]:
                    self.examples[kind].append(
                        Example.of(own, row, int(folds[row]), framing.size, reach)
                    )

    @as_guest
    @torch.no_grad()
    def finish(self) -> DetectorReport:
        self.studio = self._studio()
        projection = cast(Projection, self.studio.extractor.projection)
        self.shape = (len(projection.bias), *self.framing.cells)
        blank = self._scanner(
            [torch.ones(1, math.prod(self.shape))] * len(self.examples), range(len(self.examples))
        )
        self.tiles = [list(blank.tiles(scene.image, Scan())) for scene in self.scenes]
        if not any(self.tiles):
            raise InputError("the images are too small or too blank to learn a background from")
        whitening = Whitening(
            list(chain(*self.tiles)), projection.floor, self.framing.cells, self.generator
        )
        most = self.model.asked["n_templates"]
        fits = [ClassFit(examples, self.studio, whitening, most) for examples in self.examples]
        for kind, fit in enumerate(fits):
            fit.choose(self._alarms(kind, fit.candidates()))

        folds = sorted(
            {scene.fold for scene in self.scenes} | {e.fold for e in chain(*self.examples)}
        )
        learned = {
            fold: [fit.learn(fold, self._rivals(fits, fit, fold)) for fit in fits]
            for fold in [*folds, None]
        }
        grounds = self.studio.grounds(KEPT_PATCHES)
        held = [
            self._held_out(fit, {fold: learned[fold][kind] for fold in folds})
            for kind, fit in enumerate(fits)
        ]
        units = standardize(self.studio.maps(grounds)).flatten(1)
        sigmas = torch.stack(
            [(units @ own.templates.T).square().mean().sqrt() for own in learned[None]]
        ).clamp(min=LEAST_SIGMA)
        rates = solve_rate(torch.stack([own.mean() for own in held]).double().clamp(min=0))
        models = {fold: self._detector(own, rates, sigmas) for fold, own in learned.items()}

        calibration, evaluation = self._calibrated(models, fits, held)
        self._complete(model := models[None], fits, grounds)
        if self.given.are_crops and self.photographs is not None:
            # The scenes are a small and enlarged part of them, which says too little about a rate.
            counted = model.calibrate_(self.photographs, self.device)
            calibration = replace(counted, defaults=calibration.defaults)
        model.calibration = calibration
        self.model.become_(model)
        reports = {}
        for kind, (label, fit) in enumerate(zip(model.labels, fits, strict=True)):
            scales = list(compress(self.framing.scales, self.framing.ranges[kind]))
            counts = (
                int((self.given.kinds == kind).sum()),
                fit.name,
                len(learned[None][kind].templates),
            )
            reports[label] = ClassReport(
                *counts, (scales[0], scales[-1]), calibration.defaults[kind], fit.is_validated
            )
        return DetectorReport(reports, evaluation)

    def _studio(self) -> Studio:
        """With a projection that is learned from the scenes and the examples."""
        cells = self.gather * self.framing.cells[0], self.gather * self.framing.cells[1]
        raw = Studio(
            replace(self.framing, cells=cells), self.raw, self.scenes, self.zoom, self.generator
        )
        grounds = raw.grounds(PROJECTED_GROUNDS)
        self.raw.fit_(grounds)
        poses = GROUPS["mirrored"].repeat(PROJECTED_THINGS // 2)
        things = torch.cat(
            [
                raw.draw(own[:: 1 + len(own) // len(poses)], poses, True).maps
                for own in self.examples
            ]
        )
        parts = getattr(self.front_end, "parts", ())
        projection = Projection.fitted(raw.maps(grounds), things, parts, self.gather).to(
            self.device
        )
        extractor = Extractor(self.front_end, None, self.raw.channels, self.raw.like, projection)
        return Studio(self.framing, extractor, self.scenes, self.zoom, self.generator)

    def _head(
        self, counts: Sequence[int], kinds: Iterable[int], icons: Tensor | None = None
    ) -> BoxHead:
        """With so many templates for each of some classes."""
        framing, kinds = self.framing, list(kinds)
        labels = [self.given.labels[kind] for kind in kinds]
        head = BoxHead(
            labels,
            framing.scales,
            framing.size,
            sum(counts),
            math.prod(self.shape),
            None if icons is None else list(icons.shape[1:]),
            framing.bases,
        )
        head.icons = icons
        head.classes.copy_(torch.arange(len(counts)).repeat_interleave(torch.tensor(counts)))
        head.ranges.copy_(framing.ranges[kinds][head.classes])
        head.size_priors.copy_(framing.size_priors[kinds])
        return head

    def _box(self, zoom: float) -> tuple[float, float]:
        return self.studio.window[0] / zoom, self.studio.window[1] / zoom

    def _scanner(self, templates: Sequence[Tensor], kinds: Iterable[int]) -> Scanner:
        head = self._head(list(map(len, templates)), kinds).to(self.device)
        parameters = Parameters.initial(
            torch.cat(list(templates)).view(-1, *self.shape).to(self.device), Poses()
        )
        return Scanner(parameters, head.table(), self.studio.extractor, self._box(self.zoom), head)

    def _alarms(self, kind: int, candidates: Sequence[Tensor]) -> list[Alarms]:
        """Of each set of closed-form templates, in the units of whitened products."""
        scanner = self._scanner(candidates, [kind] * len(candidates))
        peaks_in, lengths = scanner.plan(Scan()).peaks, [own.norm(dim=1) for own in candidates]
        total = sum(tile.count for tile in chain(*self.tiles))
        found: list[list[tuple[float, int, tuple[Tile, int, int]]]] = [[] for _ in candidates]
        for scene, tiles in zip(self.scenes, self.tiles, strict=True):
            for tile in tiles:
                most = 30 + MINED * tile.count // total
                for peaks in peaks_in(tile, most):
                    y, x = peaks.y.cpu(), peaks.x.cpu()
                    centres = torch.stack(tile.view.to_image(tile.u[x], tile.v[y]), 1).float()
                    half = self.framing.shapes[kind] / tile.view.zoom[0] / 2
                    boxes = torch.cat([centres - half, centres + half], 1)
                    free = (overlaps(boxes, scene.corners[scene.kinds == kind]) < NOT_IT).all(1)
                    products = (peaks.correlations.cpu() * lengths[peaks.kind]).amax(1)
                    rows = zip(*(values[free].tolist() for values in (products, y, x)), strict=True)
                    found[peaks.kind] += [(value, scene.fold, (tile, *at)) for value, *at in rows]  # type: ignore[misc]
        ranked = (sorted(own, key=lambda row: -row[0]) for own in found)
        return [
            Alarms(
                torch.tensor([r[0] for r in own]),
                torch.tensor([r[1] for r in own]),
                [r[2] for r in own],
            )
            for own in ranked
        ]

    def _rivals(self, fits: Sequence[ClassFit], fit: ClassFit, fold: int | None) -> list[Tensor]:
        """With boxes, the other classes' things are in the scenes already."""
        others = [other for other in fits if other is not fit and self.given.are_crops]
        return [
            o.units[o.drawn.folds != (-1 if fold is None else fold)][: 600 // len(others)]
            for o in others
        ]

    def _held_out(self, fit: ClassFit, by_fold: dict[int, Learned]) -> Tensor:
        """The varied examples' best correlations with the templates that did not see them."""
        return torch.cat(
            [
                (fit.units[fit.drawn.folds == fold] @ own.templates.T).amax(1)
                for fold, own in by_fold.items()
            ]
        )

    def _detector(self, classes: Sequence[Learned], rates: Tensor, sigmas: Tensor) -> Detector:
        counts = torch.tensor([len(own.templates) for own in classes])
        extractor, icons = self.studio.extractor, None
        if self.framing.are_copies:
            icons = torch.stack([self.studio.icon(own[0]) for own in self.examples])
        head = self._head(counts.tolist(), range(len(classes)), icons)
        head.regressors.copy_(torch.stack([own.regressor for own in classes]))
        head.intercepts.copy_(torch.stack([own.intercept for own in classes])[head.classes])
        head.turns.copy_(torch.cat([own.turns for own in classes]))
        head.shapes.copy_(torch.cat([own.shapes for own in classes]))
        kinds = head.classes.clone()
        with torch.random.fork_rng(devices=[]):
            model = Detector.learned(
                self.framing.cells,
                extractor.channels,
                self.front_end,
                extractor.projection,
                head,
                self.framing.margin,
            )
        model.templates.copy_(
            standardize(torch.cat([own.templates for own in classes]).view(-1, *self.shape))
        )
        model.weights.copy_(1 / (len(classes) * counts[kinds]))
        model.rates.copy_(rates[kinds])
        model.sigmas.copy_(sigmas[kinds])
        model.box_size = self._box(self.zoom)
        return model

    def _calibrated(
        self, models: dict[int | None, Detector], fits: Sequence[ClassFit], held: Sequence[Tensor]
    ) -> tuple[Calibration, Evaluation | None]:
        """Each scene is scanned by the model that saw nothing of its fold."""
        scanners, found = {fold: model.scanner() for fold, model in models.items()}, []
        for scene, tiles in zip(self.scenes, self.tiles, strict=True):
            most = len(fits) * max(30, 2000 // len(self.scenes)) + 2 * len(scene.kinds)
            found.append(
                scanners[scene.fold].detect(scene.image, Scan(), -math.inf, most, tiles)[0]
            )

        def evaluated(thresholds: Sequence[float]) -> Evaluation:
            evaluation = Evaluation(self.given.labels, thresholds)
            for s, own in zip(self.scenes, found, strict=True):
                evaluation.add(s.name, s.image, own, s.corners, s.kinds, s.core, s.weight)
            return evaluation

        every, thresholds, alarms = evaluated([-math.inf] * len(fits)), [], []
        defaults = []
        for kind, fit in enumerate(fits):
            ranking = with_unboxed(boxed := every.ranking(kind))
            # Things that nobody boxed were learned as false alarms, which lowers their like.
            rises = not self.given.are_crops and ranking is boxed
            alarms.append(ranking.scores[~ranking.hits])
            if not ranking.hits.any():
                ratios = partial(scanners[None].log_ratios, kind)
                decoys = (
                    fit.decoys
                    @ models[None].templates.cpu()[scanners[None].members[kind]].flatten(1).T
                ).amax(1)
                ranking = against_false_alarms(
                    ratios(held[kind]), torch.cat([alarms[-1], ratios(decoys)])
                )
            is_capped = self.given.are_crops and not self.given.are_copies
            cap = just_above(alarms[-1]) if is_capped else math.inf
            thresholds.append(best := min(best_threshold(ranking), cap))
            defaults.append(for_all_folds(best, boxed.n_true) if rises else best)
        scores = (
            torch.cat([*alarms, torch.tensor([LOWEST + 1, LOWEST])]).sort(descending=True).values
        )
        windows = sum(tile.count for tile in chain(*self.tiles))
        calibration = Calibration(scores[:KEPT_SCORES].float(), windows, defaults)
        return calibration, None if self.given.are_crops else evaluated(thresholds)

    def _complete(self, model: Detector, fits: Sequence[ClassFit], grounds: Tensor) -> None:
        """What the model shows and samples."""
        assert model.means is not None
        for members, fit in zip(model.scanner().members, fits, strict=True):
            # Every template has a picture, also one that is nearest to no example.
            shares = (30 * fit.units @ model.templates.cpu()[members].flatten(1).T).softmax(1)
            sums = shares.T @ standardize(fit.drawn.images).flatten(1)
            model.means[members] = standardize(sums.view(-1, *model.means.shape[1:])).to(
                model.means
            )
        model.box_size = self._box(self.framing.zoom)
        model.background = Recorded(standardize(self.studio.within(grounds)[:64]).half())
        model.mark_fitted_()
