"""A patch's whole feature maps, reduced to their principal components and nearly whitened."""

import torch
from torch import Tensor, nn

WHITENING = 0.38  # the power of its variance that a component is divided by
FAINTEST = 1e-3  # of the mean variance; a component below it is rounding
ROUNDS, SPARE = 4, 40  # of the subspace iteration, and its further directions


class Embedding(nn.Module):
    """What all patches share is taken out, so that what is left tells them apart."""

    mean: Tensor
    basis: Tensor  # orthonormal rows
    gains: Tensor

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(inputs))
        self.register_buffer("basis", torch.eye(outputs, inputs))
        self.register_buffer("gains", torch.ones(outputs))

    def forward(self, rows: Tensor) -> Tensor:
        return (rows - self.mean) @ self.basis.T * self.gains

    def fit_(self, rows: Tensor, generator: torch.Generator) -> None:
        """From (n, inputs), where n is at least the outputs."""
        self.mean.copy_(rows.mean(0))
        rows, count = (rows - self.mean).float(), len(self.gains)
        basis = torch.randn(rows.shape[1], count + SPARE, generator=generator).to(rows)
        for _ in range(ROUNDS):
            basis = torch.linalg.qr(rows.T @ torch.linalg.qr(rows @ basis)[0])[0]
        reduced = (rows @ basis).double()
        variances, vectors = torch.linalg.eigh(reduced.T @ reduced / len(rows))
        variances = variances[-count:].flip(0)
        self.basis.copy_((basis.double() @ vectors[:, -count:]).flip(1).T)
        self.gains.copy_((variances + FAINTEST * variances.mean() + 1e-20) ** -WHITENING)
