"""A layer's radius, and whether it is the last, from its data."""

import math

import torch

from mlgen.compositions.inference.grouping import areas_of, group, squared_distances
from mlgen.compositions.model.layer import Scale
from mlgen.compositions.primitives.draws import Draws
from mlgen.compositions.primitives.elements import Elements

BRANCHING = 4.3  # the elements in an area that the depth is chosen for
MOST_AT_TOP = 6.5
SLACK_SHARE = 0.35  # of the spread
SAMPLE_POINTS = 4000
RADIUS_STEP = 1.12


def layers_needed(elements: Elements) -> int:
    """How many layers it takes to bring an image down to one area; 0 if it is one already."""
    count = mean_count(elements)
    if count < 1.5:
        return 0
    return 1 if count <= MOST_AT_TOP else max(2, round(math.log(count, BRANCHING)))


def measure(elements: Elements, depth: int, draws: Draws) -> Scale:
    """The scale of the first of ``depth`` layers that are to bring an image down to one area."""
    reach = (elements.centres - elements.middles()[:, None]).norm(dim=2) * elements.present
    rows = draws.subset(len(elements), math.ceil(SAMPLE_POINTS / mean_count(elements)))
    sample = elements[rows]
    ranks = draws.permutations(len(sample), sample.width)
    # A little over any training image's diameter, so that a like image is one area too.
    radius = 2.5 * float(reach.max())
    if depth > 1:
        radius = _radius(sample, mean_count(elements) ** (1 / depth), ranks)
    areas = areas_of(sample, group(sample, radius, ranks))
    spread = math.sqrt(areas.places.square().sum() / (2 * areas.present.sum()))
    spread = spread or radius / 4
    return Scale(radius, float(areas.counts.double().mean()), spread, SLACK_SHARE * spread)


def mean_count(elements: Elements) -> float:
    """Elements in an image that has any."""
    return float(elements.present.sum() / elements.present.any(1).sum().clamp(min=1))


def _radius(sample: Elements, branching: float, ranks: torch.Tensor) -> float:
    """The radius that gives about ``branching`` elements an area, on a plateau if there is one.

    Where the count barely changes with the radius, the areas are the data's own clusters.
    """
    distances = squared_distances(sample.centres, sample.centres)
    apart = (distances > 0) & sample.present[:, None]
    nearest = distances.masked_fill(~apart, torch.inf).amin(2)[sample.present & apart.any(2)]
    radii = [math.sqrt(nearest.median()) if len(nearest) else 1.0]
    logs: list[float] = []
    while len(logs) < 5 or (logs[-2] < math.log(1.5 * branching) and len(logs) < 60):
        logs.append(math.log(sample.present.sum() / group(sample, radii[-1], ranks).present.sum()))
        radii.append(radii[-1] * RADIUS_STEP)
    costs = {
        radii[at]: (logs[at] - math.log(branching)) ** 2 + 0.5 * (logs[at + 1] - logs[at - 1])
        for at in range(1, len(logs) - 1)
    }
    return min(costs, key=costs.__getitem__)
