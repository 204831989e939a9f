"""The patches, cut into tasks for the compiled code and dealt out to threads."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from threading import Event
from typing import TypeVar

import numpy as np
import torch

from mlgen.core.memory import kept_within
from mlgen.core.vectors import LANES
from mlgen.templates.kernels.cpu.geometry import Geometry, geometry_of, support_of
from mlgen.templates.kernels.cpu.packing import Pack, Source, pack, packed_bytes, source_of
from mlgen.templates.scoring.chunks import Chunks, Piece

BATCH_BYTES = 2**18  # of pixels and scores, so that they stay in the second-level cache
BATCH_WINDOWS = 192  # of one warp: enough that the products outweigh what is done once for each
TASK_BYTES = 2**23
# Work is counted in pixels times vectors, which each take about a clock cycle.
TASK_WORK = 2**22
THREAD_WORK = 2**19  # to start a thread, and to join it

Result = TypeVar("Result")


@dataclass(frozen=True)
class Task:
    piece: Piece
    work: int
    scratch_bytes: int  # for one patch
    packed: Pack | None = None  # if it is kept


class Tasks:
    """Of one set of patches and its parts."""

    def __init__(self, chunks: Chunks) -> None:
        self.chunks, self.support = chunks, support_of(chunks.places)
        self.threads, self.budget = torch.get_num_threads(), chunks.memory.half(chunks.device)
        geometry = partial(geometry_of, chunks.places, self.support)
        self.geometry = kept_within(self.budget // 4, geometry)
        self._kept: dict[bool, list[Task]] = {}

    def of(self, part: Chunks, variances: bool) -> list[Task]:
        """Packs that are kept have the windows' ``variances`` if those are wanted."""
        if part is not self.chunks:
            return list(self._plan(part))
        if variances not in self._kept:
            tasks = list(self._plan(part))
            if part.can_keep(lambda size: packed_bytes(self.geometry(size))):
                tasks = [replace(task, packed=self.packed(task, variances)) for task in tasks]
            self._kept = {variances: tasks}
        return self._kept[variances]

    def source(self, task: Task) -> Source:
        return source_of(task.piece.read(), self.chunks.places.rows.overhang)

    def packed(self, task: Task, variances: bool) -> Pack:
        geometry = self.geometry(task.piece.group.size)
        return task.packed or pack(self.source(task), geometry, variances)

    def on_threads(
        self, run: Callable[[Iterator[Task]], Result], tasks: list[Task], sum_bytes: int = 0
    ) -> list[Result]:
        """Deal the tasks out beforehand, so that every run adds them up in the same order.

        ``sum_bytes`` is what a thread needs for sums of its own.
        """
        # Each further thread shortens the shared work by less, and costs the same to set up.
        useful = math.isqrt(sum(task.work for task in tasks) // (THREAD_WORK + sum_bytes // 2))
        fitting = self.budget // (sum_bytes + max(task.scratch_bytes for task in tasks))
        count = max(1, min(self.threads, len(tasks), useful, fitting))
        shares: list[list[Task]] = [[] for _ in range(count)]
        loads, stop = [0] * count, Event()
        for task in tasks:
            least = loads.index(min(loads))
            shares[least].append(task)
            loads[least] += task.work

        def until_stopped(share: list[Task]) -> Result:
            return run(task for task in share if not stop.is_set())

        with ThreadPoolExecutor(count) as pool:
            try:
                others = [pool.submit(until_stopped, share) for share in shares[1:]]
                return [until_stopped(shares[0]), *(other.result() for other in others)]
            finally:
                stop.set()  # after an interrupt or an error

    def _plan(self, part: Chunks) -> Iterator[Task]:
        blocks = -(-part.n_templates // LANES)
        room = min(TASK_BYTES, self.budget // (3 * self.threads))
        for group in part.patches.groups:
            geometry = self.geometry(group.size)
            work = blocks * int(np.diff(geometry.window_bounds) @ np.diff(geometry.pixel_bounds))
            most = min(TASK_WORK // work, room // packed_bytes(geometry))
            most = max(1, min(most, part.chunk_size or most))
            for start in range(0, len(group), most):
                piece = Piece(group, start, min(start + most, len(group)))
                yield Task(piece, work * len(piece), _scratch_bytes(geometry, blocks))


def batch_length(geometry: Geometry, blocks: int, most: int) -> int:
    """How many patches go through both products together."""
    enough = -(-BATCH_WINDOWS * (len(geometry.window_bounds) - 1) // len(geometry.starts))
    return max(1, min(most, enough, BATCH_BYTES // _scratch_bytes(geometry, blocks)))


def _scratch_bytes(geometry: Geometry, blocks: int) -> int:
    return 4 * (len(geometry.inside) + 2 * LANES * blocks * len(geometry.starts))
