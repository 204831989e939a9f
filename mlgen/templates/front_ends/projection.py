"""From a front end's maps to a few decorrelated channels, learned from the user's images."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import pixel_unshuffle

LEAST_STRIDE = 4  # finer cells are gathered into one, which keeps a template small
FEW_CHANNELS = 64
# For a part with few channels and for one with many: how many are kept, and how far their
# variances are evened out. A network's weak directions are mostly noise.
KEPT, SHRINKAGE = (24, 48), (0.3, 1.0)


class Projection(nn.Module):
    """An affine map of each cell.

    A cell's numbers sum to zero, so that a correlation's mean takes nothing away. They also hold a
    constant, which is a floor on a window's norm: faint noise does not correlate with anything.
    """

    weight: Tensor
    bias: Tensor

    def __init__(self, inputs: int, outputs: int, gather: int) -> None:
        super().__init__()
        self.gather = gather
        self.register_buffer("weight", torch.zeros(outputs, inputs, 1, 1))
        self.register_buffer("bias", torch.zeros(outputs))

    def forward(self, maps: Tensor, first: int = 0) -> Tensor:
        """The result has its channels last in memory, as a scan reads them.

        The maps may be only some of the inputs, from number ``first`` on. Such results add up.
        """
        maps = maps if self.gather == 1 else pixel_unshuffle(maps, self.gather)
        weight = (
            self.weight.flatten(1).T[first : first + maps.shape[1]].expand(maps.shape[0], -1, -1)
        )
        cells = torch.baddbmm(self.bias, maps.flatten(2).mT, weight, beta=int(first == 0))
        return cells.mT.unflatten(2, maps.shape[2:])

    @property
    def arguments(self) -> tuple[int, int, int]:
        return self.weight.shape[1], len(self.bias), self.gather

    @property
    def floor(self) -> Tensor:
        """(C,) the constant in each cell."""
        return _zero_sum_basis(len(self.bias))[-1]

    @classmethod
    def fitted(
        cls, background: Tensor, things: Tensor, parts: Sequence[int], gather: int
    ) -> "Projection":
        """From (n, C, h, w) maps. Each of the ``parts``, and the rest, gets an equal say."""
        cells = [
            pixel_unshuffle(m, gather).movedim(1, 3).flatten(0, 2) for m in (background, things)
        ]
        mean, blocks = cells[0].mean(0), []
        sizes = [*(gather**2 * part for part in parts), len(mean) - gather**2 * sum(parts)]
        for own, of_things in zip(*((c - mean).split(sizes, 1) for c in cells), strict=True):
            covariance, wanted = ((c.T @ c / len(c)).double() for c in (own, of_things))
            is_many = len(covariance) > FEW_CHANNELS
            # A direction that only the things have matters most of all.
            kept = torch.linalg.eigh(covariance + wanted)[1][:, -KEPT[is_many] :]
            covariance += 1e-3 * wanted + 1e-12 * torch.eye(len(wanted))  # a blank page has none
            values, vectors = torch.linalg.eigh(kept.T @ covariance @ kept)
            gains = (values + SHRINKAGE[is_many] * values.mean()).rsqrt()
            blocks.append(kept @ vectors * gains / (len(sizes) * (values * gains**2).sum()).sqrt())
        whitening = torch.block_diag(*blocks).float()
        made = cls(len(mean), whitening.shape[1] + 2, gather)
        weight = (whitening @ _zero_sum_basis(len(made.bias))[:-1]).T
        made.weight.copy_(weight[..., None, None])
        made.bias.copy_(made.floor - weight @ mean)
        return made


def _zero_sum_basis(count: int) -> Tensor:
    """(count - 1, count) orthonormal rows: the cosine transform's, without its constant one."""
    waves = torch.arange(1, count)[:, None] * (torch.arange(count) + 0.5) * (math.pi / count)
    return waves.cos() * math.sqrt(2 / count)
