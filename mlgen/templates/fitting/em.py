"""The EM loop. It yields one record per iteration and knows nothing of who reads them."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mlgen.core.devices import resolve_device
from mlgen.core.errors import InputError
from mlgen.core.guest import as_guest
from mlgen.core.images.patches import Patches, PatchesLike
from mlgen.core.images.storage import as_tensor
from mlgen.core.ranks import Ranks
from mlgen.templates.backgrounds.interface import IID, Background, draw_for_fitting
from mlgen.templates.fitting.history import StageResult
from mlgen.templates.fitting.options import FitOptions
from mlgen.templates.fitting.report import FitReport, diagnose
from mlgen.templates.fitting.schedules import SCHEDULES, Stage
from mlgen.templates.fitting.steps.exact_sigma import SecondMoment, check_poses
from mlgen.templates.fitting.steps.iteration import Updates
from mlgen.templates.front_ends.extractor import FrontEnd
from mlgen.templates.models.mixture import TemplateMixture
from mlgen.templates.models.sampling import seeded
from mlgen.templates.scoring.chunks import Layout
from mlgen.templates.scoring.parameters import Parameters
from mlgen.templates.scoring.reducers import Matches, best_matches
from mlgen.templates.scoring.variance import initial_component
from mlgen.templates.sphere import standardize

# A stage with rounds ends when its deviations change by less than this share.
SIGMA_TOLERANCE = 1e-3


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
        self.model = model
        self.background = background or model.default_background()
        self.options = options or FitOptions()
        self.ranks = Ranks.of_process_group() if self.options.distributed else Ranks()
        self.schedule = SCHEDULES[self.options.schedule or model.default_schedule]
        self.stages = self.schedule.stages[: 1 if isinstance(self.background, IID) else None]

        if exact := any(stage.exact for stage in self.stages):
            check_poses(model.poses, model.front_end)

        count, channels = model.templates.shape[:2]
        device = resolve_device(self.options.device)
        if self.options.device == "auto" and model.templates.is_cuda:
            device = model.templates.device
        with torch.no_grad():
            given = model.read(patches)
            given.check_finite()
            if not len(given):
                raise InputError("there are no patches; pass at least one")
            plain = model.front_end == FrontEnd()
            kept = _usable(given, given, model) if plain else given
            self.patch_size = kept.smallest
            # A copy holds the front end, which may learn from the background, until ``finish``.
            self.working = copy.deepcopy(model).to(device)
            self._draw_background()
            seen = self.working.prepare(given)
            self.given = kept if plain else _usable(given, seen, model)
            self.patches = kept if plain else _usable(seen, seen, model)
            ratios = (given.saved_sizes().double() / seen.sizes()).median(0).values.tolist()
            self.box_size = (model.size[0] * ratios[0], model.size[1] * ratios[1])
            self.n_flat = len(given) - len(self.patches)
            dtype, chunk_size = model.templates.dtype, self.options.chunk_size
            self.layout = Layout(
                self.patches,
                model.warps,
                count,
                channels,
                device,
                dtype,
                chunk_size,
                self.options.memory,
                model.one_sided,
            )
            moment = None
            if exact:
                shrinkage = self.options.shrinkage or model.default_shrinkage
                moment = SecondMoment.of(self.background_sample.patches, shrinkage, device)
            self.updates = Updates(self.layout, self.options, self.ranks, moment)
        # A batch's likelihood is too noisy to tell when to stop.
        self._tol = 0 if self.updates.in_batches else self.options.tol
        self.history = self._still_valid(history)

    def _draw_background(self) -> None:
        model = self.working
        shape = model.background_shape(self.patch_size)
        sample = draw_for_fitting(self.background, shape, seeded(self.options.seed))
        self.portable_background = self.background.portable(sample)
        model.front_end = model.front_end.fitted(sample.patches)
        self.background_sample = sample
        if model.front_end != FrontEnd():
            windows = map(model.front_end.for_windows(model.size), sample.patches.split(512))
            self.background_sample = replace(sample, patches=standardize(torch.cat(list(windows))))
        if model.null is not None and sample.variances is None:
            raise InputError(
                f"model.variance needs photographs to measure variances on, and "
                f"background={self.background.name} has none; use natural or clutter"
            )

    @property
    def step(self) -> int:
        """How many iterations have been run."""
        return sum(len(result.log_ratios) for result in self.history)

    @as_guest
    def __iter__(self) -> Iterator[Iteration]:
        history, device = self.history, self.layout.device
        parameters = history[-1].parameters.map(lambda v: v.to(device)) if history else None
        while True:
            # Not across the yield, where it would leak into the caller.
            with torch.no_grad():
                result = history[-1] if history else None
                if result is None or parameters is None or self._is_over(result):
                    if (result := self._begin_stage(parameters)) is None:
                        return
                    parameters = result.parameters
                log_ratio, parameters, on_host = self.updates.step(
                    parameters, self._stage(result), result
                )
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
        self._install(best.parameters, self.model)
        if calibrate and self.model.calibrates:
            self.model.calibrate_(self.background.source, self.layout.device)
        stages = [result for result in self.history if result.restart == best.restart]
        return FitReport(
            log_ratio=max(finals),
            restart=best.restart,
            history=list(self.history),
            converged=all(result.converged(self._tol) for result in stages),
            n_patches=len(self.patches),
            n_flat=self.n_flat,
            eta=self.background_sample.eta,
            diagnosis=diagnose(best.parameters, self.layout),
        )

    @as_guest
    def snapshot(self) -> TemplateMixture:
        """A copy of the model with the latest iteration's parameters."""
        return self._install(self.history[-1].parameters, copy.deepcopy(self.model))

    @as_guest
    def matches(self, most: int | None = None) -> Matches:
        """The most probable template and pose for each patch that is not flat, or for ``most``."""
        layout = self.layout
        if most is not None and most < len(self.patches):
            layout = layout.of(self.patches.select(self.patches.spread(most)))
        parameters = self.model.get_parameters().map(lambda v: v.to(layout.device))
        return best_matches(parameters, layout)

    def _install(self, parameters: Parameters, model: TemplateMixture) -> TemplateMixture:
        model.set_parameters(parameters)
        model.front_end = self.working.front_end
        model.patch_size, model.background = self.patch_size, self.portable_background
        model.box_size, model.calibration = self.box_size, None
        home = model.templates.device
        model.to(self.layout.device).describe_(self.given)
        return model.to(home)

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
                    self.history[-1] = replace(
                        last, final=self.updates.log_ratio(parameters, stage)
                    )
                return self._begin_restart(last.restart + 1)
            stage, round_ = following[0], 0
        parameters = replace(parameters, sigmas=self._sigmas(stage, parameters))
        return StageResult(last.restart, stage.name, round_, parameters)

    def _begin_restart(self, restart: int) -> StageResult | None:
        if restart >= self.options.n_init:
            return None
        # Each restart has its own stream, so a resumed run needs no saved random state.
        layout, generator = self.layout, seeded(self.options.seed, 1 + restart)
        start = self.options.start
        if start is None:
            templates = self.ranks.from_leader(
                lambda: self.schedule.start(layout, self.updates.kind, generator).cpu()
            )
        else:
            templates = self._given(start)
        parameters = Parameters.initial(templates.to(layout.device, layout.dtype), self.model.poses)
        if self.model.null is not None and self.background_sample.variances is not None:
            null = initial_component(self.background_sample.variances)
            parameters = replace(parameters, null=null.to(parameters.templates))
        return StageResult(restart, self.stages[0].name, 0, parameters)

    def _given(self, start: Tensor) -> Tensor:
        templates, shape = as_tensor(start).double(), self.model.templates.shape
        templates = templates[:, None] if templates.ndim == 3 else templates
        if (
            templates.shape != shape
            or not (standardize(templates).flatten(1).norm(dim=1) > 0).all()
        ):
            raise InputError(f"start must be {tuple(shape)} finite templates, none of them flat")
        return standardize(templates)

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
            sigmas = stage.sigmas(self.background_sample.sigmas(parameters.templates))
        return self.ranks.as_at_leader(sigmas)

    def _sigmas_settled(self, stage: Stage, parameters: Parameters) -> bool:
        change = self._sigmas(stage, parameters) / parameters.sigmas - 1
        return bool(change.abs().max() < SIGMA_TOLERANCE)


def _usable(patches: Patches, seen: Patches, model: TemplateMixture) -> Patches:
    """Set aside those that are flat as ``seen``: only a variance component can learn from them."""
    flat, n_templates = seen.flat(), len(model.templates)
    n_flat = int(flat.sum())
    if n_flat == len(patches):
        raise InputError("every patch is flat, so there is nothing to learn; check data.path")
    if len(patches) - n_flat < n_templates:
        raise InputError(
            f"model.n_templates={n_templates}, but there are only {len(patches) - n_flat} "
            f"patches{' that are not flat' if n_flat else ''}; lower it, or add patches"
        )
    return patches.select(~flat) if n_flat and model.null is None else patches
