"""The floor of an iteration: its two matrix products, with nothing else."""

import math

import torch

from benchmarks.timing import Job, seconds
from mlgen.core.guest import plain_torch
from mlgen.templates.scoring.chunks import Chunks

BLOCKS = {"cpu": (256, 1024, 4096, 16384), "cuda": (2**14, 2**17, 2**20)}


def padded_products(chunks: Chunks) -> Job:
    """As the torch path multiplies: every warp on one canvas, at every place of the smallest."""
    windows = sum(math.prod(chunks.places.count(g.size)) * len(g) for g in chunks.patches.groups)
    return _products(chunks, windows, math.prod(chunks.places.warps.canvas))


def unpadded_products(chunks: Chunks) -> Job:
    """The arithmetic of each warp's own pixels at its own places, in matrices of the best shape."""
    supports, work = chunks.places.warps.support.sum((1, 2)).cpu().numpy(), 0
    for group in chunks.patches.groups:
        work += len(group) * int(supports[chunks.places.windows(group.size).warp].sum())
    pixels = math.prod(chunks.places.warps.size)
    return _products(chunks, work // (pixels * len(supports)), pixels)


def _products(chunks: Chunks, n_windows: int, length: int) -> Job:
    """Filters by windows, then weights by windows, in the blocks and order that are fastest."""
    device, n_filters = chunks.device, chunks.n_templates * len(chunks.places.warps.boxes)

    def matrix(rows: int, columns: int, transposed: bool) -> torch.Tensor:
        if transposed:
            return torch.randn(columns, rows, device=device).T
        return torch.randn(rows, columns, device=device)

    def in_blocks(block: int, transposed: bool, total: int) -> Job:
        filters, pull = (matrix(n_filters, length, transposed) for _ in range(2))
        windows, scores = matrix(length, block, transposed), matrix(n_filters, block, transposed)

        def job() -> None:
            with plain_torch():
                for done in range(0, total, block):
                    part = windows[:, : total - done]
                    weights = torch.mm(filters, part, out=scores if done + block <= total else None)
                    pull.addmm_(weights, part.T)

        return job

    def trial(shape: tuple[int, bool]) -> float:
        job = in_blocks(*shape, min(n_windows, 8 * BLOCKS[device.type][-1]))
        return min(seconds(job, device) for _ in range(3))

    shapes = {(min(b, n_windows), order) for b in BLOCKS[device.type] for order in (False, True)}
    return in_blocks(*min(shapes, key=trial), n_windows)
