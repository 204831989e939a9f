"""The implementations of a pass over the patches, and the choice between them."""

import math
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from typing import Protocol

import torch
from torch import Tensor

from mlgen.core.errors import InputError
from mlgen.core.images.patches import Size
from mlgen.templates.scoring.chunks import Chunk, Layout
from mlgen.templates.scoring.parameters import Update
from mlgen.templates.scoring.statistics import Statistics, e_step
from mlgen.templates.scoring.terms import Coefficients
from mlgen.templates.scoring.windows import (
    PosedTemplates,
    Windows,
    correlate,
    cut_windows,
    with_moments,
)

KERNELS = ("auto", "torch", "fused")
MAX_FUSED_POSES = 2**24  # as many as float32 can number


class Kernel(Protocol):
    """Works for one layout, whose prepared chunks it keeps if they fit the memory budget."""

    layout: Layout

    def __init__(self, layout: Layout) -> None: ...

    def statistics(self, coefficients: Coefficients, part: Layout, pull: bool = True) -> Statistics:
        """The E step on ``part``, which is the kernel's layout or comes from its ``of``.

        Without ``pull``, the statistics that only a template step reads may be left at zero.
        """

    def best_poses(
        self, posed: PosedTemplates, penalties: Callable[[Size], Tensor]
    ) -> tuple[Tensor, ...]:
        """(N, P) merit, correlation, warp, place down and place across, group after group.

        A merit is the squared correlation, times the share of the warp that lies in the patch,
        plus the place's entry in the (Y, X) ``penalties`` for the patch's size. A correlation
        counts as no less than the layout's ``lowest``.
        """

    def driving(self, update: Update, repeats: bool) -> Update:
        """``update``, run as suits the kernel. It ``repeats`` if each call does the same work."""


def choose_kernel(name: str, layout: Layout) -> type[Kernel]:
    on_cpu = layout.device.type == "cpu"
    places = max(math.prod(layout.n_places(group.size)) for group in layout.patches.groups)
    can_fuse = layout.dtype == torch.float32 and places * len(layout.warps.boxes) <= MAX_FUSED_POSES
    if name == "fused" and not can_fuse:
        raise InputError(
            f"fit.kernel=fused takes float32 models, and up to {MAX_FUSED_POSES:,} poses in a "
            "patch; use fit.kernel=auto"
        )
    if name == "torch" or (name == "auto" and not (on_cpu and can_fuse)):
        return TorchKernel
    # Numba and Triton take a while to import, and scoring needs neither.
    if on_cpu:
        from mlgen.templates.kernels.cpu.kernel import CpuKernel

        return CpuKernel
    if not find_spec("triton"):
        raise InputError(
            "fit.kernel=fused needs Triton on a GPU; install it, or use fit.kernel=auto"
        )
    from mlgen.templates.kernels.cuda.kernel import CudaKernel

    return CudaKernel


class TorchKernel:
    """Plain torch operations, for any device and dtype."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._kept: list[Chunk] | None = None

    def statistics(self, coefficients: Coefficients, part: Layout, pull: bool = True) -> Statistics:
        return e_step(coefficients, self._chunks(part), part)

    def best_poses(
        self, posed: PosedTemplates, penalties: Callable[[Size], Tensor]
    ) -> tuple[Tensor, ...]:
        layout, results = self.layout, []
        # Batches of the model's own size keep memory at what an E step takes.
        splits = (value.split(layout.n_templates, 1) for value in vars(posed).values())
        batches = [PosedTemplates(*values) for values in zip(*splits, strict=True)]
        whole = layout.overlap_counts[..., :1, None, None].to(layout.dtype)
        for pieces, chunk in zip(layout.plan(), self._chunks(layout), strict=True):
            windows = cut_windows(chunk, layout)
            penalty, done = torch.zeros_like(chunk.anchors), 0
            for piece in pieces:
                own = penalties(piece.group.size).to(penalty)
                penalty[: len(own), : own.shape[1], done : done + len(piece)] = own[..., None]
                done += len(piece)
            penalty, covered = penalty.where(windows.allowed, -torch.inf), windows.counts / whole
            found = [_best(batch, windows, covered, penalty, layout.lowest) for batch in batches]
            results.append([torch.cat(values).T for values in zip(*found, strict=True)])
        return tuple(torch.cat(values) for values in zip(*results, strict=True))

    def driving(self, update: Update, repeats: bool) -> Update:
        return update

    def _chunks(self, part: Layout) -> Iterable[Chunk]:
        if part is not self.layout:
            return part.chunks()
        if self._kept is None and part.can_keep(part.kept_bytes):
            self._kept = [with_moments(chunk, part) for chunk in part.chunks()]
        return self._kept or part.chunks()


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
