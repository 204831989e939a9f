"""A chunk's log ratios under every template and pose. Every reducer starts here."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor

from mlgen.core.images.ranges import stretch_losslessly
from mlgen.templates.poses.placements import Placements
from mlgen.templates.scoring.chunks import BYTES_PER_NUMBER, CPU_CHUNK_BYTES, Chunk, Chunks, Piece
from mlgen.templates.scoring.correlator import group_size
from mlgen.templates.scoring.frames import Frame, Frames
from mlgen.templates.scoring.score import Score, window_log_priors
from mlgen.templates.scoring.variance import NullTerms, add_component
from mlgen.templates.scoring.windows import PosedTemplates, correlate, cut_windows, pose_templates
from mlgen.templates.sphere import inverse_norm

# Terms this far below a patch's best count as exp(-40): smaller ones turn into slow denormals.
LOWEST_EXPONENT = -40.0
# A circle's shift whose best term is this far below a patch's best holds about 1e-6 of its ratio.
NEGLIGIBLE = 14.0


class Terms:
    """Pure and differentiable. Each attribute is (V, M, Y, X, n), or broadcasts to it.

    Attributes:
        correlations: with each template, or with a subspace's first direction.
        factors: from inner product to correlation.
        log_joint: the log ratios; -inf where a warp may not sit.
    """

    rows: Tensor | None = None  # of a ``Frame``

    def __init__(self, score: Score, posed: PosedTemplates, chunk: Chunk) -> None:
        self.score, self.chunk = score, chunk
        self.windows = windows = cut_windows(chunk)
        correlations, self.factors = correlate(posed, windows)
        places = windows.allowed.to(windows.counts.dtype).sum((2, 3), keepdim=True)
        log_priors = window_log_priors(windows.counts, places)
        log_priors.masked_fill_(~windows.allowed, -torch.inf)
        self._score(correlations, windows.counts, log_priors)
        if chunk.fits is not None:
            lost = score.in_reach(chunk.fits.T).log().T[:, None, None]
            self.log_joint -= lost.expand(self.log_joint.shape[1:]).contiguous()

    def summed(self) -> tuple[NullTerms, Tensor, Tensor]:
        """The sum over templates and poses, joined to any variance component.

        Also returns each term as a share of its patch's best, and the (n,) sums of those shares.
        """
        best = self.log_joint.detach().flatten(0, 1).amax(0)
        best = best.amax((0, 1)).expand_as(best).contiguous()  # so that subtracting it vectorizes
        shares = (self.log_joint - best).clamp_(min=LOWEST_EXPONENT).exp_()
        totals = shares.flatten(0, 1).sum(0).sum((0, 1))
        whole = add_component(self.score.null, best[0, 0] + totals.log(), self._variances)
        return whole, shares, totals

    def log_ratios(self) -> Tensor:
        """(n,)"""
        return self.summed()[0].log_ratio

    def _score(self, correlations: Tensor, counts: Tensor, log_priors: Tensor) -> None:
        self.log_joint, self.gains = self.score(correlations, counts, log_priors)
        self.correlations = correlations if self.score.gains is None else self.gains

    def _variances(self) -> Tensor:
        return self.windows.variances.flatten(0, 3) * self.chunk.gains**2


class WholeTerms(Terms):
    """Without gradients, for patches that are each their only window.

    A few at a time are read and multiplied while they are in the cache, and all else is done once.
    """

    def __init__(
        self, score: Score, posed: PosedTemplates, chunks: Chunks, pieces: list[Piece]
    ) -> None:
        templates, parts = posed.canvases[0].flatten(1), []
        count, step = templates.shape[1], group_size(templates[0])
        factors = torch.cat([templates, torch.ones_like(templates[:1])])
        for some in chain.from_iterable(piece.split(step) for piece in pieces):
            images, gains = stretch_losslessly(some.read().cpu(), chunks.dtype)
            rows = images.flatten(1)
            rows -= rows[:, count // 2, None].clone()  # as in ``cut_windows``
            parts.append(((factors @ rows.T).T, torch.linalg.vector_norm(rows, dim=1), gains))
        products, norms, gains = map(torch.cat, zip(*parts, strict=True))
        energy = norms.square() - products[:, -1].square() / count
        inverse = inverse_norm(energy)
        self.score, self.variances = score, (inverse > 0) * energy * gains**2 / count
        correlations, counts = products.T[:-1].contiguous() * inverse, energy.new_full((), count)
        log_prior = window_log_priors(counts, torch.ones_like(counts))
        self._score(correlations[None, :, None, None], counts, log_prior)

    def _variances(self) -> Tensor:
        return self.variances[None]


class FrameTerms(Terms):
    """Y runs over ``rows``' places, of which only the likely ones are kept unless ``whole``."""

    rows: Tensor

    def __init__(self, score: Score, posed: PosedTemplates, chunk: Frame, whole: bool) -> None:
        self.score, (self.rows, frames) = score, chunk
        count, places = (self.rows.new_full((), n) for n in (frames.count, len(frames.offsets)))
        log_prior = window_log_priors(count, places)
        if len(frames.offsets) > 1 and score.gains is None and not whole:
            with torch.no_grad():
                self.rows = self._likely(frames.correlations(posed.canvases, self.rows), count)
        self._score(frames.correlations(posed.canvases, self.rows), count, log_prior)

    def _likely(self, correlations: Tensor, count: Tensor) -> Tensor:
        score, best = self.score, correlations.amax(0, keepdim=True)
        if score.lowest < 0:
            best = torch.cat([best, correlations.amin(0, keepdim=True)])
        bound = replace(score, offsets=score.offsets.amax(0), curvatures=score.curvatures[0])
        best = bound(best, count, 0 * count)[0].amax((0, 1, 3)).T
        slack = NEGLIGIBLE + (score.offsets.amax(0) - score.offsets.amin(0)).max()
        kept = int((best > best.amax(1, keepdim=True) - slack).sum(1).max().clamp(min=1))
        places = best.topk(kept).indices.T
        return self.rows[torch.arange(len(best), device=best.device), places].transpose(0, 1)


