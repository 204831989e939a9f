"""The numbers that define a mixture."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from mlgen.templates.poses.table import Poses


@dataclass(frozen=True)
class Parameters:
    templates: Tensor  # (M, C, h, w)
    weights: Tensor  # (M,)
    rates: Tensor  # (M,)
    sigmas: Tensor  # (M,) background deviations of the unwarped templates' correlations
    scale_priors: Tensor  # (M, Z)
    rotation_priors: Tensor  # (M, A)
    null: Tensor | None = None  # the variance component, by variance.FIELDS

    @classmethod
    def initial(cls, templates: Tensor, poses: Poses) -> "Parameters":
        """Equal weights and priors, rates of 1, and the i.i.d. background."""
        count, scales, rotations = len(templates), len(poses.scales), len(poses.rotations)
        return cls(
            templates=templates,
            weights=templates.new_full((count,), 1 / count),
            rates=templates.new_ones(count),
            sigmas=templates.new_full((count,), math.prod(templates.shape[1:]) ** -0.5),
            scale_priors=templates.new_full((count, scales), 1 / scales),
            rotation_priors=templates.new_full((count, rotations), 1 / rotations),
        )

    def as_dict(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def map(self, change: Callable[[Tensor], Tensor]) -> "Parameters":
        return Parameters(**{name: change(value) for name, value in self.as_dict().items()})

    @property
    def warp_priors(self) -> Tensor:
        """(V, M) the probability of each warp, given the template."""
        return torch.einsum("mz,ma->zam", self.scale_priors, self.rotation_priors).flatten(0, 1)


# One iteration: the patches' summed log ratio under some parameters, and the next ones.
Update = Callable[[Parameters], tuple[Tensor, Parameters]]
