"""What a layer works on: the primitives, or the instances that the layer below has found."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

MAX_POINTS = 2048  # that are grouped together; an image with more is divided into regions


def chunk_numbers(device: torch.device) -> int:
    """About how many numbers the largest tensor of a chunk may hold."""
    return 2**19 if device.type == "cpu" else 2**25


def is_compiled(values: Tensor) -> bool:
    """Whether the compiled loops take over from torch for values like these."""
    return values.is_cpu and values.dtype == torch.float32


@dataclass(frozen=True)
class Elements:
    """Up to P elements in each of N images. A row's elements come first, then its padding.

    An element is not of one type: it carries the evidence for each of the T types.
    """

    present: Tensor  # (N, P)
    centres: Tensor  # (N, P, 2)
    evidence: Tensor  # (N, P, T) likelihood ratios against an element of any type
    roots: Tensor  # (N, P, T, 2) where it lies if it is of each type; (N, P, 1, 2) for primitives

    def __len__(self) -> int:
        return len(self.present)

    @property
    def width(self) -> int:
        return self.present.shape[1]

    def __getitem__(self, rows: Tensor | slice) -> "Elements":
        width = max(1, int(self.present[rows].sum(1).max()))
        return Elements(*(value[rows, :width] for value in vars(self).values()))

    def to(self, dtype: torch.dtype) -> "Elements":
        present, *numbers = vars(self).values()
        return Elements(present, *(value.to(dtype) for value in numbers))

    def batches(self, multiple: int = 1) -> Iterator["Elements"]:
        """Runs of a ``multiple`` of rows, whose pairwise distances take bounded memory."""
        budget = 8 * chunk_numbers(self.present.device)
        rows = multiple * max(1, budget // (multiple * max(self.width, 32) ** 2))
        return (self[start : start + rows] for start in range(0, len(self), rows))

    def middles(self) -> Tensor:
        """(N, 2) each row's centroid."""
        total = (self.centres * self.present[..., None]).sum(1)
        return total / self.present.sum(1, keepdim=True).clamp(min=1)

    @classmethod
    def of_points(cls, rows: Tensor, n_rows: int, xy: Tensor, evidence: Tensor) -> "Elements":
        """From flat lists of primitives, sorted by the row that each belongs to."""
        counts = torch.bincount(rows, minlength=n_rows)
        present = torch.arange(max(1, int(counts.max())), device=rows.device) < counts[:, None]
        centres = spread_out(xy, present)
        return cls(present, centres, spread_out(evidence, present), centres[:, :, None])

    @classmethod
    def join(cls, parts: Sequence["Elements"]) -> "Elements":
        width = max(part.width for part in parts)
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*(torch.cat([_widened(value, width) for value in same]) for same in columns))


def spread_out(values: Tensor, present: Tensor) -> Tensor:
    """The inverse of ``padded[present]``, with zeros for padding."""
    padded = values.new_zeros(*present.shape, *values.shape[1:])
    return padded.masked_scatter_(present.view(*present.shape, *[1] * (values.ndim - 1)), values)


def _widened(value: Tensor, width: int) -> Tensor:
    return pad(value, [0, 0] * (value.ndim - 2) + [0, width - value.shape[1]])