def terms_of(
    score: Score, posed: PosedTemplates, chunk: Chunk | Frame, whole: bool = False
) -> Terms:
    if isinstance(chunk, Frame):
        return FrameTerms(score, posed, chunk, whole)
    return Terms(score, posed, chunk)


def each_terms(score: Score, posed: PosedTemplates, chunks: Chunks) -> Iterator[Terms]:
    """Of all the patches, for a reducer that takes no gradients."""
    if isinstance(chunks, Frames) or chunks.device.type != "cpu" or not chunks.are_plain:
        return (terms_of(score, posed, chunk) for chunk in chunks)
    room = min(CPU_CHUNK_BYTES, chunks.memory.half(chunks.device))
    most = room // (BYTES_PER_NUMBER * (16 + chunks.n_templates * chunks.rank))  # with the poses
    return (WholeTerms(score, posed, chunks, pieces) for pieces in chunks.plan(lambda _: most))


def posed_for(chunks: Chunks, bases: Tensor, dtype: torch.dtype | None = None) -> PosedTemplates:
    """From (M, R, C, h, w)."""
    if isinstance(chunks, Frames):
        return chunks.pose(bases, dtype or chunks.dtype)
    return pose_templates(bases, chunks.places, dtype or chunks.dtype)


def placements_of(
    chunks: Chunks, rows: Tensor | None, warp: Tensor, down: Tensor, across: Tensor
) -> Placements:
    """From (..., n) indices into a chunk's terms. ``rows`` are a ``Frame``'s."""
    if isinstance(chunks, Frames) and rows is not None:
        return chunks.placements(rows, warp, down)
    return chunks.places.placements(warp, down, across)
