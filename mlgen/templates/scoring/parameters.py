"""The numbers that define a mixture."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from mlgen.templates.poses.table import Poses, PoseTable
from mlgen.templates.sphere import orthonormal, standardize

FIRST_SPREAD = 3.0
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
    # At a rank R above 1: each component's further directions, their deviations under the
    # background, and how many times wider those are under the component.
    directions: Tensor | None = None  # (M, R - 1, C, h, w)
    direction_sigmas: Tensor | None = None  # (M, R - 1)
    spreads: Tensor | None = None  # (M, R - 1)

    @classmethod
    def initial(cls, templates: Tensor, poses: Poses) -> "Parameters":
        """Equal weights and priors, rates of 1, and the i.i.d. background.

        ``templates`` are (M, C, h, w), or (M, R, C, h, w) with each one's further directions.
        """
        if templates.ndim == 5:
            plain, rest = cls.initial(templates[:, 0], poses), templates[:, 1:]
            sigmas = plain.sigmas[:, None].repeat(1, rest.shape[1])
            more: Any = {"directions": rest, "direction_sigmas": sigmas}
            spreads = torch.full_like(sigmas, FIRST_SPREAD)
            return replace(plain, **more, spreads=spreads) if rest.numel() else plain
        count, axes = len(templates), poses.axes[: 2 + poses.mirror]
        shapes = [(count,), *((count, len(axis)) for axis in axes)]
        weights, *priors = (templates.new_full(shape, 1 / shape[-1]) for shape in shapes)
        sigmas = torch.full_like(weights, math.prod(templates.shape[1:]) ** -0.5)
        return cls(templates, weights, torch.ones_like(weights), sigmas, *priors)

    @property
    def bases(self) -> Tensor:
        """(M, R, C, h, w) each template, and then its further directions."""
        first = self.templates[:, None]
        return first if self.directions is None else torch.cat([first, self.directions], 1)

    @property
    def orthonormal_bases(self) -> Tensor:
        """The same in float64, standardized and at right angles, as the score takes them."""
        bases = standardize(self.bases.double())
        return bases if self.directions is None else orthonormal(bases.flatten(2)).view_as(bases)

    def with_bases(self, bases: Tensor) -> "Parameters":
        rest = None if self.directions is None else bases[:, 1:].to(self.directions)
        return replace(self, templates=bases[:, 0].to(self.templates), directions=rest)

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
