"""Which class holds two kinds of patch, and which of its patches are of the second."""

import torch
from torch import Tensor

from mlgen.core.images.affine import affine_grid

LEAST_MEMBERS, MOST_MEMBERS = 2, 1000
SIZE_PRIOR = 0.02  # for each member, so that the largest class is split if none stands out
BLUR = 1 / 96  # of a template's side


def best_split(units: Tensor, labels: Tensor) -> Tensor:
    """(n,) whether a patch is in the half that leaves its class."""
    leaving, best = torch.zeros_like(labels, dtype=torch.bool), -1.0
    for label in labels.unique().tolist():
        rows = (labels == label).nonzero()[:, 0]
        if len(rows) < LEAST_MEMBERS:
            continue
        residuals = _residuals(units[rows].float())
        some = residuals[:MOST_MEMBERS]
        values, vectors = torch.linalg.eigh((some @ some.T).double())
        # The next few directions say how much one would have by chance.
        ratio = (values[-1] / values[-6:-2].mean().clamp(min=1e-9)).nan_to_num(1).clamp(1, 100)
        merit = len(rows) * (SIZE_PRIOR + float(ratio - 1 - ratio.log()))
        if merit > best and values[-1] > 1e-9:
            along = residuals @ (vectors[:, -1].float() @ some)
            # Rounding must not choose the side.
            best, side = merit, along * along[along.abs().argmax()] > 0
            leaving = torch.zeros_like(leaving).index_put_((rows,), side)
    return leaving


def _residuals(units: Tensor) -> Tensor:
    """(n, D) where two kinds would differ and noise would not, so that a faint difference shows."""
    mean = units.mean(0)
    if units.ndim < 4:
        return units - mean
    size, one = (units.shape[2], units.shape[3]), units.new_ones(1)
    down, across = torch.gradient(_blurred(mean, 3), dim=(1, 2))
    x, y = affine_grid(size, one, 0 * one)[0].unbind(2)
    # Errors of the pose are no difference in kind.
    posing = torch.linalg.qr(torch.stack([mean, down, across, across * y - down * x]).flatten(1).T)[
        0
    ]
    rows = (units - mean).flatten(1)
    rows = rows - rows @ posing @ posing.T
    detail = _blurred((down.square() + across.square()).sum(0), 6)
    return (_blurred(rows.view_as(units), 1) * (detail / (detail.max() + 1e-30)).sqrt()).flatten(1)


def _blurred(images: Tensor, width: float) -> Tensor:
    deviation = width * BLUR * min(images.shape[-2:])
    steps = (torch.arange(n).to(images) for n in images.shape[-2:])
    down, across = (
        (-0.5 * ((n[:, None] - n) / deviation).square().clamp(max=60)).softmax(1) for n in steps
    )
    return down @ images @ across.T
