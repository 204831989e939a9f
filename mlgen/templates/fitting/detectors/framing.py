"""How large a thing is made, in which window, and at which scales it is looked for."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from mlgen.core.images.patches import Size
from mlgen.templates.fitting.detectors.reading import Annotations
from mlgen.templates.front_ends.projection import LEAST_STRIDE
from mlgen.templates.scanning.head import base_of, diagonals

LEAST_PIXELS, LEAST_CELLS = 32, 5.5  # the side of a square thing, as the templates see it
CROP_PIXELS = 48  # crops are framed more alike than boxes, so they share finer detail
COPY_PIXELS = 40  # near copies get a second look at their pixels
SMALLER, LARGER = 1.6, 1.35  # how far the scales reach past most of the boxes
CROP_REACH = 2.0  # crops say little of the sizes in other images
# For a front end with fine cells and for one with coarse ones, whose passes are costly: the ratio
# of the scales that share a pass, and that of the finest pass to the smallest scale.
FINE_SHARING, COARSE_SHARING = (2.0, 2 ** (1 / 3)), (3.2, 2**0.75)
VARIED = 0.4  # above this deviation of the log scale, things are often as small as the scales reach
BOX_DEVIATION, CROP_DEVIATION = 0.14, 0.5  # the least, of the log scale


@dataclass(frozen=True)
class Framing:
    size: float  # the diagonal of a thing in a view, in pixels
    zoom: float  # from an image to its view at scale 1
    shapes: Tensor  # (K, 2) each class's usual width and height in a view
    cells: Size  # of the window, which all classes share
    margin: int  # the cells of context at each of its edges
    scales: list[float]
    ranges: Tensor  # (K, scales) whether each class is looked for there
    size_priors: Tensor  # (K, 2)
    are_copies: bool
    bases: tuple[float, float] | None  # as ``BoxHead`` has them

    @classmethod
    def of(cls, given: Annotations, stride: int) -> "Framing":
        sizes, kinds = diagonals(given.sides), range(len(given.labels))
        shapes = torch.stack(
            [(given.sides / sizes[:, None])[given.kinds == k].median(0)[0] for k in kinds]
        )
        shapes = shapes / diagonals(shapes)[:, None]
        # A very thin thing would otherwise be very long.
        area = shapes.prod(1).mean().clamp(min=0.25)
        pixels = (
            COPY_PIXELS if given.are_copies else CROP_PIXELS if given.are_crops else LEAST_PIXELS
        )
        size = max(pixels, LEAST_CELLS * stride) / float(area.sqrt())
        margin, typical = int(not given.are_crops), float(sizes.median())
        width, height = (
            (size * shapes.amax(0) / stride).round().clamp(min=4).long() + 2 * margin
        ).tolist()

        logs = [(sizes[given.kinds == k] / typical).log() for k in kinds]
        reach = (CROP_REACH, CROP_REACH) if given.are_crops else (SMALLER, LARGER)
        share, least = (0.5, CROP_DEVIATION) if given.are_crops else (0.1, BOX_DEVIATION)
        step = math.log(2) / (3 if stride <= LEAST_STRIDE else 2)
        low = torch.stack(
            [(own.quantile(share) - math.log(reach[0])) / step for own in logs]
        ).round()
        high = torch.stack(
            [(own.quantile(1 - share) + math.log(reach[1])) / step for own in logs]
        ).round()
        steps = torch.arange(int(low.min()), int(high.max()) + 1)
        ranges = (low[:, None] <= steps) & (steps <= high[:, None])
        priors = [[own.mean(), (own.var(correction=0) + least**2).sqrt()] for own in logs]
        scales = (step * steps.double()).exp().tolist()
        span, finest = FINE_SHARING if stride <= LEAST_STRIDE else COARSE_SHARING
        # Sharing lowers scores, and the threshold for crops is not set by scans of the thing.
        # A network's resampled maps serve only for the odd small thing.
        are_varied = stride > LEAST_STRIDE and max(deviation for _, deviation in priors) > VARIED
        bases = None if given.are_crops or are_varied else (finest * scales[0], span)
        return cls(
            size,
            size / typical,
            size * shapes,
            (height, width),
            margin,
            scales,
            ranges,
            torch.tensor(priors),
            given.are_copies,
            bases,
        )

    @property
    def growths(self) -> list[float]:
        """The sizes at which the front end sees varied examples, against the templates' own."""
        if self.bases is None:  # then they only keep it from relying on the examples' sharpness
            return [0.71, 1, 1.41] if self.margin else [1]
        return sorted({round(scale / base_of(scale, self.bases), 6) for scale in self.scales})

    @property
    def work(self) -> float:
        """The pixels of all views, for one pixel at scale 1 in a view."""
        return sum(
            scale**-2 for scale, used in zip(self.scales, self.ranges.any(0), strict=True) if used
        )
