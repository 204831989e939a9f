"""The numbers that define a mixture."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from mlgen.templates.poses.table import Poses, PoseTable

PRIORS = ("scale_priors", "rotation_priors", "mirror_priors")  # by ``Poses.axes``


@dataclass(frozen=True)
class Parameters:
    templates: Tensor  # (M, C, h, w)
    weights: Tensor  # (M,)
    rates: Tensor  # (M,)
    sigmas: Tensor  # (M,) background deviations of the unwarped templates' correlations
    scale_priors: Tensor  # (M, scales)
    rotation_priors: Tensor  # (M, rotations)
    mirror_priors: Tensor | None = None  # (M, 2), if the poses have a mirror
    null: Tensor | None = None  # the variance component, by variance.FIELDS

    @classmethod
    def initial(cls, templates: Tensor, poses: Poses) -> "Parameters":
        """Equal weights and priors, rates of 1, and the i.i.d. background."""
        count, axes = len(templates), poses.axes[: 2 + poses.mirror]
        shapes = [(count,), *((count, len(axis)) for axis in axes)]
        weights, *priors = (templates.new_full(shape, 1 / shape[-1]) for shape in shapes)
        sigmas = torch.full_like(weights, math.prod(templates.shape[1:]) ** -0.5)
        return cls(templates, weights, torch.ones_like(weights), sigmas, *priors)

    def as_dict(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def map(self, change: Callable[[Tensor], Tensor]) -> "Parameters":
        return Parameters(**{name: change(value) for name, value in self.as_dict().items()})

    @property
    def priors(self) -> dict[str, Tensor]:
        return {name: value for name, value in self.as_dict().items() if name in PRIORS}

    def table(self, poses: Poses) -> PoseTable:
        unmirrored = torch.ones_like(self.weights[:, None])
        return PoseTable(poses.axes, [*self.priors.values(), unmirrored][:3])


# One iteration: the patches' summed log ratio under some parameters, and the next ones.
Update = Callable[[Parameters], tuple[Tensor, Parameters]]
