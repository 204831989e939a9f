"""Learning a library, layer after layer."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from mlgen.compositions.inference.bottom_up import ascend
from mlgen.compositions.inference.climbing import climb
from mlgen.compositions.inference.grouping import areas_of, group
from mlgen.compositions.inference.regions import pieces_of
from mlgen.compositions.learning import refinement
from mlgen.compositions.learning.planning import layers_needed, mean_count, measure
from mlgen.compositions.learning.search import PROBATION, LearnOptions, Search, advance
from mlgen.compositions.library import CompositionLibrary
from mlgen.compositions.model.layer import Layer
from mlgen.compositions.primitives.draws import Draws
from mlgen.compositions.primitives.elements import MAX_POINTS, Elements
from mlgen.compositions.primitives.sources import GradientEdgels, Primitives
from mlgen.core.devices import resolve_device
from mlgen.core.errors import InputError
from mlgen.core.guest import as_guest
from mlgen.core.images.patches import Patches

MAX_IMAGES = 2000  # of a larger set, a random sample is used
MAX_POOL_NUMBERS = 2**26
MAX_POOL_POINTS = 2**20
WANTED_COPIES = 400  # a small set is thinned several times over, to give about this many
MAX_COPIES = 16
SETTLING_FACTOR = 3  # the last iterations see more areas, as nothing averages their noise away
REPAIR_POINTS = 20_000  # in an iteration
REPAIR_POOL = 3  # iterations' worth of images, whose lower layers are found once
MAX_LAYERS = 8


@dataclass(frozen=True)
class Step:
    """One iteration's record."""

    number: int  # counts from 1, over all layers
    layer: int  # counts from 1
    stage: str
    size: int  # compositions in the layer, afterwards
    log_ratio: float  # the mean over areas, against pure clutter
    unmodelled: float  # the share of elements that were left as clutter


