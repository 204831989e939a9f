"""Choosing a device, and computing on it in true float32."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from mlgen.errors import InputError


def resolve_device(device: str | torch.device) -> torch.device:
    """Turn ``"auto"``, ``"cpu"``, ``"cuda"`` or ``"cuda:N"`` into a device that exists."""
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    unknown = InputError(f"device={device} is not supported; use auto, cpu, cuda or cuda:N")
    try:
        resolved = torch.device(device)
    except RuntimeError:
        raise unknown from None
    if resolved.type not in ("cpu", "cuda"):
        raise unknown
    if resolved.type == "cuda" and (resolved.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"device={device}, but torch finds {torch.cuda.device_count()} CUDA devices; "
            "use device=cpu or device=auto"
        )
    return resolved


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Switch off TF32, bfloat16 products and autocast, and restore the caller's settings after.

    At 1,200 pixels, an error of 0.001 in a correlation moves the log ratio by about 1.
    """
    every: Any = torch.backends
    convolutions = (every.cudnn.conv, every.mkldnn.conv)
    backends = (every.cuda.matmul, every.mkldnn.matmul, *convolutions)
    per_backend = [backend.fp32_precision for backend in backends]
    try:
        overall = torch.get_float32_matmul_precision()
    except RuntimeError:  # torch refuses to say once only a per-backend switch has been set
        overall = "highest"
    has_autocast = torch.amp.is_autocast_available(device.type)
    torch.set_float32_matmul_precision("highest")
    for backend in convolutions:
        backend.fp32_precision = "ieee"
    try:
        with torch.autocast(device.type, enabled=False) if has_autocast else nullcontext():
            yield
    finally:
        torch.set_float32_matmul_precision(overall)
        for backend, precision in zip(backends, per_backend, strict=True):
            backend.fp32_precision = precision
