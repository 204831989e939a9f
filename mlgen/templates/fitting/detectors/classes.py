"""One class: its poses, its templates and its boxes, from all its examples or from some folds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from mlgen.templates.fitting.detectors.examples import Example, Studio
from mlgen.templates.fitting.detectors.refinement import refined, regression, split
from mlgen.templates.fitting.detectors.scenes import FOLDS
from mlgen.templates.fitting.detectors.stationary import Whitening
from mlgen.templates.fitting.detectors.symmetries import (
    GROUPS,
    POSES,
    Alignment,
    elongation,
    turns_of,
)
from mlgen.templates.scanning.head import turned
from mlgen.templates.scanning.tiles import Tile
from mlgen.templates.sphere import standardize

ALIGNED = 20  # examples that the poses are chosen on
DRAWN = 600  # varied examples that the templates are refined on
EXAMPLES_A_TEMPLATE = 25
# A further symmetry must show in held-out examples. Boxes get the benefit of the doubt, as ten of
# them may well face one way; crops that were made alike do not.
DOUBT = {True: -0.05, False: 0.02}
LOOSE = 300  # badly framed ones, from which the boxes' regression learns too
GROUNDS = 250  # random windows that are varied as the examples are
ELONGATED, STANDARD_ERRORS = 0.3, 4  # of the mean log aspect
WORST = 900  # false alarms that it learns from, with a third as many others


class Alarms(NamedTuple):
    """Peaks of a scan that are not on a box of the class, best first."""

    correlations: Tensor
    folds: Tensor
    places: list[tuple[Tile, int, int]]


@dataclass(frozen=True)
class Learned:
    templates: Tensor  # (M, D)
    regressor: Tensor
    intercept: Tensor
    turns: Tensor  # as ``BoxHead`` has them
    shapes: Tensor


def _lie_one_way(examples: Sequence[Example]) -> bool:
    """Whether the boxes are tall, or wide, too consistently for things that turn."""
    aspects = torch.stack([example.sides for example in examples]).log().diff()[:, 0]
    mean, deviation = aspects.mean().abs(), aspects.std(correction=0)
    return bool(mean > max(ELONGATED, STANDARD_ERRORS * deviation / len(aspects) ** 0.5))


class ClassFit:
    """Making one aligns the examples under every group of poses. Then ``choose``, and ``learn``."""

    def __init__(
        self, examples: list[Example], studio: Studio, whitening: Whitening, most: int
    ) -> None:
        self.examples, self.studio, self.whitening = examples, studio, whitening
        self.variants = max(1, min(most, len(examples) // EXAMPLES_A_TEMPLATE))
        # Crops take the folds in turn, so an even step would leave some folds out.
        step = -(-len(examples) // ALIGNED)
        self.aligned = examples[:: step + (step % 2 == 0 and not studio.framing.margin)]
        count, self.folds = len(self.aligned), torch.tensor([each.fold for each in self.aligned])
        maps = studio.draw(self.aligned, POSES.repeat_interleave(count), varied=False).maps
        self.white = whitening(maps).unflatten(0, (len(POSES), count)).transpose(0, 1).contiguous()
        rows = self.white.flatten(0, 1)
        products = (rows @ rows.T).view(count, len(POSES), count, -1)
        groups = list(GROUPS.items())[
            : 2 if studio.framing.margin and _lie_one_way(examples) else None
        ]
        self.groups = {name: Alignment(self.white, products, own) for name, own in groups}
        self.is_validated = len(self.folds.unique()) > 1

    def candidates(self) -> list[Tensor]:
        """Each group's closed-form templates, whose products with windows are whitened ones."""
        every = self._used(self.folds, None)
        return [self.whitening.filters(own.means(every)) for own in self.groups.values()]

    def choose(self, alarms: Sequence[Alarms]) -> None:
        """Keep the group whose held-out examples stand highest above its worst false alarms."""
        merits = []
        for index, (alignment, own) in enumerate(zip(self.groups.values(), alarms, strict=True)):
            held = [torch.zeros(0)]
            for fold in self.folds.unique().tolist():
                means = alignment.means(self._used(self.folds, fold))
                held.append((self.white[self.folds == fold, 0] @ means.T).amax(1))
            worst = (
                own.correlations[: max(10, len(self.examples))].mean().nan_to_num(0).clamp(min=0.02)
            )
            merits.append(
                float(torch.cat(held).mean() / worst)
                + DOUBT[not self.studio.framing.margin] * (index > 0)
            )
        best = int(np.argmax(merits)) if self.is_validated else 0
        self.name = list(self.groups)[best]
        self._gather(self.groups[self.name], alarms[best])

    def learn(self, fold: int | None, more: Sequence[Tensor]) -> Learned:
        """Without this ``fold``. ``more`` are further windows that are not of the class."""
        alignment, drawn, generator = self.groups[self.name], self.drawn, self.studio.generator
        used, means = self._used(drawn.folds, fold), alignment.means(self._used(self.folds, fold))
        variants = self.variants if len(means) <= 2 else 1
        if variants > 1:
            means = split(means, self.white_drawn[used], variants, generator)
        others = torch.cat(
            [self.others[self.other_folds != (-1 if fold is None else fold)], self.decoys, *more]
        )
        start, are_copies = normalize(self.whitening.filters(means)), self.studio.framing.are_copies
        templates = refined(start, self.units[used], others, are_copies, generator)
        turns, shapes = self._shapes(
            alignment.group.repeat_interleave(variants), self._used(self.folds, fold)
        )
        rows, shifts, sides = self.units[used], drawn.shifts[used], drawn.sides[used]
        if self.loose is not None:
            also = self._used(self.loose.folds, fold)
            rows = torch.cat([rows, standardize(self.loose.maps[also]).flatten(1)])
            shifts, sides = (
                torch.cat([shifts, self.loose.shifts[also]]),
                torch.cat([sides, self.loose.sides[also]]),
            )
        usual = shapes[(rows @ templates.T).argmax(1), :2]
        targets = torch.cat([shifts / self.studio.framing.size, (sides / usual).log()], 1)
        return Learned(templates, *regression(rows, targets), turns, shapes)

    def _used(self, folds: Tensor, fold: int | None) -> Tensor:
        is_held = folds == (fold if fold is not None and self.is_validated else -1)
        return ~is_held

    def _gather(self, alignment: Alignment, alarms: Alarms) -> None:
        """The windows that refinement learns from."""
        studio, examples = self.studio, self.examples
        shape, slants = self._elongation(self._used(self.folds, None))
        if shape.any():  # turning a box takes its slant, which only the aligned examples have
            examples = [
                replace(e, slant=float(s)) for e, s in zip(self.aligned, slants, strict=True)
            ]
        poses = alignment.group[
            torch.randint(len(alignment.group), (DRAWN,), generator=studio.generator)
        ]
        self.drawn = studio.draw(examples, poses, varied=True)
        self.units = standardize(self.drawn.maps).flatten(1)
        if self.variants > 1:
            self.white_drawn = self.whitening(self.drawn.maps)
        rest = WORST + torch.randperm(
            max(0, len(alarms.places) - WORST), generator=studio.generator
        )
        rows = [*range(min(WORST, len(alarms.places))), *rest[: WORST // 3].tolist()]
        windows = [tile.windows(y, x).cpu() for tile, y, x in (alarms.places[row] for row in rows)]
        self.others = standardize(torch.stack(windows)).flatten(1) if rows else self.units[:0]
        self.other_folds, self.decoys = alarms.folds[rows], self.units[:0]
        self.loose = None
        if studio.framing.margin:
            self.loose = studio.draw(examples, poses[:LOOSE], varied=True, loose=True)
            grounds = standardize(studio.varied_grounds(GROUNDS)).flatten(1)
            self.others = torch.cat([self.others, grounds])
            self.other_folds = torch.cat([self.other_folds, torch.full((GROUNDS,), FOLDS)])
        if recoloured := self._recoloured():
            self.decoys = standardize(studio.draw(recoloured, poses[:100], True).maps).flatten(1)

    def _recoloured(self) -> list[Example]:
        """Copies of one crop cannot show that its hue may vary, so other hues are not it."""
        if not self.studio.framing.are_copies or self.studio.extractor.channels != 3:
            return []
        vivid = [e for e in self.aligned if (e.pixels[0, :3].std(0) * e.pixels[0, 3]).mean() > 0.1]
        return [
            replace(e, pixels=e.pixels[:, order])
            for e in vivid
            for order in ([1, 2, 0, 3], [2, 0, 1, 3])
        ]

    def _elongation(self, used: Tensor) -> tuple[Tensor, Tensor]:
        if len(self.groups[self.name].group) < len(POSES):
            return torch.zeros(2), torch.zeros(0)
        sides = torch.stack([example.sides for example in self.aligned])[used]
        return elongation(sides, self.groups[self.name].poses(used))

    def _shapes(self, poses: Tensor, used: Tensor) -> tuple[Tensor, Tensor]:
        framing, turns, (shape, _) = self.studio.framing, turns_of(poses), self._elongation(used)
        upright = own = framing.shapes[self.examples[0].kind].expand(len(poses), 2)
        if len(poses) == len(POSES):
            own = framing.size * (1 + shape.norm() * torch.tensor([1, -1])).sqrt().expand_as(own)
        if shape.any():  # the angle is then that of the long axis
            turns[:, 0] -= (1 - 2 * turns[:, 1]) * torch.atan2(shape[1], shape[0]).rad2deg() / 2
            upright = turned(own, turns[:, 0])
        turns[:, 0] = 180 - (180 - turns[:, 0]) % 360
        return turns, torch.cat([upright, own], 1)
