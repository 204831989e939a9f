"""Random grouping of elements into areas."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mlgen.compositions.primitives.elements import Elements

MAX_MEMBERS = 10  # an area's further elements, those farthest from its centre, are clutter
LLOYD_STEPS = 2


@dataclass(frozen=True)
class Grouping:
    """Up to S areas in each of N images."""

    present: Tensor  # (N, S)
    centres: Tensor  # (N, S, 2)
    owns: Tensor  # (N, S, P) whether an area holds an element


@dataclass(frozen=True)
class Areas:
    """A areas, each with up to E members. Positions are relative to the area's centre."""

    counts: Tensor  # (A,) elements, which may be more than E
    present: Tensor  # (A, E)
    places: Tensor  # (A, E, 2) the members' centres
    evidence: Tensor  # (A, E, T)
    roots: Tensor  # (A, E, T, 2), or (A, E, 1, 2) for primitives

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, rows: Tensor | slice) -> "Areas":
        return Areas(*(value[rows] for value in vars(self).values()))


def squared_distances(first: Tensor, second: Tensor) -> Tensor:
    """(N, A, B), from (N, A, 2) and (N, B, 2). No product is used, so it is exact near zero."""
    x, y = (first[:, :, None, axis] - second[:, None, :, axis] for axis in (0, 1))
    return x.square_().addcmul_(y, y)


def group(elements: Elements, radius: float, ranks: Tensor) -> Grouping:
    """Areas around a maximal set of seeds that lie ``radius`` apart, taken in order of rank.

    Args:
        ranks: (N, P or more), distinct within a row.
    """
    seeds = _seeds(elements, radius, ranks[:, : elements.width])
    first = _trues_first(seeds)
    present, centres = seeds.gather(1, first), _take(elements.centres, first)
    for _ in range(1 + LLOYD_STEPS):
        owns = _owners(elements, centres, present)
        counts = owns.sum(2, keepdim=True)
        # In float64 the sums are exact, so ties fall the same way however the batch is padded.
        centres = (owns.double() @ elements.centres.double() / counts.clamp(min=1)).to(centres)
        present = counts[..., 0] > 0
    first = _trues_first(present)
    return Grouping(present.gather(1, first), _take(centres, first), _take(owns, first))


def divide(elements: Elements, regions: Elements) -> Grouping:
    """Give each element to the nearest of the areas ``regions``, which stay where they are."""
    owns = _owners(elements, regions.centres, regions.present)
    return Grouping(regions.present, regions.centres, owns)


def areas_of(elements: Elements, grouping: Grouping, most: int = MAX_MEMBERS) -> Areas:
    """The areas of all images in one list, image after image."""
    image, area = grouping.present.nonzero().T  # once, as indexing by a mask waits for a GPU
    rows, centres, owns = image[:, None], grouping.centres[image, area], grouping.owns[image, area]
    counts = owns.sum(1)
    width = min(most, int(counts.max()) if len(counts) else 1)
    distances = squared_distances(centres[:, None], elements.centres[image])[:, 0]
    members = distances.masked_fill_(~owns, torch.inf).argsort(stable=True)[:, :width]
    present = owns.gather(1, members)
    places = (elements.centres[rows, members] - centres[:, None]) * present[..., None]
    roots = (elements.roots[rows, members] - centres[:, None, None]) * present[..., None, None]
    evidence = elements.evidence[rows, members] * present[..., None]
    return Areas(counts, present, places, evidence, roots)


def _owners(elements: Elements, centres: Tensor, present: Tensor) -> Tensor:
    """(N, S, P) whether each of the centres that are present is the nearest to an element."""
    distances = squared_distances(elements.centres, centres)
    nearest = distances.masked_fill_(~present[:, None], torch.inf).argmin(2)
    numbers = torch.arange(present.shape[1], device=present.device)[:, None]
    return (nearest[:, None] == numbers) & elements.present[:, None]


def _seeds(elements: Elements, radius: float, ranks: Tensor) -> Tensor:
    """Each round takes every element that outranks all its undecided neighbours."""
    near = (squared_distances(elements.centres, elements.centres) < radius**2).short()
    undecided, seeds = elements.present, torch.zeros_like(elements.present)
    ranks = ranks.short() + 1
    while undecided.any():
        winners = undecided & ((near * (ranks * undecided)[:, None]).amax(2) == ranks)
        seeds = seeds | winners
        undecided = undecided & ((near * winners.short()[:, None]).amax(2) == 0)
    return seeds


def _trues_first(mask: Tensor) -> Tensor:
    return (~mask).byte().argsort(dim=1, stable=True)[:, : max(1, int(mask.sum(1).max()))]


def _take(values: Tensor, columns: Tensor) -> Tensor:
    return values[torch.arange(len(values), device=values.device)[:, None], columns]
