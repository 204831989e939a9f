"""A basis on a disc in which turning an image only turns pairs of its coefficients.

Its functions are ``J_k(z r) cos(k a)`` and ``J_k(z r) sin(k a)``, for Bessel functions that are
flat at the rim, with ``z`` up to a *band*. They are made exactly orthonormal on the pixel grid.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlgen.core.images.patches import Size

FINEST = 0.9  # of the grid's highest frequency
BAND_GROWTH = 9.5  # with the root of the radius, so that the cost grows slower than the pixels
ANGLES_A_BAND = 1.5
MOST_SHIFTS = 4.5  # steps from the centre


class Basis(NamedTuple):
    rows: Tensor  # (functions, 2, pixels of the disc) float64; cosines, then sines
    counts: list[int]  # of functions for each k, from 0


def band_of(side: int) -> float:
    return min(FINEST * math.pi * side / 2, BAND_GROWTH * math.sqrt(side / 2))


def angles_for(band: float) -> int:
    """So many that the finest function is sampled well. Quarter turns are among them."""
    return 4 * math.ceil(ANGLES_A_BAND * band / 4)


def disc(size: Size, device: torch.device | None = None) -> Tensor:
    """(h, w) whether a pixel's centre is in the disc."""
    y, x = ((torch.arange(n, device=device) - (n - 1) / 2) for n in size)
    return y[:, None] ** 2 + x**2 < (min(size) / 2) ** 2


def shifts_within(reach: float) -> np.ndarray:
    """(Q, 2) whole shifts down and across, in steps that keep them few."""
    step = max(1, math.ceil(reach / MOST_SHIFTS))
    axis = step * np.arange(-(reach // step), reach // step + 1, dtype=int)
    grid = np.stack(np.meshgrid(axis, axis, indexing="ij"), 2).reshape(-1, 2)
    return grid[np.hypot(*grid.T) <= reach]


@lru_cache(4)
def basis_of(side: int, band: float) -> Basis:
    from scipy.special import jnp_zeros, jv

    y, x = disc((side, side)).nonzero().numpy().T - (side - 1) / 2
    radii, places = np.unique(np.hypot(x, y) / (side / 2), return_inverse=True)
    zeros = [jnp_zeros(k, int(band / 3) + 1) for k in range(int(band) + 1)]
    zeros = [own[own < band] for own in zeros]
    orders = np.repeat(np.arange(len(zeros)), list(map(len, zeros)))[:, None]
    radial = jv(orders, np.concatenate(zeros)[:, None] * radii)[:, places]
    phases = orders * np.arctan2(-y, x)
    rows = torch.from_numpy(np.stack([radial * np.cos(phases), radial * np.sin(phases)], 1))
    rows = torch.nn.functional.normalize(rows - rows.mean(2, keepdim=True), dim=2).flatten(0, 1)
    values, vectors = torch.linalg.eigh(rows @ rows.T)
    # Of all orthonormal sets, this is the nearest. The sines of k = 0 stay zero.
    rows = (vectors * values.rsqrt().where(values > 1e-6, 0)) @ (vectors.T @ rows)
    constant = torch.stack([torch.full_like(rows[0], len(x) ** -0.5), 0 * rows[0]])
    counts = np.bincount([0, *orders[:, 0]]).tolist()
    return Basis(torch.cat([constant, rows]).unflatten(0, (-1, 2)), counts)
