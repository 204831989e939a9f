"""The EM loop. It yields one record per iteration and knows nothing of who reads them."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mlgen.core.errors import InputError
from mlgen.core.guest import as_guest
from mlgen.core.images.patches import PatchesLike
from mlgen.core.ranks import Ranks
from mlgen.core.seeds import seeded
from mlgen.templates.backgrounds.simple import IID, Background
from mlgen.templates.fitting.classes.seeding import reseeded, with_directions
from mlgen.templates.fitting.options import FitOptions
from mlgen.templates.fitting.registration import Registrar
from mlgen.templates.fitting.report import FitReport, StageResult, diagnose
from mlgen.templates.fitting.schedules import SCHEDULES, Stage
from mlgen.templates.fitting.start import given_start
from mlgen.templates.fitting.steps.iteration import Updates
from mlgen.templates.fitting.training_set import TrainingSet, left_out
from mlgen.templates.models.mixture import TemplateMixture
from mlgen.templates.scoring.chunks import Chunks
from mlgen.templates.scoring.frames import Frames
from mlgen.templates.scoring.parameters import Parameters
from mlgen.templates.scoring.reducers import Matches, best_matches, log_ratios
from mlgen.templates.scoring.variance import initial_component

# After a start from the graph, smaller gains come from fitting the noise.
TOLERANCE, FRAME_TOLERANCE = 1e-3, 2e-2
# A stage with rounds ends when its deviations change by less than this share.
SIGMA_TOLERANCE = 1e-3
HELD_OUT = 128  # patches whose log ratios are kept, to choose a scan's threshold by


@dataclass(frozen=True)
class Iteration:
    """One iteration's outcome, on the CPU."""

    step: int  # counts from 1, across stages and restarts
    result: StageResult  # its stage so far
    ends_stage: bool


