"""The choice between the implementations of a pass over the patches."""

import math
from importlib.util import find_spec

import torch

from mlgen.core.errors import InputError
from mlgen.templates.kernels.plain import Kernel
from mlgen.templates.scoring.chunks import Chunks

KERNELS = ("auto", "torch", "fused")
# torch's work in an iteration, counted in copies of one pixel. This much takes about 0.1 s.
LEAST_FUSED_WORK, TERM_COST, PRODUCTS_A_COPY = 6e7, 6, 20
MAX_FUSED_POSES = 2**24  # as many as float32 can number


def _is_large(chunks: Chunks) -> bool:
    """Whether the fused kernel saves more than compiling it costs. No cache enters into that."""
    warps, *window = chunks.places.support.shape
    pixels, terms = math.prod(window), warps * chunks.n_templates
    places = sum(
        len(own) * math.prod(chunks.places.count(own.size)) for own in chunks.patches.groups
    )
    return places * (pixels + terms * (TERM_COST + pixels / PRODUCTS_A_COPY)) > LEAST_FUSED_WORK


def choose_kernel(name: str, chunks: Chunks) -> type[Kernel]:
    on_cpu = chunks.device.type == "cpu"
    places = max(math.prod(chunks.places.count(group.size)) for group in chunks.patches.groups)
    poses = places * len(chunks.places.support)
    can_fuse = chunks.dtype == torch.float32 and poses <= MAX_FUSED_POSES
    if name == "fused" and not can_fuse:
        raise InputError(
            f"`kernel='fused'` takes float32 models, and up to {MAX_FUSED_POSES:,} poses in a "
            "patch; use `kernel='auto'`"
        )
    if name == "torch" or (name == "auto" and not (on_cpu and can_fuse and _is_large(chunks))):
        return Kernel
    # Numba and Triton take a while to import, and scoring needs neither.
    if on_cpu:
        from mlgen.templates.kernels.cpu.kernel import CpuKernel

        return CpuKernel
    if not find_spec("triton"):
        raise InputError("`kernel='fused'` needs Triton on a GPU; install it, or use auto")
    from mlgen.templates.kernels.cuda.kernel import CudaKernel

    return CudaKernel
