"""The settings of a fit."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from mlgen.core.errors import InputError, check_range
from mlgen.core.images.patches import PatchesLike
from mlgen.core.memory import Memory
from mlgen.templates.fitting.schedules import SCHEDULES
from mlgen.templates.kernels.choice import KERNELS


@dataclass(frozen=True)
class FitOptions:
    """How to run EM.

    Args:
        seed: fixes the start and the background patches.
        max_iter: the most iterations in each stage.
        tol: a stage ends when the mean log ratio rises by less; 0 runs every iteration.
            Left out, 0.001, or 0.02 under a circle and for clusters.
        n_init: how many starts to try; the most likely result is kept.
        schedule: ``"distinct"``; ``"exact"`` to follow the background's deviation; ``"paper"`` for
            Algorithm 1 as published; ``"fixed"`` to leave the templates as they start;
            ``"graph"`` to start from a graph of neighbours; ``"anchored"`` to keep that start's
            classes; ``"iid"`` for the first stage alone; ``"features"`` for the feature likelihood.
            Left out, the model's own.
        device: where to compute; ``"auto"`` takes CUDA if there is one.
        chunk_size: the most patches to work on at once.
        start: (M, C, h, w) templates to start from, instead of the schedule's.
        shrinkage: of the background's second moment towards white, under ``"exact"``.
        memory: the budget for chunks of patches.
        kernel: ``"fused"`` or ``"torch"``; ``"auto"`` takes the fused one for float32 on a CPU.
        batch_size: learn from so many random patches in each iteration, in place of all.
            Every stage then runs ``max_iter`` iterations.
        distributed: share the work with the other processes of ``torch.distributed``, all of
            which must make the same call with the same patches.
        validation: held-out patches, whose log ratios go into the report.
    """

    seed: int = 0
    max_iter: int = 100
    tol: float | None = None
    n_init: int = 1
    schedule: str | None = None
    device: str | torch.device = "auto"
    chunk_size: int | None = None
    start: Tensor | None = None
    shrinkage: float | None = None
    memory: Memory = field(default_factory=Memory)
    kernel: str = "auto"
    batch_size: int | None = None
    distributed: bool = False
    validation: PatchesLike | None = None

    def __post_init__(self) -> None:
        for name, least in {
            "seed": 0,
            "max_iter": 1,
            "tol": 0,
            "n_init": 1,
            "batch_size": 1,
        }.items():
            check_range(name, getattr(self, name), least)
        check_range("shrinkage", self.shrinkage, 0.01, 1)
        if self.schedule is not None and self.schedule not in SCHEDULES:
            raise InputError(f"`schedule={self.schedule!r}`: choose from {', '.join(SCHEDULES)}")
        if self.kernel not in KERNELS:
            raise InputError(f"`kernel={self.kernel!r}`: choose from {', '.join(KERNELS)}")
