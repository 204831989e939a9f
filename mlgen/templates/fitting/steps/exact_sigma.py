"""A template step that follows the background deviation, ``sigma(T)^2 = T' C T``.

The paper holds sigma fixed while templates move, as it knows no formula for it (section 5).
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from mlgen.core.errors import InputError
from mlgen.templates.backgrounds.simple import MAX_MOMENT_NUMBERS
from mlgen.templates.fitting.steps.m_step import EMPTY_COUNT, template_gradient
from mlgen.templates.poses.places import Places
from mlgen.templates.poses.table import Poses
from mlgen.templates.scoring.densities import solve_rate
from mlgen.templates.scoring.parameters import Parameters
from mlgen.templates.scoring.statistics import Statistics
from mlgen.templates.sphere import standardize


@dataclass(frozen=True)
class SecondMoment:
    """``(1 - shrinkage) C + shrinkage I / n``, by its eigenvalues and eigenvectors."""

    values: Tensor
    vectors: Tensor

    @classmethod
    def of(cls, patches: Tensor, shrinkage: float, device: torch.device) -> "SecondMoment":
        """From standardized background patches."""
        rows = patches.flatten(1).to(device, torch.float64)
        if rows.shape[1] > MAX_MOMENT_NUMBERS:
            raise InputError(
                f"`schedule='exact'` takes templates of at most {MAX_MOMENT_NUMBERS:,} numbers; "
                "lower `read_patches(size)` or `size`"
            )
        values, vectors = torch.linalg.eigh(rows.T @ rows / len(rows))
        return cls((1 - shrinkage) * values.clamp(min=0) + shrinkage / len(values), vectors)

    def sigmas(self, templates: Tensor) -> Tensor:
        along = standardize(templates.double()).flatten(1) @ self.vectors
        return (along.square() @ self.values).sqrt().to(templates.dtype)


def check_poses(poses: Poses, whitened: bool) -> None:
    """A template could lower its sigma with noise that a warp blurs away or an overhang cuts off.

    After whitening, noise has nearly the sigma of any other template, so that gains it nothing.
    """
    if not poses.is_unwarped or (poses.overhang and not whitened):
        raise InputError(
            "`schedule='exact'` allows shifts, but no scales, rotations, mirror or overhang; "
            "leave those out, or use `schedule='distinct'`"
        )


def exact_step(
    parameters: Parameters, statistics: Statistics, places: Places, moment: SecondMoment
) -> dict[str, Tensor]:
    """New templates, rates and deviations.

    Where the expected log likelihood is stationary on the sphere, ``(a C + b I) T`` equals the
    pull of the patches. This solves that for ``T``, with ``a``, ``b`` and the pull held.
    """
    old = parameters.map(Tensor.double)
    templates, counts = standardize(old.templates), statistics.counts.sum(0)
    alignment = statistics.alignment.sum((0, 2))
    pull = template_gradient(templates, statistics, places).templates.flatten(1)
    pull = pull + alignment[:, None] * templates.flatten(1)

    linear = old.rates * statistics.correlations
    a = (alignment - linear - counts).clamp(min=0) / old.sigmas**2
    b = linear.clamp(min=0) + counts
    solved = pull @ moment.vectors / (a[:, None] * moment.values + b[:, None]) @ moment.vectors.T
    alive = counts > EMPTY_COUNT
    templates = standardize(solved.view_as(templates)).where(alive[:, None, None, None], templates)
    rates = solve_rate((statistics.correlations / counts).clamp(min=0)).where(alive, old.rates)
    new = {"templates": templates, "rates": rates, "sigmas": moment.sigmas(templates)}
    return {name: value.to(parameters.templates.dtype) for name, value in new.items()}