class EM:
    """One fit. Iterate over it, then call ``finish``; the model changes only then.

    Args:
        background: left out, ``Natural()``, or ``Clutter()`` for a detector.
        history: an earlier run's ``history``, to continue it.
    """

    @as_guest
    def __init__(
        self,
        model: TemplateMixture,
        patches: PatchesLike,
        background: Background | None = None,
        options: FitOptions | None = None,
        history: Sequence[StageResult] = (),
    ) -> None:
        if getattr(model, "head", None):
            raise InputError("this detector has its own shape; give plain EM a new one")
        self.model = model
        self.background = background or model.default_background()
        self.options = options or FitOptions()
        self.ranks = Ranks.of_process_group() if self.options.distributed else Ranks()
        self.schedule = SCHEDULES[self.options.schedule or model.default_schedule]
        self.stages = self.schedule.stages[: 1 if isinstance(self.background, IID) else None]
        self.data = TrainingSet(model, patches, self.background, self.options)
        self.updates = Updates(self.data, self.options, self.ranks, self.stages)
        # A batch's likelihood is too noisy to tell when to stop.
        tol = FRAME_TOLERANCE if isinstance(self.data.chunks, Frames) else TOLERANCE
        tol = tol if self.options.tol is None else self.options.tol
        self._tol = 0 if self.updates.in_batches else tol
        self.history = self._still_valid(history)

    @property
    def step(self) -> int:
        """How many iterations have been run."""
        return sum(len(result.log_ratios) for result in self.history)

    @as_guest
    def __iter__(self) -> Iterator[Iteration]:
        history, device = self.history, self.data.chunks.device
        parameters = history[-1].parameters.map(lambda v: v.to(device)) if history else None
        while True:
            # Not across the yield, where it would leak into the caller.
            with torch.no_grad():
                result = history[-1] if history else None
                if result is None or parameters is None or self._is_over(result):
                    if (result := self._begin_stage(parameters)) is None:
                        return
                    parameters = result.parameters
                stage = self._stage(result)
                log_ratio, parameters, on_host = self.updates.step(parameters, stage, result)
            # One assignment, so that an interrupt leaves a history that can be resumed.
            place = slice(len(history) - bool(result.log_ratios), None)
            result = replace(result, log_ratios=(*result.log_ratios, log_ratio), parameters=on_host)
            history[place] = [result]
            yield Iteration(self.step, result, ends_stage=self._is_over(result))

    @as_guest
    def finish(self, calibrate: bool = True) -> FitReport:
        """Run whatever is left, put the best restart into the model, and calibrate a detector."""
        for _ in self:
            pass
        finals = {result.final: result for result in self.history[::-1] if result.final is not None}
        best = finals[max(finals)]
        data, stages = self.data, [r for r in self.history if r.restart == best.restart]
        first_stage = [result for result in stages if result.stage == stages[0].stage][-1]
        data.install(best.parameters, self.model)
        if self.updates.is_general:
            self.model.mark_fitted_()
        else:
            self.model.expect_(*left_out(self.model, self.matches(HELD_OUT), len(data.given)))
        if calibrate and self.model.calibrates:
            self.model.calibrate_(self.background.source, data.chunks.device)
        return FitReport(
            log_ratio=max(finals),
            restart=best.restart,
            history=list(self.history),
            converged=all(result.converged(self._tol) for result in stages),
            n_patches=len(data.given),
            n_flat=data.n_flat,
            eta=data.background_sample.eta,
            diagnosis=diagnose(best.parameters, data.chunks),
            # Against a smooth background, further templates gain by their luck with sigma alone.
            validation=self.held_out(first_stage.parameters),
        )

    def held_out(self, parameters: Parameters) -> Tensor | None:
        """The log ratios of the options' ``validation`` patches."""
        return self._reduced(log_ratios, parameters, self.data.held_out)

    @as_guest
    def snapshot(self) -> TemplateMixture:
        """A copy of the model with the latest iteration's parameters."""
        return self.data.install(self.history[-1].parameters, copy.deepcopy(self.model))

    @as_guest
    def matches(self, most: int | None = None) -> Matches:
        """The most probable template and pose for each patch that is not flat, or for ``most``."""
        chunks = self.data.chunks
        chunks = chunks if most is None else chunks.select(chunks.patches.spread(most))
        return self._reduced(best_matches, self.model.get_parameters(), chunks)

    @torch.no_grad()
    def _reduced(self, reducer: Any, parameters: Parameters, chunks: Chunks | None) -> Any:
        if chunks is None:
            return None
        parameters = parameters.map(lambda value: value.to(chunks.device))
        return reducer(*self.model.scoring(parameters, chunks), chunks)

    def _begin_stage(self, parameters: Parameters | None) -> StageResult | None:
        """The next round, stage or restart, with no iterations yet. None if all are done."""
        if parameters is None:
            return self._begin_restart(0)
        last = self.history[-1]
        stage, round_ = self._stage(last), last.round + 1
        if stage.reseeds and round_ < stage.max_rounds and (new := self._reseeded(last)):
            return StageResult(last.restart, stage.name, round_, new)
        if round_ >= stage.max_rounds or stage.reseeds or self._sigmas_settled(stage, parameters):
            following = self.stages[self.stages.index(stage) + 1 :]
            if not following:
                if last.final is None:
                    final = self.updates.log_ratio(parameters, stage)
                    self.history[-1] = replace(last, final=final)
                return self._begin_restart(last.restart + 1)
            stage, round_ = following[0], 0
        parameters = replace(parameters, sigmas=self._sigmas(stage, parameters))
        if parameters.directions is not None:
            rest = self.data.background_sample.sigmas(parameters.directions.flatten(0, 1))
            rest = self.ranks.as_at_leader(rest).unflatten(0, parameters.directions.shape[:2])
            parameters = replace(parameters, direction_sigmas=rest)
        return StageResult(last.restart, stage.name, round_, parameters)

    def _reseeded(self, last: StageResult) -> Parameters | None:
        """With new templates for those that emptied or merged. None if there is nothing to gain."""
        chunks, old = self.data.chunks, last.parameters
        found = diagnose(old, chunks)
        spare = sorted({*found.emptied, *(second for _, second in found.merged)})
        if not spare or len(spare) == len(old.rates) or self.options.start is not None:
            return None
        old, generator = (
            old.map(lambda v: v.to(chunks.device)),
            seeded(self.options.seed, 1 + last.restart),
        )
        bases = self.ranks.from_leader(lambda: reseeded(chunks, old.bases, spare, generator).cpu())
        if torch.equal(bases, last.parameters.bases):
            return None
        return replace(Parameters.initial(bases.to(old.templates), self.model.poses), null=old.null)

    def _begin_restart(self, restart: int) -> StageResult | None:
        if restart >= self.options.n_init:
            return None
        # Each restart has its own stream, so a resumed run needs no saved random state.
        data, generator = self.data, seeded(self.options.seed, 1 + restart)

        def start() -> Tensor:
            if self.options.start is None:
                registrar = partial(Registrar, self.updates.kind, self.updates.lowest)
                found = self.schedule.start(data.chunks, registrar, generator)
            else:
                found = given_start(self.options.start, self.model.templates.shape)
            found = found.to(data.chunks.device)
            return (
                found if found.ndim == 5 else with_directions(data.chunks, found, generator)
            ).cpu()

        templates = self.ranks.from_leader(start)
        templates = templates.to(data.chunks.device, data.chunks.dtype)
        parameters = Parameters.initial(templates, self.model.poses)
        if self.model.null is not None and data.background_sample.variances is not None:
            null = initial_component(data.background_sample.variances)
            parameters = replace(parameters, null=null.to(parameters.templates))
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
        return len(result.log_ratios) >= self.options.max_iter or result.converged(self._tol)

    def _sigmas(self, stage: Stage, parameters: Parameters) -> Tensor:
        if stage.exact:
            assert self.updates.moment is not None
            sigmas = self.updates.moment.sigmas(parameters.templates)
        else:
            assert stage.sigmas is not None
            sigmas = stage.sigmas(self.data.background_sample.sigmas(parameters.templates))
        return self.ranks.as_at_leader(sigmas)

    def _sigmas_settled(self, stage: Stage, parameters: Parameters) -> bool:
        change = self._sigmas(stage, parameters) / parameters.sigmas - 1
        return bool(change.abs().max() < SIGMA_TOLERANCE)
