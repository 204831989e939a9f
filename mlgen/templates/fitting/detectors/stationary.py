"""The background's covariance over a window, taken to be the same wherever the window lies."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mlgen.core.images.patches import Size
from mlgen.templates.scanning.tiles import Tile

SHRINKAGE = 0.4
BLOCK, N_BLOCKS = 36, 160  # cells along a side, and how many are measured


class Whitening:
    """With it, the template that best tells a thing from the background is its whitened mean."""

    def __init__(
        self, tiles: Sequence[Tile], floor: Tensor, size: Size, generator: torch.Generator
    ) -> None:
        self.floor, shape = floor[:, None, None], (BLOCK + size[0], BLOCK + size[1])
        areas = torch.tensor([float(tile.count) for tile in tiles])
        blocks = []
        for index in torch.multinomial(areas, N_BLOCKS, True, generator=generator).tolist():
            maps = tiles[index].maps
            room = (torch.tensor(maps.shape[1:]) - BLOCK).clamp(min=0)
            top, left = (torch.rand(2, generator=generator) * room).long().tolist()
            part = maps[:, top : top + BLOCK, left : left + BLOCK].cpu() - self.floor
            blocks.append(torch.fft.rfft2(part, shape))
        spectra = torch.stack(blocks).permute(2, 3, 1, 0).contiguous()
        by_lag = torch.fft.irfft2(spectra.conj() @ spectra.mT, shape, (0, 1))
        by_lag *= (1 - SHRINKAGE) * len(floor) / by_lag[0, 0].trace().clamp(min=1e-12)
        y, x = torch.cartesian_prod(*map(torch.arange, size)).T
        covariance = (
            by_lag[y - y[:, None], x - x[:, None]].permute(2, 0, 3, 1).flatten(2).flatten(0, 1)
        )
        covariance.diagonal().add_(SHRINKAGE)
        self.root = torch.linalg.cholesky(covariance)

    def __call__(self, windows: Tensor) -> Tensor:
        """(n, D), from (n, C, h, w)."""
        units = (windows - self.floor).flatten(1) / windows.flatten(1).norm(dim=1, keepdim=True)
        return torch.linalg.solve_triangular(self.root.T, units, upper=True, left=False)

    def filters(self, means: Tensor) -> Tensor:
        """(M, D) what standardized windows are multiplied by, for their products with ``means``."""
        return torch.linalg.solve_triangular(self.root, means, upper=False, left=False)
