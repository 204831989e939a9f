"""The kernel in plain torch, which the fused ones are tested against."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import reduce
from operator import add

import torch
from torch import Tensor

from mlgen.core.images.patches import Size
from mlgen.templates.scoring.chunks import Chunk, Chunks
from mlgen.templates.scoring.parameters import Update
from mlgen.templates.scoring.score import Score
from mlgen.templates.scoring.statistics import Statistics, statistics_of
from mlgen.templates.scoring.terms import Terms
from mlgen.templates.scoring.windows import PosedTemplates, Windows, correlate, cut_windows


class Kernel:
    """Plain torch operations, for any device and dtype. The fused kernels override them.

    A kernel sees a score's numbers and posed templates, and no model. It works for one set of
    patches, which it keeps prepared if they fit the memory budget.
    """

    def __init__(self, chunks: Chunks) -> None:
        self.chunks = chunks
        self._kept: list[Chunk] | None = None

    def statistics(
        self, score: Score, posed: PosedTemplates, part: Chunks, pull: bool = True
    ) -> Statistics:
        """The E step on ``part``, which is the kernel's ``chunks`` or comes from their ``of``.

        Without ``pull``, the statistics that only a template step reads may be left at zero.
        """
        return reduce(add, (statistics_of(Terms(score, posed, c)) for c in self._each(part)))

    def best_poses(
        self, posed: PosedTemplates, penalties: Callable[[Size], Tensor], lowest: float
    ) -> tuple[Tensor, ...]:
        """(N, P) merit, correlation, warp, place down and place across, group after group.

        A merit is the squared correlation, times the share of the warp that lies in the patch,
        plus the place's entry in the (Y, X) ``penalties`` for the patch's size. A correlation
        counts as no less than ``lowest``.
        """
        chunks, results = self.chunks, []
        # Batches of the model's own size keep memory at what an E step takes.
        splits = (value.split(chunks.n_templates, 1) for value in vars(posed).values())
        batches = [PosedTemplates(*values) for values in zip(*splits, strict=True)]
        whole = chunks.places.overlap_counts[..., :1, None, None].to(chunks.dtype)
        for pieces, chunk in zip(chunks.plan(), self._each(chunks), strict=True):
            windows = cut_windows(chunk)
            penalty, done = torch.zeros_like(chunk.anchors), 0
            for piece in pieces:
                own = penalties(piece.group.size).to(penalty)
                penalty[: len(own), : own.shape[1], done : done + len(piece)] = own[..., None]
                done += len(piece)
            penalty, covered = penalty.where(windows.allowed, -torch.inf), windows.counts / whole
            found = [_best(batch, windows, covered, penalty, lowest) for batch in batches]
            results.append([torch.cat(values).T for values in zip(*found, strict=True)])
        return tuple(torch.cat(values) for values in zip(*results, strict=True))

    def driving(self, update: Update, repeats: bool) -> Update:
        """``update``, run as suits the kernel. It ``repeats`` if each call does the same work."""
        return update

    def _each(self, part: Chunks) -> Iterable[Chunk]:
        if part is not self.chunks:
            return part
        if self._kept is None and part.can_keep(part.kept_bytes):
            self._kept = [_with_moments(chunk) for chunk in part]
        return self._kept or part


def _best(
    posed: PosedTemplates, windows: Windows, covered: Tensor, penalty: Tensor, lowest: float
) -> tuple[Tensor, ...]:
    correlations = correlate(posed, windows)[0].clamp_(min=lowest)
    merits = torch.addcmul(penalty, correlations.square(), covered).flatten(2, 3)
    place = merits.amax(0).argmax(1)
    at_place = place[None, :, None].expand(len(merits), -1, -1, -1)
    merit, warp = merits.gather(2, at_place)[:, :, 0].max(0)
    correlation = correlations.flatten(2, 3).gather(2, at_place)[:, :, 0].gather(0, warp[None])[0]
    across = correlations.shape[3]
    return merit, correlation, warp, place // across, place % across


def _with_moments(chunk: Chunk) -> Chunk:
    """The chunk with its windows' moments, which no iteration changes."""
    windows = cut_windows(chunk)
    pixels = windows.pixels.view_as(chunk.pixels) if chunk.is_plain else chunk.pixels
    return replace(chunk, pixels=pixels, moments=(windows.sums, windows.inverse_norms))
