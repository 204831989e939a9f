"""Random numbers that follow from a seed and a purpose, on any device."""

import numpy as np
import torch
from torch import Tensor

from mlgen.core.seeds import seeded_numpy


class Draws:
    """One stream of a seed."""

    def __init__(self, device: torch.device, seed: int, purpose: str, *counters: int) -> None:
        self.device, self.generator = device, seeded_numpy(seed, *purpose.encode(), *counters)

    def permutations(self, rows: int, length: int) -> Tensor:
        """(rows, length) distinct ranks in each row."""
        ranks = np.tile(np.arange(length, dtype=np.int32), (rows, 1))
        return torch.as_tensor(self.generator.permuted(ranks, axis=1), device=self.device)

    def subset(self, length: int, count: int) -> Tensor:
        return self.permutations(1, length)[0, :count].long()

    def normal(self, *shape: int) -> Tensor:
        return torch.as_tensor(self.generator.standard_normal(shape), device=self.device)

    def gumbel(self, *shape: int) -> Tensor:
        """Added to log weights, the largest sums are a weighted draw without replacement."""
        return torch.as_tensor(self.generator.gumbel(size=shape), device=self.device)

    def poisson(self, rates: Tensor) -> Tensor:
        return torch.as_tensor(self.generator.poisson(rates.cpu().numpy()), device=self.device)
