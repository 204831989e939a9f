"""The EM loop. It yields one record per iteration and knows nothing of who reads them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlgen.devices import full_precision, resolve_device
from mlgen.errors import InputError
from mlgen.patches import Patches, PatchesLike, as_patches
from mlgen.templates.backgrounds import IID, Background, Natural
from mlgen.templates.e_step import e_step
from mlgen.templates.layout import Layout
from mlgen.templates.m_step import m_step
from mlgen.templates.model import TemplateMixture
from mlgen.templates.parameters import Parameters
from mlgen.templates.report import FitReport, StageResult, diagnose
from mlgen.templates.schedules import SCHEDULES, Stage

BACKGROUND_PATCHES = 8192
BACKGROUND_NUMBERS = 2**25
# A stage with rounds ends when its deviations change by less than this share.
SIGMA_TOLERANCE = 1e-3


@dataclass(frozen=True)
class FitOptions:
    """How to run EM.

    Args:
        seed: fixes the start and the background patches.
        max_iter: the most iterations in each stage.
        tol: a stage ends when the mean log ratio rises by less; 0 runs every iteration.
        n_init: how many starts to try; the most likely result is kept.
        schedule: ``"distinct"``, or ``"paper"`` for Algorithm 1 as published.
        device: where to compute; ``"auto"`` takes CUDA if there is one.
        chunk_size: the most patches to work on at once.
    """

    seed: int = 0
    max_iter: int = 100
    tol: float = 1e-3
    n_init: int = 1
    schedule: str = "distinct"
    device: str | torch.device = "auto"
    chunk_size: int | None = None

    def __post_init__(self) -> None:
        for key, value, least in (
            ("seed", self.seed, 0),
            ("fit.max_iter", self.max_iter, 1),
            ("fit.tol", self.tol, 0),
            ("fit.n_init", self.n_init, 1),
        ):
            if not value >= least:
                raise InputError(f"{key}={value}: give {least} or more")
        if self.schedule not in SCHEDULES:
            raise InputError(f"fit.schedule={self.schedule}: choose from {', '.join(SCHEDULES)}")


@dataclass(frozen=True)
class Iteration:
    """One iteration's outcome, on the CPU."""

    step: int  # counts from 1, across stages and restarts
    restart: int
    stage: str
    iteration: int  # counts from 1 in each stage
    log_ratio: float  # the mean over patches, before this iteration's update
    parameters: Parameters  # after it
    ends_stage: bool


@dataclass
class Progress:
    """All that the loop remembers between iterations. Restoring it continues the same run."""

    parameters: Parameters | None = None
    history: list[StageResult] = field(default_factory=list)  # the last entry is being run
    finals: list[float] = field(default_factory=list)  # each finished restart's log ratio
    best: Parameters | None = None

    @property
    def step(self) -> int:
        return sum(len(result.log_ratios) for result in self.history)

    def as_dict(self) -> dict[str, Any]:
        return {
            "parameters": self.parameters and self.parameters.as_dict(),
            "history": [vars(result) for result in self.history],
            "finals": self.finals,
            "best": self.best and self.best.as_dict(),
        }

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Progress":
        return cls(
            parameters=saved["parameters"] and Parameters(**saved["parameters"]),
            history=[StageResult(**result) for result in saved["history"]],
            finals=saved["finals"],
            best=saved["best"] and Parameters(**saved["best"]),
        )


