"""Pooled features: where in an image each primitive and each composition is found."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from mlgen.compositions.model.layer import Layer
from mlgen.compositions.primitives.elements import Elements
from mlgen.compositions.primitives.sources import Primitives

GRID = 4
FINE_GRID, FEW_TYPES = 12, 32  # for a photograph's primitives, if they have few types
REACH = 1.3  # of the outer cells from the centroid, in deviations of the primitives along an axis
WIDTH = 0.45  # of a cell's Gaussian window, in steps of the grid
NORM, FADE = 4.0, 0.5  # of the primitives' block, and of each further one against the one below


class Frame(NamedTuple):
    """For each row, the map from positions to a square whose outer cells lie at -1 and 1."""

    middles: Tensor  # (N, 1, 2)
    matrices: Tensor  # (N, 2, 2), applied from the right


@dataclass(frozen=True)
class Pooling:
    """A block of features for the primitives, and one for each layer.

    Attributes:
        grids: the cells along a side of each block; 0 leaves it out.
        norms: each block's length.
        frame: ``"image"``; ``"spread"`` follows the primitives' centroid and size, and ``"slant"``
            their slant and aspect too.
    """

    grids: Sequence[int]
    norms: Sequence[float]
    frame: str

    @classmethod
    def for_library(cls, primitives: Primitives, depth: int) -> "Pooling":
        is_fine = primitives.fills_frame and primitives.n_types <= FEW_TYPES
        grids = [FINE_GRID if is_fine else GRID, *[GRID] * (depth - 1), 1 if depth > 1 else GRID]
        norms = [NORM * FADE**layer for layer in range(depth + 1)]
        return cls(grids, norms, "image" if primitives.fills_frame else "slant")

    def counts(self, n_types: int, layers: Sequence[Layer]) -> list[int]:
        sizes = [n_types, *map(len, layers)]
        return [size * grid**2 for size, grid in zip(sizes, self.grids, strict=True)]

    def frame_of(self, points: Elements, sizes: Tensor, least: float) -> Frame:
        """From the images' (N, 2) widths and heights. No deviation is under ``least``."""
        if self.frame == "image":
            return Frame((sizes[:, None] - 1) / 2, (2 / sizes).diag_embed())
        middles, count = points.middles()[:, None], points.present.sum(1).clamp(min=1)
        x, y = ((points.centres - middles) * points.present[..., None]).unbind(2)
        xx, xy, yy = ((a * b).sum(1) / count for a, b in ((x, x), (x, y), (y, y)))
        if self.frame == "spread":
            deviations = ((xx + yy) / 2).sqrt().clamp(min=least)
            return Frame(middles, (1 / (REACH * deviations))[:, None].expand(-1, 2).diag_embed())
        slant = (xy / yy.clamp(min=least**2)).clamp(-1, 1)
        own = torch.stack([xx - 2 * slant * xy + slant**2 * yy, yy], 1).clamp(min=1e-12)
        # Half of the aspect is kept, or a stroke would look like a blot.
        scales = 1 / (REACH * (own * own.mean(1, keepdim=True)).pow(0.25).clamp(min=least / 2))
        matrices = scales.diag_embed()
        matrices[:, 1, 0] = -slant * scales[:, 0]
        return Frame(middles, matrices)

    def sums(
        self,
        layers: Sequence[Layer],
        ladder: Sequence[Elements],
        frame: Frame,
        counted: Sequence[Tensor],
    ) -> Tensor:
        """(N, F) expected counts in each cell, of the elements that are ``counted``."""
        even = frame.middles.new_ones(1) / ladder[0].evidence.shape[2]
        blocks, priors = [], [even, *(layer.priors for layer in layers)]
        for found, prior, grid, own in zip(ladder, priors, self.grids, counted, strict=True):
            if not grid:
                continue
            reach = 1 - 1 / grid if self.frame == "image" else 1
            steps = torch.linspace(-reach, reach, grid, device=own.device)
            places = (found.centres - frame.middles) @ frame.matrices
            distances = (places[..., None] - steps) * ((grid - 1) / (2 * WIDTH * reach or 1))
            across, down = (-0.5 * distances.square()).softmax(3).unbind(2)
            cells = (down[..., None] * across[..., None, :]).flatten(2) * own[..., None]
            blocks.append(((found.evidence * prior).mT @ cells).flatten(1))
        return torch.cat(blocks, 1)

    def features(self, sums: Tensor, counts: list[int]) -> Tensor:
        pairs = zip(sums.sqrt().split(counts, 1), self.norms, strict=True)
        return torch.cat([normalize(block, dim=1) * norm for block, norm in pairs], 1)
