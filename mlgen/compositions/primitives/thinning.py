"""Random thinning of edge pixels."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from mlgen.core.devices import upload

SPACING = 3  # in the pixels of the filtered image
REPEATS = 2**12


def thin(strength: Tensor, phase: Tensor, ranks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Maximal sets of edge pixels in which like ones lie ``SPACING`` apart, taken by rank.

    The two sides of a thin stroke are unlike, so both stay.

    Args:
        strength: (n, H, W), zero where there is no edge.
        phase: (n, H, W) radians; pixels within a quarter turn are alike.
        ranks: (copies, any length), distinct within a row. More edge pixels repeat them.

    Returns:
        Each point's row (``image * copies + copy``, ascending), its (x, y) and its phase.
    """
    copies, limit = ranks.shape
    edge = strength > 0
    image, y, x = edge.nonzero().T
    phases, numbers = phase[image, y, x], torch.arange(len(x), device=x.device)
    within = numbers - torch.searchsorted(image.contiguous(), image.contiguous())
    neighbours = _neighbours(edge, image, y, x)
    alike = (neighbours >= 0) & ((phases[neighbours] - phases).cos() > 0.01)
    neighbours = torch.where(alike, neighbours, numbers)

    # (pixels, copies), and zero once decided.
    undecided = ranks.T[within % limit] * REPEATS + (within // limit).int()[:, None] + 1
    kept = torch.zeros_like(undecided, dtype=torch.bool)
    while undecided.any():
        winners = (undecided > 0) & (_largest(undecided, neighbours) == undecided)
        kept |= winners
        undecided = undecided * ~_largest(winners, neighbours)

    copy, pixels = kept.T.nonzero().T
    rows, order = (image[pixels] * copies + copy).sort(stable=True)
    return rows, torch.stack([x, y], 1)[pixels[order]].float(), phases[pixels[order]]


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
