"""Resampling of images and feature maps along both axes."""

import numpy as np
import torch
from torch import Tensor

from mlgen.core.devices import upload


def resampled(values: Tensor, down: np.ndarray, across: np.ndarray, smooth: bool = False) -> Tensor:
    """(C, H, W) values at evenly spaced, rising places. Beyond an edge, it is repeated.

    The interpolation is linear. If ``smooth``, it widens with the spacing, as in anti-aliasing.
    """
    if _only_cuts(down, values.shape[1]) and _only_cuts(across, values.shape[2]):
        return values.narrow(1, int(down[0]), len(down)).narrow(2, int(across[0]), len(across))
    if not values.is_cpu:
        return by_products(values, down, across, smooth)
    from mlgen.templates.compiled import resampling

    array = values.numpy()
    if array.strides[0] < array.strides[2]:  # the channels come last in memory, and stay so
        cells = np.ascontiguousarray(array.transpose(1, 2, 0))[None]
        return torch.from_numpy(
            resampling.resampled(cells, down, across, smooth)[0].transpose(2, 0, 1)
        )
    planes = np.ascontiguousarray(array)[..., None]
    return torch.from_numpy(resampling.resampled(planes, down, across, smooth)[..., 0])


def by_products(values: Tensor, down: np.ndarray, across: np.ndarray, smooth: bool) -> Tensor:
    """The same for any device."""
    for places in (down, across):
        length = values.shape[1]
        spacing = (places[-1] - places[0]) / (len(places) - 1) if len(places) > 1 else length
        reach, places = max(1, spacing) if smooth else 1, places.clip(0, length - 1)
        start, stop = max(0, int(places[0] - reach)), min(length, int(places[-1] + reach) + 1)
        apart = upload(torch.from_numpy(places), values.device)[:, None] - torch.arange(
            start, stop, device=values.device
        )
        weights = (reach - apart.abs()).relu().float()
        values = (weights / weights.sum(1, keepdim=True) @ values[:, start:stop]).mT
    return values


def _only_cuts(places: np.ndarray, length: int) -> bool:
    first, last = float(places[0]), float(places[-1])
    return first % 1 == 0 and last - first == len(places) - 1 > 0 and first >= 0 and last < length
