"""The windows of a tile that score higher than their neighbours."""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlgen.templates.scanning.tiles import Tile
from mlgen.templates.scoring.correlator import Correlator, group_size
from mlgen.templates.scoring.score import Score, window_log_priors

LEVELS = 1001  # of the correlation, in the table from a log ratio back to it


class Peaks(NamedTuple):
    """Local maxima of one class's score in a tile."""

    kind: int
    y: Tensor
    x: Tensor
    correlations: Tensor  # (n, the class's templates and their further directions)


class EveryWindow:
    """For each class, finds up to ``most`` peaks that may be above its ``least``, and the best."""

    def __init__(
        self, correlator: Correlator, score: Score, members: Sequence[slice], least: Sequence[float]
    ) -> None:
        self.correlator, self.score, self.members = correlator, score, members
        self.rank = len(correlator.templates) // len(score.rates)
        self.count = score.rates.new_tensor(correlator.templates[0].numel())
        self.log_prior = window_log_priors(self.count, torch.ones_like(self.count))
        self.floors = [
            at - math.log(own.stop - own.start) for at, own in zip(least, members, strict=True)
        ]
        self.is_sought = [score.priors[:, own].any(1).tolist() for own in members]

    def __call__(self, tile: Tile, most: int | None) -> Iterator[Peaks]:
        products, factors = self.correlator(tile.maps)
        left_out = ~tile.usable | (factors == 0)
        for kind in self.sought(tile):
            best = self._best(tile, products, factors, kind).masked_fill_(left_out, -torch.inf)
            core = best[1:-1, 1:-1]
            around = best[:-2].maximum(best[1:-1]).maximum(best[2:])
            around = around[:, :-2].maximum(around[:, 1:-1]).maximum(around[:, 2:])
            bound = core.max().clamp(max=self.floors[kind]).clamp(min=torch.finfo(best.dtype).min)
            y, x = (core >= around.maximum(bound)).nonzero().T + 1
            if most and len(y) > most:
                kept = best[y, x].topk(most).indices
                y, x = y[kept], x[kept]
            if len(y):
                own = products[self.rows_of(self.members[kind]), y, x] * factors[y, x]
                yield Peaks(kind, y, x, own.T)

    def sought(self, tile: Tile) -> list[int]:
        return [kind for kind, own in enumerate(self.is_sought) if own[tile.pose]]

    def terms(self, pose: int, correlations: Tensor, some: slice) -> Tensor:
        """(templates, Y, X) log ratios, from those templates' (rows, Y, X) correlations."""
        own = self.score.part(pose, some)
        return own(correlations[None, ..., None], self.count, self.log_prior)[0][0, ..., 0]

    def log_ratios(self, kind: int, correlations: Tensor) -> Tensor:
        """Of windows that have these (n,) correlations with one of a detector's templates."""
        first, pose = self.members[kind].start, self.is_sought[kind].index(True)
        grid = correlations.to(self.count)[None, None]
        return self.terms(pose, grid, slice(first, first + 1))[0, 0]

    def rows_of(self, templates: slice) -> slice:
        """The correlator's rows for these templates and their further directions."""
        return slice(templates.start * self.rank, templates.stop * self.rank)

    def _best(self, tile: Tile, products: Tensor, factors: Tensor, kind: int) -> Tensor:
        """(Y, X) the log ratio of a class's best template."""
        members, step = self.members[kind], group_size(factors)
        groups = (
            slice(n, min(n + step, members.stop)) for n in range(members.start, members.stop, step)
        )
        terms = (
            self.terms(tile.pose, products[self.rows_of(own)] * factors, own).amax(0)
            for own in groups
        )
        return reduce(torch.maximum, terms)


class PromisingWindows(EveryWindow):
    """Tries a quarter of the windows, and then spreads out from those that show promise.

    It is for a detector on a CPU, where all of a class's templates score alike.
    """

    def __init__(
        self,
        correlator: Correlator,
        score: Score,
        members: Sequence[slice],
        least: Sequence[float],
    ) -> None:
        from mlgen.templates.compiled import windows

        super().__init__(correlator, score, members, least)
        rows = correlator.templates.permute(0, 2, 3, 1).flatten(2).numpy()
        levels = torch.linspace(0, 1, LEVELS, device="cpu")
        self.search, self.classes = windows.peaks, []
        for kind, own in enumerate(members):
            below = int((self.log_ratios(kind, levels) < self.floors[kind]).sum())
            self.classes.append((windows.in_vectors(rows[own]), (below - 1) / (LEVELS - 1)))

    def __call__(self, tile: Tile, most: int | None) -> Iterator[Peaks]:
        cells = np.ascontiguousarray(tile.maps.numpy().transpose(1, 2, 0))
        usable = tile.usable.numpy()
        for kind in self.sought(tile):
            places, correlations = self.search(
                cells, usable, tile.parity, *self.classes[kind], self.correlator.flat_energy
            )
            if most and len(places) > most:
                kept = np.argpartition(-correlations.max(1), most)[:most]
                places, correlations = places[kept], correlations[kept]
            if len(places):
                yield Peaks(
                    kind, *map(torch.from_numpy, (*np.divmod(places, cells.shape[1]), correlations))
                )
