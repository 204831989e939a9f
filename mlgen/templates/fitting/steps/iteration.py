"""One iteration: this process's share of the E step, the sum over processes, and the M step."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mlgen.core.errors import InputError
from mlgen.core.ranks import Ranks
from mlgen.templates.fitting.options import FitOptions
from mlgen.templates.fitting.report import StageResult
from mlgen.templates.fitting.schedules import Stage
from mlgen.templates.fitting.steps.exact_sigma import SecondMoment, check_poses, exact_step
from mlgen.templates.fitting.steps.general import Gradients, general_step, gradients_of
from mlgen.templates.fitting.steps.m_step import m_step
from mlgen.templates.fitting.steps.mini_batches import blend, draw_batch, step_size
from mlgen.templates.fitting.training_set import TrainingSet
from mlgen.templates.kernels.choice import choose_kernel
from mlgen.templates.kernels.plain import Kernel
from mlgen.templates.scoring.chunks import Chunks
from mlgen.templates.scoring.frames import Frames
from mlgen.templates.scoring.parameters import Parameters, Update
from mlgen.templates.scoring.score import lowest_correlation
from mlgen.templates.scoring.statistics import Statistics


class Updates:
    """``moment`` is the background's, if any of the stages is exact."""

    def __init__(
        self, data: TrainingSet, options: FitOptions, ranks: Ranks, stages: Sequence[Stage]
    ) -> None:
        model, chunks = self.model, self.chunks = data.model, data.chunks
        self.seed, self.ranks = options.seed, ranks
        self.lowest = lowest_correlation(model.one_sided)
        self.moment: SecondMoment | None = None
        self.is_general = chunks.rank > 1 or isinstance(chunks, Frames)
        if self.is_general:
            _check_general(options, stages, chunks.rank)
        if any(stage.exact for stage in stages):
            check_poses(model.poses, model.extractor.whitens)
            shrinkage = options.shrinkage or model.default_shrinkage
            self.moment = SecondMoment.of(data.background_sample.patches, shrinkage, chunks.device)
        self.batch_size = min(options.batch_size or len(chunks.patches), len(chunks.patches))
        self.in_batches = self.batch_size < len(chunks.patches)
        self._check()
        self.kind = Kernel if self.is_general else choose_kernel(options.kernel, chunks)
        own = chunks.of(chunks.patches.shard(ranks.rank, ranks.count))
        self.kernel = self.kind(own.prepared() if isinstance(own, Frames) else own)
        self._current: tuple[Stage, Update] | None = None

    def step(
        self, parameters: Parameters, stage: Stage, so_far: StageResult
    ) -> tuple[float, Parameters, Parameters]:
        """The mean log ratio before it, and the new parameters on the device and on the CPU."""
        if self.in_batches:
            update = self.kernel.driving(partial(self._from_batch, stage, so_far), repeats=False)
        else:
            if self._current is None or self._current[0] is not stage:
                from_all = partial(self._from, self.kernel.chunks, stage)
                self._current = stage, self.kernel.driving(from_all, self.ranks.count == 1)
            update = self._current[1]
        with (
            torch.inference_mode(not self.is_general and self.chunks.device.type == "cpu"),
            torch.no_grad(),
        ):
            total, parameters = update(parameters)
        named = parameters.as_dict()
        packed = self.ranks.as_at_leader(_packed([total, *named.values()]))

        def unpacked(numbers: Tensor) -> Parameters:
            return Parameters(**dict(zip(named, _unpacked(numbers, named.values()), strict=True)))

        on_host = packed.cpu()  # the only wait for the device in an iteration
        new = unpacked(packed[1:])
        return (
            float(on_host[0]) / self.batch_size,
            new,
            new if packed.is_cpu else unpacked(on_host[1:]),
        )

    def log_ratio(self, parameters: Parameters, stage: Stage) -> float:
        """The mean over all patches."""
        total = self._statistics(self.kernel.chunks, stage, parameters, pull=False).log_ratio
        return float(total) / len(self.chunks.patches)

    def _statistics(self, part: Chunks, stage: Stage, parameters: Parameters, pull: bool) -> Any:
        scoring = self.model.scoring(parameters, part, stage.features_only)
        statistics: Statistics | Gradients = (
            gradients_of(*scoring, part)
            if self.is_general
            else self.kernel.statistics(*scoring, part, pull)
        )
        if self.ranks.count == 1:
            return statistics
        own = vars(statistics).values()
        return type(statistics)(*_unpacked(self.ranks.summed(_packed(own)), own))

    def _from(self, part: Chunks, stage: Stage, old: Parameters) -> tuple[Tensor, Parameters]:
        moves = "templates" not in stage.held
        statistics = self._statistics(part, stage, old, moves)
        if self.is_general:
            new = general_step(old, statistics, part, moves)
            return statistics.log_ratio, _holding(stage, old, new)
        new = m_step(old, statistics, part.places, self.lowest, moves and not stage.exact)
        if stage.exact:
            assert self.moment is not None
            new = replace(new, **exact_step(old, statistics, part.places, self.moment))
        return statistics.log_ratio, _holding(stage, old, new)

    def _from_batch(
        self, stage: Stage, so_far: StageResult, old: Parameters
    ) -> tuple[Tensor, Parameters]:
        batch = draw_batch(self.chunks.patches, self.batch_size, self.seed, so_far)
        part = self.chunks.of(batch.shard(self.ranks.rank, self.ranks.count))
        # The batch's own weights say how much it knows of each template, even if they are held.
        free = replace(stage, held=tuple(name for name in stage.held if name == "templates"))
        total, of_batch = self._from(part, free, old)
        step = step_size(len(so_far.log_ratios))
        new = _holding(stage, old, blend(old, of_batch, step, self.lowest < 0))
        if stage.exact:
            assert self.moment is not None
            new = replace(new, sigmas=self.moment.sigmas(new.templates))
        return total, new

    def _check(self) -> None:
        count, chunks = self.batch_size, self.chunks
        if self.in_batches and count < chunks.n_templates:
            raise InputError(
                f"`batch_size={count}` is less than `n_templates={chunks.n_templates}`; "
                "give some tens of patches for each template"
            )
        if count < self.ranks.count:
            raise InputError(f"{self.ranks.count} processes cannot share {count} patches")
        if not self.ranks.agree([(len(group), group.size) for group in chunks.patches.groups]):
            raise InputError("the processes have different patches; give all of them to each")


def _check_general(options: FitOptions, stages: Sequence[Stage], rank: int) -> None:
    if options.kernel == "fused" or any(stage.exact or stage.features_only for stage in stages):
        raise InputError(
            "a circle, clusters and a `rank` above 1 have no fused `kernel`, and no exact or "
            "features `schedule`; leave those out"
        )
    if rank > 1 and options.batch_size:
        raise InputError("a `rank` above 1 learns from all patches; leave `batch_size` out")


def _holding(stage: Stage, old: Parameters, new: Parameters) -> Parameters:
    return replace(new, **{name: getattr(old, name) for name in stage.held})


def _packed(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten().double() for tensor in tensors])


def _unpacked(numbers: Tensor, like: Iterable[Tensor]) -> list[Tensor]:
    like = list(like)
    parts = zip(numbers.split([tensor.numel() for tensor in like]), like, strict=True)
    return [part.view(tensor.shape).to(tensor.dtype, copy=True) for part, tensor in parts]
