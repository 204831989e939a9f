"""Hands the model to the compiled code, and turns what comes back into tensors."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, reduce

import numpy as np
import torch
from torch import Tensor

from mlgen.core.images.patches import Size
from mlgen.core.vectors import LANES, TILE
from mlgen.templates.kernels.cpu.best_poses import find_best
from mlgen.templates.kernels.cpu.packing import NO_SOURCE, empty_pack
from mlgen.templates.kernels.cpu.products import Filters, aligned, from_blocks, in_blocks
from mlgen.templates.kernels.cpu.statistics import DROPPED, NEVER, Scratch, Sums, Terms, accumulate
from mlgen.templates.kernels.cpu.tasks import Task, Tasks, batch_length
from mlgen.templates.kernels.plain import Kernel
from mlgen.templates.scoring.chunks import Chunks
from mlgen.templates.scoring.parameters import Parameters, Update
from mlgen.templates.scoring.score import Score
from mlgen.templates.scoring.statistics import Statistics
from mlgen.templates.scoring.variance import Constants
from mlgen.templates.scoring.windows import PosedTemplates

# The counts of patches that the same warps fit are kept apart, under those warps' flags.
CountsByFits = dict[bytes, np.ndarray]


class CpuKernel(Kernel):
    """The fused E step and pose search, for float32 on a CPU."""

    def __init__(self, chunks: Chunks) -> None:
        self.chunks, self.tasks = chunks, Tasks(chunks)
        self.support, self.geometry = self.tasks.support, self.tasks.geometry

    def statistics(
        self, score: Score, posed: PosedTemplates, part: Chunks, pull: bool = True
    ) -> Statistics:
        filters, null = Filters.of(posed, self.support), score.null
        constants = np.zeros(0) if null is None else torch.stack(Constants.of(null)).numpy()
        rates, curvatures = in_blocks(score.rates), in_blocks(score.curvatures)
        count = part.n_templates

        @lru_cache(None)
        def offsets_for(fits: bytes) -> np.ndarray:
            lost = 0 if all(fits) else score.in_reach(score.priors.new_tensor(list(fits))).log()
            return in_blocks(score.offsets - lost, NEVER)

        def run(tasks: Iterator[Task]) -> tuple[Sums, CountsByFits]:
            sums, room = self._empty_sums(filters, pull), _Room()
            counts: CountsByFits = defaultdict(lambda: np.zeros_like(sums.counts))
            for task in tasks:
                geometry = self.geometry(task.piece.group.size)
                places = geometry.window_bounds[1:] - geometry.window_bounds[:-1]
                fits, cutoff = (places > 0).tobytes(), DROPPED / (len(geometry.starts) * count)
                terms = Terms(
                    offsets_for(fits), rates, curvatures, score.lowest, constants, math.log(cutoff)
                )
                batch = batch_length(geometry, filters.blocks, len(task.piece))
                source = NO_SOURCE if task.packed else self.tasks.source(task)
                packed = task.packed or empty_pack(batch, geometry, null is not None)
                scratch = room.scratch(batch, places, filters.blocks)
                own = sums._replace(counts=counts[fits])
                accumulate(geometry, source, packed, filters, terms, batch, scratch, own)
            return sums, counts

        tasks, sum_bytes = self.tasks.of(part, null is not None), 6 * pull * filters.pixels.nbytes
        shares, counts = zip(*self.tasks.on_threads(run, tasks, sum_bytes), strict=True)
        for share in shares[1:]:
            for total, own in zip(shares[0], share, strict=True):
                total += own
        return self._unpack(shares[0], counts, score)

    def driving(self, update: Update, repeats: bool) -> Update:
        """Torch's idle threads spin for milliseconds after an operation, on the kernel's cores."""

        def alone(parameters: Parameters) -> tuple[Tensor, Parameters]:
            threads = torch.get_num_threads()
            torch.set_num_threads(1)
            try:
                return update(parameters)
            finally:
                torch.set_num_threads(threads)

        return alone if self.tasks.threads > 1 else update

    def best_poses(
        self, posed: PosedTemplates, penalties: Callable[[Size], Tensor], lowest: float
    ) -> tuple[Tensor, ...]:
        filters, count = Filters.of(posed, self.support), posed.canvases.shape[1]
        whole = self.chunks.places.host_counts[:, 0]

        @lru_cache(self.tasks.threads)
        def windows_of(size: Size) -> tuple[np.ndarray, ...]:
            warp, down, across = self.chunks.places.windows(size)[:3]
            covered = (self.geometry(size).counts / whole[warp]).astype(np.float32)
            return warp, down, across, covered, penalties(size).numpy()[down, across]

        def search(task: Task) -> tuple[np.ndarray, ...]:
            geometry = self.geometry(task.piece.group.size)
            warp, down, across, covered, penalty = windows_of(task.piece.group.size)
            packed = self.tasks.packed(task, variances=False)
            batch = batch_length(geometry, 1, packed.patches)
            room = batch * int(np.bincount(warp).max()) + 2 * TILE
            starts, products = np.empty(room, np.int32), aligned(room, np.float32)
            best = np.zeros((3, packed.patches, filters.blocks * LANES), np.float32)
            best[0] = NEVER
            merits = (covered, penalty, lowest)
            find_best(geometry, packed, filters, *merits, batch, starts, products, best.ravel())
            merit, correlation, which = best[..., :count]
            return merit, correlation, *(v[which.astype(int)] for v in (warp, down, across))

        tasks = self.tasks.of(self.chunks, variances=False)
        shares = self.tasks.on_threads(lambda own: {id(task): search(task) for task in own}, tasks)
        found = reduce(dict.__or__, shares)
        columns = zip(*(found[id(task)] for task in tasks), strict=True)
        return tuple(torch.from_numpy(np.concatenate(column)) for column in columns)

    def _empty_sums(self, filters: Filters, pull: bool) -> Sums:
        chunks, overlaps = self.chunks, len(filters.means) // LANES
        runs = pull * chunks.n_templates * len(self.support.run_starts)
        return Sums(
            scalars=np.zeros(3),
            counts=aligned(filters.blocks * len(chunks.places.support)),
            correlations=aligned(filters.blocks),
            pull=aligned(pull * len(filters.pixels) // LANES),
            pull_runs=aligned(runs),
            recent_runs=aligned(runs, np.float32),
            pull_means=aligned(overlaps),
            alignment=aligned(overlaps),
            mass=aligned(overlaps),
        )

    def _unpack(self, sums: Sums, by_fits: Iterable[CountsByFits], score: Score) -> Statistics:
        (n_warps, count), window = score.priors.shape, self.chunks.places.support.shape[1:]
        counts, unfit_counts = torch.zeros(2, n_warps, count, dtype=torch.float64)
        for key, blocks in (item for share in by_fits for item in share.items()):
            counts += (own := torch.from_numpy(from_blocks(blocks, count)))
            if not all(key):
                unfit_counts += score.unfit_draws(own.new_tensor([list(key)]), own.sum(0))
        pull = np.zeros((n_warps, *window, count))
        if len(sums.pull):
            singly = sums.pull_runs.reshape(count, -1).take(self.support.run_slots, 1)
            pull[self.support.pixels] = from_blocks(sums.pull, count)[self.support.slots] + singly.T

        def by_warp(rows: np.ndarray) -> Tensor:
            return torch.from_numpy(rows.reshape(n_warps, -1, count)).mT

        log_ratio, null_count, null_variance = torch.from_numpy(sums.scalars)
        return Statistics(
            log_ratio=log_ratio,
            counts=counts,
            unfit_counts=unfit_counts,
            correlations=torch.from_numpy(from_blocks(sums.correlations, count)[0]),
            pull=by_warp(pull),
            pull_means=by_warp(from_blocks(sums.pull_means, count)),
            alignment=by_warp(from_blocks(sums.alignment, count)),
            mass=by_warp(from_blocks(sums.mass, count)),
            null_count=null_count,
            null_variance=null_variance,
        )


class _Room:
    """One thread's scratch space, which grows to the largest batch."""

    def __init__(self) -> None:
        self.sizes = [0, 0, 0, 0]

    def scratch(self, batch: int, places: np.ndarray, blocks: int) -> Scratch:
        own = places.tolist()
        wanted = (batch * blocks * sum(own), batch * blocks * len(own), batch * max(own), batch)
        if any(new > old for new, old in zip(wanted, self.sizes, strict=True)):
            self.sizes = np.maximum([size + size // 4 for size in wanted], self.sizes).tolist()
            cells, segments, windows, patches = self.sizes
            self.arrays = Scratch(
                correlations=aligned(cells + 2 * TILE, np.float32),
                terms=aligned(cells, np.float32),
                kept=np.empty(cells, np.int32),
                kept_counts=np.empty(segments, np.int64),
                weights=aligned(2 * windows + 1, np.float32),
                starts=np.empty(2 * windows + TILE, np.int32),
                best=aligned(patches, np.float32),
                totals=aligned(patches, np.float32),
                scales=np.empty(patches, np.float32),
            )
        return self.arrays
