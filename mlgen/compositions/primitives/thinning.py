"""Random thinning of edge pixels."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from mlgen.compositions.primitives.elements import MAX_POINTS
from mlgen.core.devices import upload

SPACING = 3  # in the pixels of the filtered image


def thin(strength: Tensor, phase: Tensor, ranks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Maximal sets of edge pixels in which like ones lie ``SPACING`` apart, taken by rank.

    The two sides of a thin stroke are unlike, so both stay. Past the limits, the strongest stay.

    Args:
        strength: (n, H, W), zero where there is no edge.
        phase: (n, H, W) radians; pixels within a quarter turn are alike.
        ranks: (copies, limit on edge pixels), distinct within a row.

    Returns:
        Each point's row (``image * copies + copy``, ascending), its (x, y) and its phase.
    """
    copies, limit = ranks.shape
    edge = _strongest(strength.flatten(1), limit).view_as(strength)
    image, y, x = edge.nonzero().T
    phases, numbers = phase[image, y, x], torch.arange(len(x), device=x.device)
    within = numbers - torch.searchsorted(image.contiguous(), image.contiguous())
    neighbours = _neighbours(edge, image, y, x)
    alike = (neighbours >= 0) & ((phases[neighbours] - phases).cos() > 0.01)
    neighbours = torch.where(alike, neighbours, numbers)

    undecided = ranks.T[within] + 1  # (pixels, copies); zero once decided
    kept = torch.zeros_like(undecided, dtype=torch.bool)
    while undecided.any():
        winners = (undecided > 0) & (_largest(undecided, neighbours) == undecided)
        kept |= winners
        undecided = undecided * ~_largest(winners, neighbours)

    width = int(within.max()) + 1 if len(within) else 1
    table = strength.new_zeros(len(edge), width, copies)
    table[image, within] = strength[image, y, x][:, None] * kept
    rows, columns = _strongest(table.mT.flatten(0, 1), MAX_POINTS).nonzero().T
    pixels = torch.searchsorted(image.contiguous(), rows // copies) + columns
    return rows, torch.stack([x, y], 1)[pixels].float(), phases[pixels]


def _strongest(values: Tensor, limit: int) -> Tensor:
    """A mask of each row's positive values, or of its ``limit`` largest."""
    positive = values > 0
    if positive.sum(1).max() <= limit:
        return positive
    largest = values.argsort(dim=1, descending=True, stable=True)[:, :limit]
    return positive & torch.zeros_like(positive).scatter_(1, largest, True)


def _neighbours(edge: Tensor, image: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """(offsets, pixels) the numbers of the edge pixels closer than ``SPACING``, or -1."""
    numbers = pad(edge.flatten().cumsum(0).view_as(edge) * edge, [SPACING] * 4) - 1
    steps = torch.arange(-SPACING, SPACING + 1, device="cpu")
    near = (steps[:, None] ** 2 + steps**2 < (SPACING - 0.3) ** 2).nonzero()
    dy, dx = upload(near, edge.device).T[..., None]
    return numbers[image, y + dy, x + dx]


def _largest(values: Tensor, neighbours: Tensor) -> Tensor:
    largest = values
    for at_one_offset in neighbours:
        largest = torch.maximum(largest, values.index_select(0, at_one_offset))
    return largest
