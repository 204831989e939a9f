"""The order in which EM fits things."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mlgen.templates.layout import Layout
from mlgen.templates.start import patch_start, random_start


@dataclass(frozen=True)
class Stage:
    """A run of EM with the background deviations fixed.

    Attributes:
        sigmas: turns the templates' measured deviations into those to use; None keeps 1/sqrt(n).
        max_rounds: the stage is repeated, measuring anew, until the deviations settle.
    """

    name: str
    move_templates: bool
    sigmas: Callable[[Tensor], Tensor] | None = None
    max_rounds: int = 1
    move_weights: bool = True


def _pooled(sigmas: Tensor) -> Tensor:
    return sigmas.square().mean().sqrt().repeat(len(sigmas))


IID_STAGE = Stage("iid", move_templates=True)
SHARED_STAGE = Stage("shared_sigma", move_templates=True, sigmas=_pooled, max_rounds=10)
FINAL_STAGE = Stage("own_sigma", move_templates=False, sigmas=torch.clone)


@dataclass(frozen=True)
class Schedule:
    """A start and its stages. The i.i.d. background needs only the first stage."""

    start: Callable[[Layout, torch.Generator], Tensor]
    stages: tuple[Stage, ...]


SCHEDULES = {
    # Under a smooth background the shared stage merges the templates, and free weights all go to
    # the few templates with the smallest deviations.
    "distinct": Schedule(patch_start, (IID_STAGE, replace(FINAL_STAGE, move_weights=False))),
    "paper": Schedule(random_start, (IID_STAGE, SHARED_STAGE, FINAL_STAGE)),
}
