"""The compiled search for each template's best pose in each patch."""

import numpy as np

from mlgen.core.vectors import LANES, entry, larger, load, store, where_above
from mlgen.templates.kernels.cpu.geometry import Geometry
from mlgen.templates.kernels.cpu.packing import Pack
from mlgen.templates.kernels.cpu.products import Filters, correlation, first_product


@entry
def find_best(
    geometry: Geometry,
    packed: Pack,
    filters: Filters,
    covered: np.ndarray,
    penalties: np.ndarray,
    lowest: float,
    batch: int,
    starts: np.ndarray,
    products: np.ndarray,
    best: np.ndarray,
) -> None:
    """Raise ``best``, which is (3, patches, blocks, LANES): merit, correlation and window.

    A window's merit is ``penalty + covered * correlation ** 2``, where the correlation is no
    less than ``lowest``.
    """
    bounds, blocks = geometry.window_bounds, filters.blocks
    table, plane = len(filters.means) // blocks, packed.patches * blocks * LANES
    for first in range(0, packed.patches, batch):
        count = min(batch, packed.patches - first)
        for warp in range(len(bounds) - 1):
            for block in range(blocks if bounds[warp] < bounds[warp + 1] else 0):
                first_product(
                    geometry, packed, first, count, warp, filters, block, starts, products, 0
                )
                cell = 0
                for patch in range(first, first + count):
                    at, origin = (patch * blocks + block) * LANES, patch * len(geometry.starts)
                    merit, found = load(best, at), load(best, plane + at)
                    which = load(best, 2 * plane + at)
                    for window in range(bounds[warp], bounds[warp + 1]):
                        w = np.uintp(window)
                        overlap = block * table + geometry.overlaps[w] * LANES
                        product = load(products, cell * LANES)
                        s = correlation(product, packed, origin + window, filters, overlap)[0]
                        s = larger(s, lowest)
                        own = penalties[w] + covered[w] * s * s
                        found = where_above(own, merit, s, found)
                        which = where_above(own, merit, window, which)
                        merit, cell = larger(own, merit), cell + 1
                    store(best, at, merit)
                    store(best, plane + at, found)
                    store(best, 2 * plane + at, which)
