"""Thresholds: from a rate of false alarms, or from held-out things against false alarms."""

import copy
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mlgen.core.boxes import Ranking
from mlgen.core.errors import InputError
from mlgen.core.seeds import Stream, seeded
from mlgen.templates.backgrounds.photographs import Photographs
from mlgen.templates.scanning.layers import as_image
from mlgen.templates.scanning.scan import Scan
from mlgen.templates.scanning.scanner import Scanner
from mlgen.templates.scanning.views import View

MAX_PHOTOGRAPHS = 48
PIXELS = 4_000_000  # in all, at the resolution that the templates see at scale 1
LOWEST = -10.0  # about the log ratio of a correlation of 0
GAP_BLUR, LEAST_BLUR = 0.25, 0.05
HEADROOM = 1.2
RISE, MOST_RISE = 0.55, 3.0  # of a threshold, from the folds to the whole
WIDE_GAP, STRAGGLERS = 0.17, 2  # that may lie in it
THINGS = 20  # that are taken to be among such false alarms
KEPT_SCORES = 4096
BOXES_PER_PIECE = 300
TAIL_DECADES = 3  # below one false alarm in all that was scanned, the fitted tail is trusted so far
TAIL = 40  # beyond the highest few scores, an exponential is fitted to this many


@dataclass(frozen=True)
class Calibration:
    scores: Tensor  # of the highest false alarms, descending
    windows: int  # that they were found among
    defaults: Sequence[float] = ()  # each class's threshold, if training chose them

    def threshold(self, per_window: float) -> float:
        """The log ratio that this share of windows exceeds and survives suppression with."""
        count, scores = per_window * self.windows, self.scores.double()
        tail = min(TAIL, len(scores) - 1)
        if count > len(scores) or count < 10.0**-TAIL_DECADES:
            warnings.warn(
                f"that rate of false alarms cannot be met: the {len(scores)} that were counted "
                f"are too few to {'reach' if count > 1 else 'foretell'} it",
                stacklevel=3,
            )
        if count >= tail:
            return float(scores[min(round(count), len(scores) - 1)])
        excess = float((scores[:tail] - scores[tail]).mean())
        return float(scores[tail]) + excess * math.log(tail / count)


def calibrate(scanner: Scanner, photographs: Photographs) -> Calibration:
    """Run the default scan on a random piece of each of some photographs."""
    generator, zoom = seeded(0, Stream.CALIBRATION), math.sqrt(math.prod(scanner.zoom()))
    chosen = torch.randperm(len(photographs), generator=generator)[:MAX_PHOTOGRAPHS].tolist()
    # Photographs look alike at any scale. Large crops would leave few windows in them, so the
    # boxes are then shrunk to the templates' own resolution.
    shrink = min(1.0, zoom)
    scanner = copy.copy(scanner)
    scanner.box = (scanner.box[0] * shrink, scanner.box[1] * shrink)
    side = math.sqrt(PIXELS / max(1, len(chosen))) / max(1.0, zoom)
    side = round(min(max(side, 3 * max(scanner.box)), 2048))
    scores, windows = [torch.zeros(0, dtype=torch.float64)], 0
    for index in chosen:
        image = as_image(photographs[index], f"photograph {index}", scanner.extractor.channels)
        found, tried = scanner.detect(
            _piece(image, side, generator), Scan(), -math.inf, BOXES_PER_PIECE
        )
        scores.append(found.log_ratio)
        windows += tried
    highest = torch.cat(scores).sort(descending=True).values[:KEPT_SCORES]
    if len(highest) < 10:
        raise InputError(
            "the background photographs are too small or too flat to count false alarms on; "
            "give more or larger `photographs`"
        )
    return Calibration(highest.float(), windows)


def _piece(image: Tensor, side: int, generator: torch.Generator) -> Tensor:
    """Up to ``side`` pixels square, shrunk by up to half, as other cameras pack more detail."""
    zoom, down, across = torch.rand(3, generator=generator).tolist()
    zoom = max(0.5**zoom, min(1.0, side / max(image.shape[1:])))
    wide = round(side / zoom)
    top = int(down * max(0, image.shape[1] - wide))
    left = int(across * max(0, image.shape[2] - wide))
    return View.of(image[:, top : top + wide, left : left + wide], (zoom, zoom)).pixels


def best_threshold(ranking: Ranking) -> float:
    """The log ratio with the best F1, once each score is blurred as another image would blur it.

    Where the things and the false alarms lie apart, that is near the middle of the gap.
    """
    # A log ratio grows with the square of a correlation, and the blur is even in the correlation.
    levels, hits, weights = (
        (ranking.scores - LOWEST).clamp(min=0).sqrt(),
        ranking.hits,
        ranking.weights,
    )
    if not hits.any():
        return float(ranking.scores.max()) if len(levels) else 0.0
    typical = levels[hits].median()
    rival = levels[~hits][:3].mean() if not hits.all() else typical / 2
    blur = (GAP_BLUR * (typical - rival)).clamp(min=LEAST_BLUR * typical + 1e-6)
    candidates = torch.linspace(0, float(levels.max()), 400, dtype=torch.float64)
    # A heavier tail would let the thousands of poor boxes outweigh the few good ones.
    passed = torch.special.ndtr((levels - candidates[:, None]) / blur) * weights
    f1 = 2 * passed[:, hits].sum(1) / (passed.sum(1) + ranking.n_true)
    return float(candidates[f1.argmax()] ** 2 + LOWEST)


def for_all_folds(threshold: float, examples: float) -> float:
    """A model that has seen every image scores new ones higher than the folds' models did.

    The fewer the examples, the more each fold's model missed those that it lacked.
    """
    return threshold + min(MOST_RISE, (threshold - LOWEST) * RISE / math.sqrt(max(1, examples)))


def just_above(alarms: Tensor) -> float:
    """Crops that were made alike agree far better with each other than with things elsewhere."""
    if not len(alarms):
        return math.inf
    return float((HEADROOM * (alarms[:3] - LOWEST).clamp(min=0).sqrt().mean()) ** 2 + LOWEST)


def with_unboxed(ranking: Ranking) -> Ranking:
    """False alarms that mingle with the things, above a wide gap, are things that nobody boxed."""
    levels, hits = (ranking.scores - LOWEST).clamp(min=0).sqrt(), ranking.hits
    if not hits.any() or len(levels) <= STRAGGLERS + 1:
        return ranking
    low = levels[hits].quantile(0.25)
    above, below = levels[: -1 - STRAGGLERS], levels[1 + STRAGGLERS :]
    mingling = (~hits & (levels > low)).sum()
    # Most of those above the gap must not lie far below the things.
    gap, last = (
        (above - below) * (below < low) * ((~hits).cumsum(0)[: len(above)] <= 4 * mingling)
    ).max(0)
    # What lies in the gap is a thing too, unless it is near the false alarms below.
    unboxed = ~hits & (levels > below[last] + gap / 4)
    if unboxed.sum() < 3 or gap < WIDE_GAP * levels[hits].median():
        return ranking
    count = ranking.n_true + float(ranking.weights[unboxed].sum())
    return Ranking(ranking.scores, hits | unboxed, count, ranking.weights)


def against_false_alarms(held_out: Tensor, alarms: Tensor) -> Ranking:
    """For things that were not found in the images which the false alarms come from."""
    hits = torch.arange(len(held_out) + len(alarms)) < len(held_out)
    weights = torch.where(hits, THINGS / max(1, len(held_out)), 1.0)
    return Ranking(torch.cat([held_out.double(), alarms.double()]), hits, THINGS, weights)
