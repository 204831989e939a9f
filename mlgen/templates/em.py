"""The EM loop. It yields one record per iteration and knows nothing of who reads them."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlgen.devices import full_precision, resolve_device
from mlgen.errors import InputError
from mlgen.patches import Patches, PatchesLike, as_patches
from mlgen.templates.backgrounds import IID, Background, Natural
from mlgen.templates.correlation import with_moments
from mlgen.templates.e_step import e_step
from mlgen.templates.history import StageResult
from mlgen.templates.inference import Matches, best_matches
from mlgen.templates.layout import Layout
from mlgen.templates.m_step import m_step
from mlgen.templates.model import TemplateMixture
from mlgen.templates.parameters import Parameters
from mlgen.templates.report import FitReport, diagnose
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
    result: StageResult  # its stage so far
    ends_stage: bool


class EM:
    """One fit. Iterate over it, then call ``finish``; the model changes only then.

    Args:
        background: left out, ``Natural()``.
        history: an earlier run's ``history``, to continue it.
    """

    def __init__(
        self,
        model: TemplateMixture,
        patches: PatchesLike,
        background: Background | None = None,
        options: FitOptions | None = None,
        history: Sequence[StageResult] = (),
    ) -> None:
        self.model = model
        self.background = background or Natural()
        self.options = options or FitOptions()
        self.history = self._still_valid(history)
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
            self.chunks = list(with_moments(self.layout.chunks(), self.layout))
            draws = min(BACKGROUND_PATCHES, BACKGROUND_NUMBERS // (channels * height * width))
            self.background_sample = self.background.sample(
                draws, (channels, height, width), self._generator(0)
            )

    @property
    def step(self) -> int:
        """How many iterations have been run."""
        return sum(len(result.log_ratios) for result in self.history)

    def __iter__(self) -> Iterator[Iteration]:
        history, device = self.history, self.layout.device
        parameters = history[-1].parameters.map(lambda v: v.to(device)) if history else None
        while True:
            # The settings are not held across the yield, where they would leak into the caller.
            with torch.no_grad(), full_precision(device):
                result = history[-1] if history else None
                if result is None or parameters is None or self._is_over(result):
                    if (result := self._begin_stage(parameters)) is None:
                        return
                    parameters = result.parameters
                total, parameters = self._update(parameters, self._stage(result))
                total_on_host, on_host = _to_host(total, parameters)
            log_ratio = total_on_host / len(self.patches)
            # One assignment, so that an interrupt leaves a history that can be resumed.
            place = slice(len(history) - bool(result.log_ratios), None)
            result = replace(result, log_ratios=(*result.log_ratios, log_ratio), parameters=on_host)
            history[place] = [result]
            yield Iteration(self.step, result, ends_stage=self._is_over(result))

    def finish(self) -> FitReport:
        """Run whatever is left, and put the best restart into the model."""
        for _ in self:
            pass
        finals = {result.final: result for result in self.history[::-1] if result.final is not None}
        best = finals[max(finals)]
        self._install(best.parameters, self.model)
        stages = [result for result in self.history if result.restart == best.restart]
        return FitReport(
            log_ratio=max(finals),
            restart=best.restart,
            history=list(self.history),
            converged=all(result.converged(self.options.tol) for result in stages),
            n_patches=len(self.patches),
            n_flat=self.n_flat,
            eta=self.background_sample.eta,
            diagnosis=diagnose(best.parameters, self.layout),
        )

    def snapshot(self) -> TemplateMixture:
        """A copy of the model with the latest iteration's parameters."""
        return self._install(self.history[-1].parameters, copy.deepcopy(self.model))

    def matches(self) -> Matches:
        """The model's most probable template and pose for each patch that is not flat."""
        parameters = self.model.get_parameters().map(lambda v: v.to(self.layout.device))
        with full_precision(self.layout.device):
            return best_matches(parameters, self.chunks, self.layout)

    def _install(self, parameters: Parameters, model: TemplateMixture) -> TemplateMixture:
        model.set_parameters(parameters)
        model.patch_size = self.patches.smallest
        model.metadata["background"] = self.background.name
        return model

    def _update(self, parameters: Parameters, stage: Stage) -> tuple[Tensor, Parameters]:
        statistics = e_step(parameters, self.chunks, self.layout)
        new = m_step(parameters, statistics, self.layout, stage.move_templates)
        weights = new.weights if stage.move_weights else parameters.weights
        return statistics.log_ratio, replace(new, weights=weights)

    def _begin_stage(self, parameters: Parameters | None) -> StageResult | None:
        """The next round, stage or restart, with no iterations yet. None if all are done."""
        if parameters is None:
            return self._begin_restart(0)
        last = self.history[-1]
        stage, round_ = self._stage(last), last.round + 1
        if round_ >= stage.max_rounds or self._sigmas_settled(stage, parameters):
            following = self.stages[self.stages.index(stage) + 1 :]
            if not following:
                if last.final is None:
                    total = float(e_step(parameters, self.chunks, self.layout).log_ratio)
                    self.history[-1] = replace(last, final=total / len(self.patches))
                return self._begin_restart(last.restart + 1)
            stage, round_ = following[0], 0
        parameters = replace(parameters, sigmas=self._sigmas(stage, parameters))
        return StageResult(last.restart, stage.name, round_, parameters)

    def _begin_restart(self, restart: int) -> StageResult | None:
        if restart >= self.options.n_init:
            return None
        templates = self.schedule.start(self.layout, self._generator(1 + restart))
        parameters = Parameters.initial(templates.to(self.layout.dtype), self.model.poses)
        return StageResult(restart, self.stages[0].name, 0, parameters)

    def _still_valid(self, history: Sequence[StageResult]) -> list[StageResult]:
        """An earlier run, up to the first stage that today's options would have run for longer."""
        kept: list[StageResult] = []
        for result in history:
            if result.restart >= self.options.n_init:
                break
            if not self._is_over(result):
                return [*kept, replace(result, final=None)]
            kept.append(result)
        return kept

    def _stage(self, result: StageResult) -> Stage:
        return next(stage for stage in self.stages if stage.name == result.stage)

    def _is_over(self, result: StageResult) -> bool:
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