class Learner:
    """Iterate over it to learn; ``library`` is the result so far. Making one checks the input.

    Args:
        layers, search, steps: another learner's attributes, to continue from where it was.
    """

    @as_guest
    def __init__(
        self,
        images: Any,
        primitives: Primitives | None = None,
        options: LearnOptions | None = None,
        layers: Sequence[Layer] = (),
        search: Search | None = None,
        steps: Sequence[Step] = (),
    ) -> None:
        self.options, primitives = options or LearnOptions(), primitives or GradientEdgels()
        self.device = resolve_device(self.options.device)
        data = primitives.read(images)
        self.primitives = primitives.fitted(data, self.options.seed)
        self.options = self.options.completed(self.primitives.fills_frame)
        self.data = self.primitives.read(data)
        self.points, self.copies = self._pool(self.data)
        self.layers = [layer.changed().to(self.device) for layer in layers]
        self.search, self.steps = search or Search("done"), list(steps)

    @property
    def library(self) -> CompositionLibrary:
        return CompositionLibrary(self.primitives, [layer.changed() for layer in self.layers]).cpu()

    def finish(self) -> CompositionLibrary:
        """Run whatever is left. The library then also shows what its parts look like."""
        for _ in self:
            pass
        return self.library.to(self.device).describe_(self.data).cpu()

    @as_guest
    def __iter__(self) -> Iterator[Step]:
        elements = self.points
        for depth in range(MAX_LAYERS):
            needed = min(layers_needed(elements), MAX_LAYERS - depth)
            if needed == 0:
                break
            if depth == len(self.layers):
                scale = measure(elements, needed, self._draws("scale", depth))
                self.layers.append(Layer.blank(scale, 0, elements.evidence.shape[2], self.device))
                self.search = Search()
            while depth == len(self.layers) - 1 and self.search.stage not in ("done", "repair"):
                yield self._step(elements)
            if needed == 1:
                break
            elements = self._ascend(elements, depth)

        if self.search.stage == "done" and self.steps[-1].stage != "repair":
            self.search = Search("repair", born=(-PROBATION,) * len(self.layers[-1]))
        while self.search.stage == "repair" and self.options.repair_iterations:
            yield self._step(self.points)

    @torch.no_grad()
    def _step(self, elements: Elements) -> Step:
        stage, layer = self.search.stage, self.layers[-1]
        draws = self._draws("step", len(self.steps))
        if stage == "repair":
            drawn = self._for_repair(draws)
            result = refinement.refine(self.layers, self.search, *drawn, self.options, draws)
        else:
            wanted = self.options.areas * (SETTLING_FACTOR if stage == "settle" else 1)
            count = math.ceil(wanted * layer.scale.rate / mean_count(elements))
            sample = elements[draws.subset(len(elements), count)]
            ranks = draws.permutations(len(sample), sample.width)
            areas = areas_of(sample, group(sample, layer.scale.radius, ranks))
            result = advance(layer, self.search, areas, self.options, draws)
        layer, search = result
        number, depth = len(self.steps) + 1, len(self.layers)
        step = Step(number, depth, stage, len(layer), search.log_ratio, search.unmodelled)
        self.layers[-1], self.search, self.steps = layer, search, [*self.steps, step]
        return step

    def _for_repair(self, draws: Draws) -> tuple[Elements, Elements]:
        """Some images' primitives, and for each the instances of its copies below the top."""
        points, below = self._repair_pool
        settling = self.search.in_stage >= self.options.repair_iterations - 2
        rows = draws.subset(len(points), len(points) if settling else self._repaired_at_once)
        groupings = torch.arange(refinement.GROUPINGS, device=self.device)
        return points[rows], below[(len(groupings) * rows[:, None] + groupings).flatten()]

    @property
    def _repaired_at_once(self) -> int:
        return min(self.options.areas // 2, math.ceil(REPAIR_POINTS / mean_count(self.points)))

    @cached_property
    def _repair_pool(self) -> tuple[Elements, Elements]:
        draws, count = self._draws("repair", 0), refinement.GROUPINGS
        rows = draws.subset(len(self.points), REPAIR_POOL * self._repaired_at_once)[:, None]
        others = rows + torch.arange(count, device=self.device)
        points = self.points[(rows - rows % self.copies + others % self.copies).flatten()]
        seeds = iter(draws.generator.integers(2**31, size=len(points)).tolist())
        rungs = [
            climb(self.layers[:-1], own, count, next(seeds))[-1] for own in points.batches(count)
        ]
        return points[::count], Elements.join(rungs)

    @torch.no_grad()
    def _ascend(self, elements: Elements, depth: int) -> Elements:
        draws, layer = self._draws("ascend", depth), self.layers[depth]
        found = [ascend(layer, b, draws.permutations(len(b), b.width)) for b in elements.batches()]
        return Elements.join(found)

    def _pool(self, data: Patches) -> tuple[Elements, int]:
        """The primitives to learn from, without blank images, and the copies of each image."""
        if not len(data):
            raise InputError("there are no images to learn from")
        largest = min(MAX_POINTS, max(math.prod(g.pixels.shape[1:]) for g in data.groups) + 1)
        rows = min(MAX_IMAGES, MAX_POOL_NUMBERS // (largest * self.primitives.n_types))
        draws = Draws(torch.device("cpu"), self.options.seed, "pool")
        if len(data) > rows:
            data = data.select(draws.permutations(1, len(data))[0] < rows)
        copies = min(MAX_COPIES, math.ceil(min(WANTED_COPIES, rows) / len(data)))
        batches = self.primitives.batches(data, copies, self.options.seed, self.device)
        pieces = (piece for batch in batches for piece in pieces_of(batch.points, copies, 0))
        points = Elements.join([self.primitives.for_layers(piece.points) for piece in pieces])
        if layers_needed(points) == 0:
            raise InputError(
                "the images have hardly any edges or points, so there is nothing to compose; "
                "check them, or lower `spacing`"
            )
        if not (points.centres != points.centres[:, :1]).any(2)[points.present].any():
            raise InputError("each image has all its points at one place; check their x and y")
        images = points.present[::copies, 0].nonzero()
        most = max(1, MAX_POOL_POINTS // (points.width * copies))
        images = images[self._draws("pool", 0).subset(len(images), most)]
        kept = images * copies + torch.arange(copies, device=self.device)
        return points[kept.flatten()], copies

    def _draws(self, purpose: str, counter: int) -> Draws:
        return Draws(self.device, self.options.seed, purpose, counter)


def compose(
    images: Any, primitives: Primitives | None = None, **options: Any
) -> CompositionLibrary:
    """Learn a library from images, or with ``OwnPoints()`` from tables of points.

    The options are those of ``LearnOptions``. The library comes back on the CPU.
    """
    return Learner(images, primitives, LearnOptions(**options)).finish()
