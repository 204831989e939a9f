"""Oriented gradients, whitened by the background's statistics.

Every step is local, so a crop and the same place in a whole image give the same features, but for
what lies beyond the crop's edge.
"""

import math
from functools import reduce

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, conv2d, pad, unfold

from mlgen.templates.front_ends.extractor import BATCH

DIRECTIONS = 8
CELL = 3  # pixels between samples
BLUR = 1.5
NEAR, FAR = 3, 7  # in cells: the neighbourhoods whose gradient energy a cell is divided by
FAR_SHARE = 0.5
FLAT_GRADIENT = 1e-4  # as a share of the image's range; rounding errors stay well below it
NEIGHBOURHOOD = 3  # of the whitening filter, in cells
SHRINKAGE = 0.5


class Gradients(nn.Module):
    """Describes each cell of 3x3 pixels by 8 directions of each of ``channels`` channels.

    Attributes:
        mean: of a feature, over the background.
        whitening: the (8 C, 8 C, 3, 3) filter. Until a fit, neither changes anything.
    """

    name, stride, whitens = "gradients", CELL, True
    margin = 1 + FAR // 2 + NEIGHBOURHOOD // 2  # the blur reaches one cell
    mean: Tensor
    whitening: Tensor
    votes: Tensor
    blur: Tensor

    def __init__(self, channels: int = 1) -> None:
        super().__init__()
        identity = torch.eye(DIRECTIONS * channels)[..., None, None]
        self.register_buffer("mean", torch.zeros(()))
        self.register_buffer("whitening", pad(identity, [NEIGHBOURHOOD // 2] * 4))
        taps = torch.softmax(-0.5 * (torch.arange(-3, 4).float() / BLUR) ** 2, 0)
        self.register_buffer("votes", direction_table(), persistent=False)
        self.register_buffer("blur", (taps[:, None] * taps).repeat(DIRECTIONS, 1, 1, 1), False)

    def forward(self, images: Tensor) -> Tensor:
        maps, activity = self._normalized(images.float())
        maps = (maps - self.mean.float()) * activity  # a flat region is exactly zero
        return conv2d(maps, self.whitening.float(), padding=NEIGHBOURHOOD // 2)

    @torch.no_grad()
    def fit_background_(self, images: Tensor) -> None:
        """Learn the filter that decorrelates neighbouring cells of background patches."""
        parts = [torch.mul(*self._normalized(batch.float())) for batch in images.split(BATCH)]
        mean = torch.cat(parts).mean()
        rows = (unfold(maps - mean, NEIGHBOURHOOD).transpose(0, 1).flatten(1) for maps in parts)
        covariance = reduce(torch.add, ((cells @ cells.T).double() for cells in rows))
        values, vectors = torch.linalg.eigh(covariance * len(covariance) / covariance.trace())
        whitening = vectors * ((1 - SHRINKAGE) * values + SHRINKAGE).rsqrt() @ vectors.T
        of_centre = whitening[NEIGHBOURHOOD**2 // 2 :: NEIGHBOURHOOD**2]
        self.mean.copy_(mean)
        self.whitening.copy_(of_centre.reshape_as(self.whitening))

    def _normalized(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Each direction's share of the local gradient energy, and whether a cell has any."""
        votes = direction_votes(images.flatten(0, 1)[:, None] / FLAT_GRADIENT, self.votes.float())
        cells = conv2d(votes, self.blur.float(), None, CELL, 3 - CELL // 2, groups=DIRECTIONS)
        if images.shape[1] > 1:
            cells = cells.unflatten(0, (-1, images.shape[1])).flatten(1, 2)
        energy = local_energy(cells)
        # The root evens out strong and weak edges. Its slope at zero is kept finite.
        return (cells * (energy + 1).rsqrt() + 1e-6).sqrt(), energy / (energy + 1)


def direction_table() -> Tensor:
    """(3, 8) from (dx, dy, length) to votes. A gradient counts for the two directions beside it."""
    angles = torch.arange(DIRECTIONS).float() * (2 * math.pi / DIRECTIONS)
    beyond = math.cos(2 * math.pi / DIRECTIONS)
    return torch.stack([angles.cos(), angles.sin(), torch.full_like(angles, -beyond)]) / (
        1 - beyond
    )


def direction_votes(planes: Tensor, table: Tensor) -> Tensor:
    """(n, 8, H, W), from (n, 1, H, W) planes in units of a gradient that is just not flat."""
    # In these units the guards are not tiny. ONNX's optimizer takes a tiny term for zero.
    padded = pad(planes, (1, 1, 1, 1), "replicate")
    dx = padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2]
    dy = padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]
    length = torch.addcmul(dx * dx + 1e-6, dy, dy).sqrt()
    return conv2d(torch.cat([dx, dy, length], 1), table.T[..., None, None]).relu_()


def local_energy(cells: Tensor) -> Tensor:
    energy = cells.sum(1, keepdim=True).square()
    return local_mean(energy, NEAR) + FAR_SHARE * local_mean(energy, FAR)


def local_mean(values: Tensor, side: int) -> Tensor:
    rows = avg_pool2d(values, (side, 1), 1, (side // 2, 0), count_include_pad=False)
    return avg_pool2d(rows, (1, side), 1, (0, side // 2), count_include_pad=False)
