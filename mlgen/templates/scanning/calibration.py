"""From a rate of false alarms to a threshold, by scanning photographs that lack the thing."""

import copy
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from mlgen.core.errors import InputError
from mlgen.core.seeds import Stream, seeded
from mlgen.templates.backgrounds.photographs import Photographs
from mlgen.templates.scanning.layers import as_image
from mlgen.templates.scanning.scan import Scan
from mlgen.templates.scanning.scanner import Scanner
from mlgen.templates.scanning.views import View

MAX_PHOTOGRAPHS = 48
PIXELS = 4_000_000  # in all, at the resolution that the templates see at scale 1
KEPT_SCORES = 4096
TAIL = 40  # beyond the highest few scores, an exponential is fitted to this many


@dataclass(frozen=True)
class Calibration:
    scores: Tensor  # of the highest false alarms, descending
    windows: int  # that they were found among

    def threshold(self, per_window: float) -> float:
        """The log ratio that this share of windows exceeds and survives suppression with."""
        count, scores = per_window * self.windows, self.scores.double()
        tail = min(TAIL, len(scores) - 1)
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
        found, tried = scanner.detect(_piece(image, side, generator), Scan(), -math.inf)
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
