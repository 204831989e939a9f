"""Launches the Triton programs, and joins their sums."""

import math
from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial, reduce

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from mlgen.core.images.patches import Size
from mlgen.core.memory import kept_within
from mlgen.templates.kernels.cuda import programs
from mlgen.templates.kernels.cuda.graphs import Replayed
from mlgen.templates.kernels.cuda.work import ROWS, Work, plan, segments_of, work_for
from mlgen.templates.kernels.plain import Kernel
from mlgen.templates.scoring.chunks import Chunks
from mlgen.templates.scoring.parameters import Parameters, Update
from mlgen.templates.scoring.score import Score
from mlgen.templates.scoring.statistics import Statistics
from mlgen.templates.scoring.variance import add_component
from mlgen.templates.scoring.windows import PosedTemplates

# These sizes keep both programs in registers on sm_90.
WARPS = 8
STEP = 16  # pixels in one product
MAX_LANES = 64  # templates in a block
NEVER = -1e30  # the term of a lane that holds no template


class CudaKernel(Kernel):
    """The E step is fused; the search for poses is torch's."""

    def __init__(self, chunks: Chunks) -> None:
        super().__init__(chunks)
        self.lanes = min(MAX_LANES, max(16, 2 ** math.ceil(math.log2(chunks.n_templates))))
        self.blocks = -(-chunks.n_templates // self.lanes)
        budget = chunks.memory.half(torch.device("cpu"))
        self.segments = kept_within(budget, partial(segments_of, chunks.places))
        self._work: list[Work] | None = None

        warp, *pixel = chunks.places.support_pixels()
        number = np.arange(len(warp)) - np.searchsorted(warp, warp)
        self.n_pixels = STEP * (int(number.max()) // STEP + 1)
        support = np.full((len(chunks.places.support), self.n_pixels, 3), -1, np.int32)
        support[warp, number] = np.stack(pixel, 1)
        self.support = torch.as_tensor(support, device=chunks.device)
        # Where each lies in a flattened canvas. The programs read and leave zeros past the end.
        on_canvas = np.zeros(support.shape[:2], np.int64)
        on_canvas[warp, number] = np.ravel_multi_index(pixel, chunks.places.support.shape[1:])
        self.on_canvas = torch.as_tensor(on_canvas, device=chunks.device)[:, None]

    def statistics(
        self, score: Score, posed: PosedTemplates, part: Chunks, pull: bool = True
    ) -> Statistics:
        count = part.n_templates
        filters = posed.canvases.flatten(2).gather(2, self.on_canvas.expand(-1, count, -1))
        tables = [self._padded(t.mT) for t in (filters, posed.means, posed.inverse_norms)]
        sums = (self._of_chunk(score, tables, work, pull) for work in self._works(part))
        return reduce(Statistics.__add__, sums)

    def driving(self, update: Update, repeats: bool) -> Update:
        device = self.chunks.device
        # A graph holds addresses, so the patches must stay where they are. Nor can it hold the
        # waits for the host that deterministic algorithms bring.
        repeats = repeats and not torch.are_deterministic_algorithms_enabled()
        if repeats and device.type == "cuda" and self.chunks.can_keep(self._kept_bytes):
            update = Replayed(update)

        def on_device(parameters: Parameters) -> tuple[Tensor, Parameters]:
            with self._current():
                return update(parameters)

        return on_device

    def _current(self) -> torch.cuda.device | nullcontext[None]:
        """Triton and graphs work on the current device, whatever their tensors' own."""
        device = self.chunks.device
        return torch.cuda.device(device) if device.type == "cuda" else nullcontext()

    def _works(self, part: Chunks) -> Iterable[Work]:
        if part is self.chunks and self._work is not None:
            return self._work
        numbers = self.n_pixels * self.blocks * self.lanes
        chunks = plan(part, self.segments, self.blocks, numbers)
        works = (work_for(pieces, part, self.segments, numbers) for pieces in chunks)
        if part is self.chunks and part.can_keep(self._kept_bytes):
            self._work = list(works)
            return self._work
        return works

    def _kept_bytes(self, size: Size) -> int:
        return 4 * (self.chunks.places.channels * math.prod(size) + 1)

    def _padded(self, values: Tensor, padding: float = 0) -> Tensor:
        """(..., M) values, filled up to whole blocks."""
        extra = self.blocks * self.lanes - values.shape[-1]
        return pad(values.float(), (0, extra), value=padding).contiguous()

    def _of_chunk(self, score: Score, tables: list[Tensor], work: Work, pull: bool) -> Statistics:
        n, grid = len(work.gains), (len(work.table), self.blocks)
        offsets = score.offsets - score.in_reach(work.fits).log()[:, None]
        inputs = (
            *(work.table, work.constants, work.places, work.pixels, self.support, *tables),
            self._padded(offsets, NEVER),
            *(self._padded(values) for values in (score.rates, score.curvatures)),
            score.rates.new_full((1,), score.lowest),
        )
        sizes = (self.chunks.places.channels, self.n_pixels, ROWS, STEP, self.lanes)

        log_sums = work.gains.new_full((n, work.n_poses * self.blocks), -torch.inf)
        variances = work.gains.new_full((n, work.n_poses), -1)
        with self._current():
            programs.score[grid](*inputs, log_sums, variances, *sizes, num_warps=WARPS)
        peaks = log_sums.amax(1)
        shares = log_sums.sub_(peaks[:, None]).exp_().sum(1)
        whole = add_component(score.null, peaks + shares.log(), lambda: variances.T * work.gains**2)
        scales = (1 - whole.share) / shares

        totals = peaks.new_empty(grid[0], 5, self.blocks * self.lanes)
        pulls = peaks.new_zeros(grid[0], self.n_pixels if pull else 1, totals.shape[2])
        with self._current():
            outputs = peaks, scales, totals, pulls
            programs.add_up[grid](*inputs, *outputs, *sizes, pull, num_warps=WARPS)

        def joined(values: Tensor, column: int, rows: int) -> Tensor:
            """In float64, the order of these additions does not reach the float32 model."""
            values = values[..., : self.chunks.n_templates].double()
            sums = values.new_zeros(rows, *values.shape[1:])
            return sums.index_add_(0, work.table[:, column], values)

        (n_warps, count), n_overlaps = score.priors.shape, self.chunks.places.host_counts.shape[1]
        by_pattern = joined(totals[:, 0], programs.PATTERN.value, work.fits.numel())
        by_pattern = by_pattern.view(-1, n_warps, count)
        by_overlap = joined(totals[:, 1:], programs.OVERLAP.value, n_warps * n_overlaps)
        by_overlap = by_overlap.view(n_warps, -1, 4, count)
        correlations, pull_means, alignment, mass = by_overlap.permute(2, 0, 3, 1)
        canvases = by_pattern.new_zeros(n_warps, count, self.chunks.places.support[0].numel())
        if pull:
            by_warp = joined(pulls, programs.WARP.value, n_warps).mT
            canvases.scatter_add_(2, self.on_canvas.expand_as(by_warp), by_warp)
        return Statistics(
            **whole.totals(),
            counts=by_pattern.sum(0),
            unfit_counts=score.unfit_draws(work.fits, by_pattern.sum(1)),
            correlations=correlations.sum((0, 2)),
            pull=canvases,
            pull_means=pull_means,
            alignment=alignment,
            mass=mass,
        )
