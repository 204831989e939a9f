"""Sums over the windows of a plane."""

import numpy as np

from mlgen.core.vectors import LANES, compiled, load, single, store


@compiled
def window_sums(
    plane: np.ndarray,
    pitch: int,
    height: int,
    width: int,
    count: int,
    scratch: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Of the windows at the first ``count`` places of a flat plane. Each array has spare room."""
    _strided_sums(plane, pitch, height, count + width - 1, scratch)
    _strided_sums(scratch, np.intp(1), width, count, sums)


@compiled
def _strided_sums(values: np.ndarray, step: int, terms: int, count: int, sums: np.ndarray) -> None:
    for at in range(0, count, LANES):
        summed = single(0)
        for term in range(terms):
            summed += load(values, at + term * step)
        store(sums, at, summed)