class EM:
    """One fit. Iterate over it, then call ``finish``; the model changes only then.

    Args:
        background: left out, ``Natural()``.
        progress: an earlier run's ``progress``, to continue it.
    """

    def __init__(
        self,
        model: TemplateMixture,
        patches: PatchesLike,
        background: Background | None = None,
        options: FitOptions | None = None,
        progress: Progress | None = None,
    ) -> None:
        self.model = model
        self.background = background or Natural()
        self.options = options or FitOptions()
        self.progress = progress or Progress()
        self.schedule = SCHEDULES[self.options.schedule]
        self.stages = self.schedule.stages[: 1 if isinstance(self.background, IID) else None]

        count, channels, height, width = model.templates.shape
        device = resolve_device(self.options.device)
        if self.options.device == "auto" and model.templates.is_cuda:
            device = model.templates.device
        self.patches, self.n_flat = _usable(as_patches(patches), count)
        with torch.no_grad(), full_precision(device), full_precision(torch.device("cpu")):
            dtype, chunk_size = model.templates.dtype, self.options.chunk_size
            self.layout = Layout(
                self.patches, model.warps, count, channels, device, dtype, chunk_size
            )
            self.chunks = list(self.layout.chunks())
            draws = min(BACKGROUND_PATCHES, BACKGROUND_NUMBERS // (channels * height * width))
            self.background_sample = self.background.sample(
                draws, (channels, height, width), self._generator(0)
            )

    def __iter__(self) -> Iterator[Iteration]:
        progress, parameters = self.progress, self._to_device(self.progress.parameters)
        while len(progress.finals) < self.options.n_init:
            # The settings are not held across the yield, where they would leak into the caller.
            with torch.no_grad(), full_precision(self.layout.device):
                if parameters is None:
                    parameters = self._begin_restart()
                elif self._stage_is_over():
                    parameters = self._begin_next_stage(parameters)
                    if parameters is None:
                        continue
                result = progress.history[-1]
                statistics = e_step(parameters, self.chunks, self.layout)
                moves = self._stage(result).move_templates
                parameters = m_step(parameters, statistics, self.layout, moves)
                total, progress.parameters = _to_host(statistics.log_ratio, parameters)
            result.log_ratios.append(total / len(self.patches))
            yield Iteration(
                step=progress.step,
                restart=result.restart,
                stage=result.stage,
                iteration=len(result.log_ratios),
                log_ratio=result.log_ratios[-1],
                parameters=progress.parameters,
                ends_stage=self._stage_is_over(),
            )

    def finish(self) -> FitReport:
        """Run whatever is left, and put the best restart into the model."""
        for _ in self:
            pass
        best, finals = self.progress.best, self.progress.finals
        assert best is not None
        self.model.set_parameters(best)
        self.model.patch_size = self.patches.smallest
        self.model.metadata["background"] = self.background.name
        restart = finals.index(max(finals))
        stages = [result for result in self.progress.history if result.restart == restart]
        return FitReport(
            log_ratio=finals[restart],
            restart=restart,
            restart_log_ratios=list(finals),
            history=self.progress.history,
            converged=all(result.converged(self.options.tol) for result in stages),
            n_patches=len(self.patches),
            n_flat=self.n_flat,
            eta=self.background_sample.eta,
            diagnosis=diagnose(best, self.layout),
        )

    def _begin_restart(self) -> Parameters:
        restart = len(self.progress.finals)
        templates = self.schedule.start(self.layout, self._generator(1 + restart))
        self.progress.history.append(StageResult(restart, self.stages[0].name))
        return Parameters.initial(templates.to(self.layout.dtype), self.model.poses)

    def _begin_next_stage(self, parameters: Parameters) -> Parameters | None:
        """The parameters to go on with, or None after ending the restart."""
        result = self.progress.history[-1]
        stage, round_ = self._stage(result), result.round + 1
        if round_ >= stage.max_rounds or self._sigmas_settled(stage, parameters):
            following = self.stages[self.stages.index(stage) + 1 :]
            if not following:
                self._end_restart(parameters)
                return None
            stage, round_ = following[0], 0
        self.progress.history.append(StageResult(result.restart, stage.name, round_))
        return replace(parameters, sigmas=self._sigmas(stage, parameters))

    def _end_restart(self, parameters: Parameters) -> None:
        progress = self.progress
        final = float(e_step(parameters, self.chunks, self.layout).log_ratio) / len(self.patches)
        if final > max(progress.finals, default=-math.inf):
            progress.best = progress.parameters
        progress.finals.append(final)
        progress.parameters = None

    def _stage(self, result: StageResult) -> Stage:
        return next(stage for stage in self.stages if stage.name == result.stage)

    def _stage_is_over(self) -> bool:
        result = self.progress.history[-1]
        return len(result.log_ratios) >= self.options.max_iter or result.converged(self.options.tol)

    def _sigmas(self, stage: Stage, parameters: Parameters) -> Tensor:
        assert stage.sigmas is not None
        return stage.sigmas(self.background_sample.sigmas(parameters.templates))

    def _sigmas_settled(self, stage: Stage, parameters: Parameters) -> bool:
        change = self._sigmas(stage, parameters) / parameters.sigmas - 1
        return bool(change.abs().max() < SIGMA_TOLERANCE)

    def _generator(self, stream: int) -> torch.Generator:
        """Each restart has its own stream, so a resumed run needs no saved random state."""
        seed = np.random.SeedSequence([self.options.seed, stream]).generate_state(1)[0]
        return torch.Generator().manual_seed(int(seed))

    def _to_device(self, parameters: Parameters | None) -> Parameters | None:
        return parameters and parameters.map(lambda value: value.to(self.layout.device))


def _usable(patches: Patches, n_templates: int) -> tuple[Patches, int]:
    """Set flat patches aside: they have no correlation to learn from."""
    if not len(patches):
        raise InputError("there are no patches; pass at least one")
    patches.check_finite()
    flat = patches.flat()
    n_flat = int(flat.sum())
    if n_flat == len(patches):
        raise InputError("every patch is flat, so there is nothing to learn; check data.path")
    if len(patches) - n_flat < n_templates:
        raise InputError(
            f"model.n_templates={n_templates}, but there are only {len(patches) - n_flat} "
            f"patches{' that are not flat' if n_flat else ''}; lower it, or add patches"
        )
    return (patches.select(~flat) if n_flat else patches), n_flat


def _to_host(total: Tensor, parameters: Parameters) -> tuple[float, Parameters]:
    """Fetch everything in one transfer: the only wait for the device in an iteration."""
    named = parameters.as_dict()
    packed = torch.cat([total[None], *(value.flatten().double() for value in named.values())])
    first, *rest = packed.cpu().split([1, *(value.numel() for value in named.values())])
    copies = [
        part.view(value.shape).to(value.dtype, copy=True)
        for part, value in zip(rest, named.values(), strict=True)
    ]
    return float(first), Parameters(*copies)


def fit(
    model: TemplateMixture,
    patches: PatchesLike,
    background: Background | None = None,
    **options: Any,
) -> FitReport:
    """Fit ``model`` to ``patches`` by EM, in place. The model stays on its own device.

    Args:
        patches: an (N, H, W) or (N, C, H, W) tensor or array, or a list or ``Dataset`` of patches.
        background: from ``mlgen.backgrounds``; left out, ``Natural()``.
        **options: the fields of ``FitOptions``, such as ``seed``, ``max_iter`` and ``n_init``.
    """
    return EM(model, patches, background, FitOptions(**options)).finish()
