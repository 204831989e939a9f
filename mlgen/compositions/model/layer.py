"""One layer of a library: compositions of the types of the layer below."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from mlgen.compositions.model.gaussians import identity

MAX_CHILDREN = 8
MIN_CLUTTER_RATE = 0.5
ROOT_SHARE = 0.6  # the deviation of a root about its area's centre, as a share of the spread


@dataclass(frozen=True)
class Scale:
    """What a layer measured of its data before it learned anything."""

    radius: float  # the least distance between the seeds of areas
    rate: float  # the mean number of elements in an area
    spread: float  # their deviation about its centre, along one axis
    slack: float  # the prior deviation of a child about its offset
    shortlist: int = 0  # matched in full in an area, in libraries of mlgen 0.5; 0 for all
    looseness: float = 0.0  # the variance that matching adds to each child's, for its own errors

    @property
    def root_spread(self) -> float:
        return ROOT_SHARE * self.spread


class Layer(nn.Module):
    """C compositions, each with K places for children, over the T types of the layer below.

    Attributes:
        presence: (C, K) the probability that a child is generated; 0 marks an unused place.
        types: (C, K, T) its distribution over types. Several non-zero entries make an OR branch.
        offsets: (C, K, 2) its mean position, relative to the root.
        covariances: (C, K, 2, 2) of that position.
        priors: (C,) what they leave of 1 belongs to the pattern that is all clutter.
    """

    presence: Tensor
    types: Tensor
    offsets: Tensor
    covariances: Tensor
    priors: Tensor

    def __init__(self, scale: Scale, **tensors: Tensor) -> None:
        super().__init__()
        self.scale = scale
        for name, value in tensors.items():
            self.register_buffer(name, value)

    @classmethod
    def blank(cls, scale: Scale, size: int, n_types: int, device: torch.device) -> "Layer":
        """``size`` compositions without children."""
        shape = (size, MAX_CHILDREN)
        return cls(
            scale,
            presence=torch.zeros(shape, device=device),
            types=torch.zeros(*shape, n_types, device=device),
            offsets=torch.zeros(*shape, 2, device=device),
            covariances=(scale.slack**2 * torch.eye(2, device=device)).repeat(*shape, 1, 1),
            priors=torch.zeros(size, device=device),
        )

    def __len__(self) -> int:
        return len(self.priors)

    @property
    def n_children(self) -> Tensor:
        return (self.presence > 0).sum(1)

    @property
    def loose_covariances(self) -> Tensor:
        return self.covariances + self.scale.looseness * identity(self.covariances)

    @property
    def clutter_rates(self) -> Tensor:
        """(C,) the Poisson rate of each composition's clutter (eq. 12)."""
        return (self.scale.rate - self.n_children.to(self.priors)).clamp(min=MIN_CLUTTER_RATE)

    @property
    def log_priors(self) -> Tensor:
        """(C + 1,) with the clutter pattern last."""
        clutter = (1 - self.priors.sum(0, keepdim=True)).clamp(min=1e-6)
        return torch.cat([self.priors, clutter]).log()

    def changed(self, **tensors: Tensor) -> "Layer":
        return Layer(self.scale, **(dict(self.named_buffers()) | tensors))

    def select(self, rows: Tensor) -> "Layer":
        return self.changed(**{name: value[rows] for name, value in self.named_buffers()})

    def extended(self, other: "Layer") -> "Layer":
        both = {n: torch.cat([value, other.get_buffer(n)]) for n, value in self.named_buffers()}
        return self.changed(**both)

    def extra_repr(self) -> str:
        return f"{len(self)} compositions, radius={self.scale.radius:.3g}"
