"""Cuts the patches into tasks for the compiled code, runs them on threads, and joins the sums."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import lru_cache, partial, reduce
from threading import Event
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from mlgen.patches import Size
from mlgen.templates.correlation import PosedTemplates
from mlgen.templates.cpu.best_poses import find_best
from mlgen.templates.cpu.geometry import Geometry, geometry_of, support_of
from mlgen.templates.cpu.packing import (
    NO_SOURCE,
    Pack,
    Source,
    empty_pack,
    pack,
    packed_bytes,
    source_of,
)
from mlgen.templates.cpu.products import Filters, aligned, filters_of, from_blocks, in_blocks
from mlgen.templates.cpu.statistics import DROPPED, NEVER, Scratch, Sums, Terms, accumulate
from mlgen.templates.cpu.vectors import LANES, TILE
from mlgen.templates.e_step import Statistics
from mlgen.templates.layout import Layout, Piece
from mlgen.templates.likelihood import Coefficients
from mlgen.templates.parameters import Parameters, Update
from mlgen.templates.variance import Constants

BATCH_BYTES = 2**18  # of pixels and scores, so that they stay in the second-level cache
BATCH_WINDOWS = 192  # of one warp: enough that the products outweigh what is done once for each
TASK_BYTES = 2**23
TASK_WORK = 2**22  # pixels times vectors: a millisecond or two
KEPT_GEOMETRIES = 512

Result = TypeVar("Result")


@dataclass(frozen=True)
class Task:
    piece: Piece
    work: int
    packed: Pack | None = None  # if it is kept


class CpuKernel:
    """The fused E step and pose search, for float32 on a CPU. See ``kernels.Kernel``."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.support = layout, support_of(layout)
        self.threads = torch.get_num_threads()
        self.geometry: Callable[[Size], Geometry] = lru_cache(KEPT_GEOMETRIES)(
            partial(geometry_of, layout, self.support)
        )
        self.kept: list[Task] | None = None

    def statistics(self, coefficients: Coefficients, part: Layout, pull: bool = True) -> Statistics:
        filters, null = filters_of(coefficients.posed, self.support.pixels), coefficients.null
        constants = np.zeros(0) if null is None else torch.stack(Constants.of(null)).numpy()
        priors, offsets = coefficients.warp_priors.numpy(), coefficients.offsets.flatten(1).numpy()
        rates, curvatures = (
            in_blocks(values.flatten()) for values in (coefficients.rates, coefficients.curvatures)
        )
        count = part.n_templates

        @lru_cache(None)
        def offsets_for(fits: bytes) -> np.ndarray:
            """The warps that fit a patch share all of the prior."""
            lost = 0 if all(fits) else np.log(np.frombuffer(fits, bool) @ priors)
            return in_blocks(offsets - lost, NEVER)

        def run(tasks: Iterator[Task]) -> Statistics:
            sums, room = self._empty_sums(filters, pull), _Room()
            counts: dict[bytes, np.ndarray] = defaultdict(lambda: np.zeros_like(sums.counts))
            for task in tasks:
                geometry = self.geometry(task.piece.group.size)
                places = geometry.window_bounds[1:] - geometry.window_bounds[:-1]
                fits, cutoff = (places > 0).tobytes(), DROPPED / (len(geometry.starts) * count)
                terms = Terms(offsets_for(fits), rates, curvatures, constants, math.log(cutoff))
                batch = _batch(geometry, filters.blocks, len(task.piece))
                source = NO_SOURCE if task.packed else self._read(task.piece)
                packed = task.packed or empty_pack(batch, geometry, null is not None)
                scratch = room.scratch(batch, places, filters.blocks)
                own = sums._replace(counts=counts[fits])
                accumulate(geometry, source, packed, filters, terms, batch, scratch, own)
            return self._unpack(sums, counts, priors)

        tasks = self._tasks(part, null is not None)
        return reduce(Statistics.__add__, _on_threads(run, tasks, self.threads))

    def driving(self, update: Update, repeats: bool) -> Update:
        """Torch's idle threads spin for milliseconds after an operation, on the kernel's cores."""

        def alone(parameters: Parameters) -> tuple[Tensor, Parameters]:
            threads = torch.get_num_threads()
            torch.set_num_threads(1)
            try:
                return update(parameters)
            finally:
                torch.set_num_threads(threads)

        return alone if self.threads > 1 else update

    def best_poses(
        self, posed: PosedTemplates, penalties: Callable[[Size], Tensor]
    ) -> tuple[Tensor, ...]:
        filters, count = filters_of(posed, self.support.pixels), posed.canvases.shape[1]
        whole = self.layout.overlap_counts.numpy()[:, 0, 0]

        @lru_cache(KEPT_GEOMETRIES)
        def windows_of(size: Size) -> tuple[np.ndarray, ...]:
            warp, down, across, _ = self.layout.windows(size)
            covered = (self.geometry(size).counts / whole[warp]).astype(np.float32)
            return warp, down, across, covered, penalties(size).numpy()[down, across]

        def search(task: Task) -> tuple[np.ndarray, ...]:
            geometry = self.geometry(task.piece.group.size)
            warp, down, across, covered, penalty = windows_of(task.piece.group.size)
            packed = task.packed or self._pack(task.piece, False)
            batch = _batch(geometry, 1, packed.patches)
            room = batch * int(np.bincount(warp).max()) + TILE
            starts, products = np.empty(room, np.int32), aligned(room, np.float32)
            best = np.zeros((3, packed.patches, filters.blocks * LANES), np.float32)
            best[0] = NEVER
            find_best(
                geometry, packed, filters, covered, penalty, batch, starts, products, best.ravel()
            )
            merit, correlation, which = best[..., :count]
            return merit, correlation, *(v[which.astype(int)] for v in (warp, down, across))

        tasks = self._tasks(self.layout, False)
        shares = _on_threads(
            lambda own: {id(task): search(task) for task in own}, tasks, self.threads
        )
        found = reduce(dict.__or__, shares)
        columns = zip(*(found[id(task)] for task in tasks), strict=True)
        return tuple(torch.from_numpy(np.concatenate(column)) for column in columns)

    def _tasks(self, part: Layout, variances: bool) -> list[Task]:
        if part is not self.layout:
            return list(self._plan(part))
        if self.kept is None or not self._has(variances):
            self.kept = list(self._plan(part))
            if part.can_keep(lambda size: packed_bytes(self.geometry(size))):
                self.kept = [replace(t, packed=self._pack(t.piece, variances)) for t in self.kept]
        return self.kept

    def _has(self, variances: bool) -> bool:
        packed = self.kept[0].packed if self.kept else None
        return not variances or packed is None or len(packed.log_variances) > 0

    def _plan(self, part: Layout) -> Iterator[Task]:
        blocks = -(-part.n_templates // LANES)
        room = min(TASK_BYTES, part.memory.half(part.device) // (3 * self.threads))
        for group in part.patches.groups:
            geometry = self.geometry(group.size)
            work = blocks * int(np.diff(geometry.window_bounds) @ np.diff(geometry.pixel_bounds))
            most = min(TASK_WORK // work, room // packed_bytes(geometry))
            most = max(1, min(most, part.chunk_size or most))
            for start in range(0, len(group), most):
                piece = Piece(group, start, min(start + most, len(group)))
                yield Task(piece, work * len(piece))

    def _read(self, piece: Piece) -> Source:
        return source_of(piece.read(), self.layout.rows.overhang)

    def _pack(self, piece: Piece, variances: bool) -> Pack:
        return pack(self._read(piece), self.geometry(piece.group.size), variances)

    def _empty_sums(self, filters: Filters, pull: bool) -> Sums:
        layout, overlaps = self.layout, len(filters.means) // LANES
        runs = pull * layout.n_templates * len(self.support.run_starts)
        return Sums(
            scalars=np.zeros(3),
            counts=aligned(filters.blocks * len(layout.warps.boxes)),
            correlations=aligned(filters.blocks),
            pull=aligned(pull * len(filters.pixels) // LANES),
            pull_runs=aligned(runs),
            recent_runs=aligned(runs, np.float32),
            pull_means=aligned(overlaps),
            alignment=aligned(overlaps),
            mass=aligned(overlaps),
        )

    def _unpack(
        self, sums: Sums, by_fits: dict[bytes, np.ndarray], priors: np.ndarray
    ) -> Statistics:
        (n_warps, count), layout = priors.shape, self.layout
        counts, unfit_counts = np.zeros((2, n_warps, count))
        for key, blocks in by_fits.items():
            fits, own = np.frombuffer(key, bool), from_blocks(blocks, count)
            counts += own
            unfit_counts += priors * ~fits[:, None] * (own.sum(0) / (fits @ priors))
        pull = np.zeros((n_warps, layout.channels, *layout.warps.canvas, count))
        if len(sums.pull):
            singly = sums.pull_runs.reshape(count, -1).take(self.support.run_slots, 1)
            pull[self.support.pixels] = from_blocks(sums.pull, count) + singly.T

        def by_warp(rows: np.ndarray) -> Tensor:
            return torch.from_numpy(rows.reshape(n_warps, -1, count)).mT

        log_ratio, null_count, null_variance = torch.from_numpy(sums.scalars)
        return Statistics(
            log_ratio=log_ratio,
            counts=torch.from_numpy(counts),
            unfit_counts=torch.from_numpy(unfit_counts),
            correlations=torch.from_numpy(from_blocks(sums.correlations, count)[0]),
            pull=by_warp(pull),
            pull_means=by_warp(from_blocks(sums.pull_means, count)),
            alignment=by_warp(from_blocks(sums.alignment, count)),
            mass=by_warp(from_blocks(sums.mass, count)),
            null_count=null_count,
            null_variance=null_variance,
        )


def _batch(geometry: Geometry, blocks: int, most: int) -> int:
    windows, n_warps = len(geometry.starts), len(geometry.window_bounds) - 1
    fitting = BATCH_BYTES // (4 * (len(geometry.inside) + 2 * LANES * blocks * windows))
    return max(1, min(most, fitting, -(-BATCH_WINDOWS * n_warps // windows)))


class _Room:
    """One thread's scratch space, which grows to the largest batch."""

    def __init__(self) -> None:
        self.sizes = (0, 0, 0, 0)

    def scratch(self, batch: int, places: np.ndarray, blocks: int) -> Scratch:
        own = places.tolist()
        wanted = (batch * blocks * sum(own), batch * blocks * len(own), batch * max(own), batch)
        if any(new > old for new, old in zip(wanted, self.sizes, strict=True)):
            cells, segments, windows, patches = self.sizes = tuple(  # type: ignore[assignment]
                max(new + new // 2, old) for new, old in zip(wanted, self.sizes, strict=True)
            )
            self.arrays = Scratch(
                correlations=aligned(cells + TILE, np.float32),
                terms=aligned(cells, np.float32),
                kept=np.empty(cells, np.int32),
                kept_counts=np.empty(segments, np.int64),
                weights=aligned(windows, np.float32),
                starts=np.empty(windows + TILE, np.int32),
                best=aligned(patches, np.float32),
                totals=aligned(patches, np.float32),
                scales=np.empty(patches, np.float32),
            )
        return self.arrays


def _on_threads(
    run: Callable[[Iterator[Task]], Result], tasks: list[Task], threads: int
) -> list[Result]:
    """Deal the tasks out beforehand, so that every run adds them up in the same order."""
    threads = min(threads, -(-sum(task.work for task in tasks) // TASK_WORK))
    shares: list[list[Task]] = [[] for _ in range(min(threads, len(tasks)))]
    loads, stop = [0] * len(shares), Event()
    for task in tasks:
        least = loads.index(min(loads))
        shares[least].append(task)
        loads[least] += task.work

    def until_stopped(share: list[Task]) -> Result:
        return run(task for task in share if not stop.is_set())

    with ThreadPoolExecutor(len(shares)) as pool:
        try:
            others = [pool.submit(until_stopped, share) for share in shares[1:]]
            return [until_stopped(shares[0]), *(other.result() for other in others)]
        finally:
            stop.set()  # after an interrupt or an error
