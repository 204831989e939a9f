"""Choosing a device, and what must be done differently on a GPU."""

import warnings
from functools import cache

import torch
from torch import Tensor

from mlgen.core.errors import InputError, first_line


def resolve_device(device: str | torch.device) -> torch.device:
    """Turn ``"auto"``, ``"cpu"``, ``"cuda"`` or ``"cuda:N"`` into a device that works."""
    if device == "auto":
        if not torch.cuda.is_available():
            return torch.device("cpu")
        if trouble := _trouble_with(torch.device("cuda")):
            warnings.warn(f"using the CPU, as torch cannot use the GPU ({trouble})", stacklevel=2)
        return torch.device("cpu" if trouble else "cuda")
    unknown = InputError(f"device={device} is not supported; use auto, cpu, cuda or cuda:N")
    try:
        resolved = torch.device(device)
    except RuntimeError:
        raise unknown from None
    refuse_mps(resolved)
    if resolved.type not in ("cpu", "cuda"):
        raise unknown
    if resolved.type == "cuda" and (resolved.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"device={device}, but torch finds {torch.cuda.device_count()} CUDA devices; "
            "use device=cpu or device=auto"
        )
    if resolved.type == "cuda" and (trouble := _trouble_with(resolved)):
        raise InputError(
            f"device={device}, but torch cannot use that GPU ({trouble}); "
            "install a torch that was built for it, or use device=cpu"
        )
    return resolved


def refuse_mps(device: torch.device) -> None:
    if device.type == "mps":
        raise InputError("device=mps is not supported, as MPS lacks float64; use the cpu")


def _trouble_with(device: torch.device) -> str:
    """torch lists a GPU that it has no code for, and fails only when a kernel is launched."""
    try:
        torch.ones(1, device=device).add_(1).item()
    except (RuntimeError, AssertionError) as error:
        return first_line(error)
    return ""


@cache
def free_megabytes(index: int) -> float:
    """When first asked, so that all of a run's chunks are cut alike."""
    return torch.cuda.mem_get_info(index)[0] / 2**20


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """``tensor.to(device)``. From pinned memory, the host goes on while a GPU copies."""
    if device.type == "cuda" and tensor.is_cpu and not tensor.requires_grad:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor if tensor.device == device else tensor.to(device)  # export would record it


def repeatable_device(tensor: Tensor) -> torch.device:
    """Where to run an operation that CUDA refuses under ``use_deterministic_algorithms``."""
    return torch.device("cpu") if torch.are_deterministic_algorithms_enabled() else tensor.device


def sum_into(values: Tensor, columns: Tensor, width: int) -> Tensor:
    """Add up (n, k, ...) values by their (n, k) columns: (n, width, ...), alike on every run."""
    total = values.new_zeros(len(values), width, *values.shape[2:])
    if values.is_cpu:
        index = columns.view(*columns.shape, *[1] * (values.ndim - 2)).expand_as(values)
        return total.scatter_add_(1, index, values)
    # On a GPU, scatter_add_ adds in the order in which threads arrive. This sorts first.
    rows = torch.arange(len(values), device=values.device)[:, None]
    return total.index_put_((rows, columns), values, accumulate=True)
