"""Resampling along one axis, as banded matrix products. On a CPU that beats torch's own."""

import math

import numpy as np
import torch
from torch import Tensor

from mlgen.core.devices import upload

CPU_BAND, GPU_BAND = 32, 512  # places that share one product


def resampled(values: Tensor, down: np.ndarray, across: np.ndarray, smooth: bool = False) -> Tensor:
    """(C, H, W) values at evenly spaced, rising places. Beyond an edge, it is repeated.

    The interpolation is linear. If ``smooth``, it widens with the spacing, as in anti-aliasing.
    """
    (rows, tops, tall), (columns, lefts, wide) = (
        _bands(places, length, smooth, values.device)
        for places, length in zip((down, across), values.shape[1:], strict=True)
    )
    values = values[..., lefts[0] : lefts[-1] + wide]
    if rows is None:
        values = values[:, tops[0] : tops[0] + tall]
    else:
        values = values if values.stride(2) == 1 else values.contiguous()
        pairs = zip(rows[:, None].expand(-1, len(values), -1, -1), tops, strict=True)
        values = torch.cat([own.bmm(values[:, top : top + tall]) for own, top in pairs], 1)
    if columns is not None:
        flat, pairs = values.flatten(0, 1), zip(columns.mT, lefts, strict=True)
        parts = [flat.narrow(1, left - lefts[0], wide).mm(own) for own, left in pairs]
        values = torch.cat(parts, 1).unflatten(0, values.shape[:2])
    return values[:, : len(down), : len(across)]


def _bands(
    places: np.ndarray, length: int, smooth: bool, device: torch.device
) -> tuple[Tensor | None, list[int], int]:
    """(bands, places, width) weights, where each band starts, and that width. None only cuts."""
    spacing = (places[-1] - places[0]) / (len(places) - 1) if len(places) > 1 else length
    if spacing == 1 and places[0] % 1 == 0 and places[0] >= 0 and places[-1] < length:
        return None, [int(places[0])], len(places)
    reach = max(1, spacing) if smooth else 1
    count = math.ceil(
        len(places) / (max(8, CPU_BAND / reach) if device.type == "cpu" else GPU_BAND)
    )
    order = np.arange(count * math.ceil(len(places) / count)).reshape(count, -1)
    bands = places.take(order, mode="clip").clip(0, length - 1)
    width = min(length, int((bands[:, -1] - bands[:, 0]).max() + 2 * reach) + 2)
    starts = np.ceil(bands[:, :1] - reach).clip(0, length - width)
    apart = (bands - starts).astype(np.float32)[..., None] - np.arange(width, dtype=np.float32)
    weights = upload(torch.from_numpy(apart), device).abs_().neg_().add_(reach).relu_()
    weights = weights / weights.sum(2, keepdim=True) if smooth else weights
    return weights, starts[:, 0].astype(int).tolist(), width
