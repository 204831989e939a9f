"""Responses: correlations of warped templates with patches, over the pixels that they share."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mlgen.templates.poses.places import Places
from mlgen.templates.scoring.chunks import Chunk
from mlgen.templates.sphere import inverse_norm, orthonormal

# A unit-norm template with less energy than this in an overlap is flat there.
FLAT_TEMPLATE_ENERGY = 1e-10


@dataclass(frozen=True)
class PosedTemplates:
    """Warped templates, with their moments over each of the J possible overlaps."""

    canvases: Tensor  # (V, M, C, *canvas)
    means: Tensor  # (V, M, J)
    inverse_norms: Tensor  # (V, M, J)


def pose_templates(templates: Tensor, places: Places, dtype: torch.dtype) -> PosedTemplates:
    """Warp (M, C, h, w) templates in float64, and round them to what chunks are scored in.

    (M, R, C, h, w) subspaces give M * R templates, which are orthonormal within each subspace.
    """
    canvases = places.warps(templates.flatten(0, -4))
    if templates.ndim == 5 and templates.shape[1] > 1:
        rows = canvases.flatten(2).unflatten(1, templates.shape[:2])
        canvases = orthonormal(rows).reshape_as(canvases)
    exact = vars(pose_canvases(canvases, places)).values()
    return PosedTemplates(*(value.to(dtype) for value in exact))


def pose_canvases(canvases: Tensor, places: Places) -> PosedTemplates:
    sums = places.sum_over_overlaps(canvases)
    means = sums / places.overlap_counts
    energy = places.sum_over_overlaps(canvases.square()) - sums * means
    return PosedTemplates(canvases, means, inverse_norm(energy, FLAT_TEMPLATE_ENERGY))


@dataclass(frozen=True)
class Windows:
    """A chunk's windows, with their moments over each warp's overlap."""

    pixels: Tensor  # (C * canvas pixels, Y * X * n)
    allowed: Tensor  # (V, 1, Y, X, n) whether the warp may sit here
    overlaps: Tensor  # (V, 1, Y, X, n) which of the J overlaps it has
    counts: Tensor  # (V, 1, Y, X, n) pixels in that overlap
    sums: Tensor  # (V, 1, Y, X, n)
    inverse_norms: Tensor  # (V, 1, Y, X, n)

    @property
    def variances(self) -> Tensor:
        """In the chunk's units; -1 where a warp may not sit."""
        return (inverse_norm(self.inverse_norms**2) ** 2 / self.counts).where(self.allowed, -1)

    def sum_by_overlap(self, values: Tensor, chunk: Chunk) -> Tensor:
        """Add up (V, M, Y, X, n) values over the windows that have each overlap: (V, M, J)."""
        if (n_overlaps := chunk.overlap_counts.shape[2]) == 1:
            return values.flatten(2).sum(2, keepdim=True).double()
        # Patches of one size share their overlaps, so a product does most of the adding.
        # In float64, the order of a GPU's atomic additions does not reach the float32 model.
        by_size = chunk.size_members @ values.flatten(0, 3).T
        values = by_size.view(-1, *values.shape[:4]).movedim(0, 2).flatten(2).double()
        index = self.overlaps.index_select(4, chunk.size_examples).movedim(4, 2)
        index = index.flatten(2).expand_as(values)
        return values.new_zeros(*values.shape[:2], n_overlaps).scatter_add_(2, index, values)


def _look_up(table: Tensor, overlaps: Tensor) -> Tensor:
    """Spread (V, M, J) values over the windows that have each overlap."""
    index = overlaps.flatten(2).expand(-1, table.shape[1], -1)
    return table.gather(2, index).unflatten(2, overlaps.shape[2:])


def _unfold(images: Tensor, canvas: Sequence[int]) -> Tensor:
    """View (C, H, W, n) as (C, *canvas, Y, X, n)."""
    return images.unfold(1, canvas[0], 1).unfold(2, canvas[1], 1).permute(0, 4, 5, 1, 2, 3)


def cut_windows(chunk: Chunk) -> Windows:
    canvas = chunk.support.shape[2:]
    # Measured from one of its own pixels, a window's variance does not cancel in float32,
    # and a flat window is exactly zero.
    if chunk.is_plain and chunk.moments is not None:  # it was kept in that form
        pixels = chunk.pixels.flatten(0, 2)
    elif chunk.anchors.shape[:2] == (1, 1):
        pixels = torch.addcmul(chunk.pixels, chunk.inside, chunk.anchors, value=-1).flatten(0, 2)
    else:
        pixels = _unfold(chunk.pixels, canvas).clone(memory_format=torch.contiguous_format)
        pixels.addcmul_(_unfold(chunk.inside, canvas), chunk.anchors, value=-1)
        pixels = pixels.flatten(0, 2).flatten(1)

    allowed = (chunk.row_trims >= 0) & (chunk.column_trims >= 0)
    overlaps = chunk.row_trims.clamp(min=0) + chunk.column_trims.clamp(min=0)
    counts = _look_up(chunk.overlap_counts, overlaps)

    if chunk.moments is not None:
        return Windows(pixels, allowed, overlaps, counts, *chunk.moments)
    support = chunk.support.flatten(1)
    shape = (len(support), 1, *chunk.anchors.shape)
    if chunk.is_plain:
        sums, squares = pixels.sum(0), torch.linalg.vector_norm(pixels, dim=0).square()
    else:
        sums, squares = support @ pixels, support @ pixels.square()
    energy = squares.view(shape) - (sums := sums.view(shape)).square() / counts
    return Windows(pixels, allowed, overlaps, counts, sums, inverse_norm(energy) * allowed)


def correlate(posed: PosedTemplates, windows: Windows) -> tuple[Tensor, Tensor]:
    """(V, M, Y, X, n) correlations, and the factors that turned inner products into them.

    A correlation is 0 where the warp may not sit, or either side is flat.
    """
    products = posed.canvases.flatten(2).flatten(0, 1) @ windows.pixels
    products = products.view(*posed.canvases.shape[:2], *windows.sums.shape[2:])
    factors = windows.inverse_norms
    if posed.means.shape[2] > 1:  # otherwise nothing overhangs, and the canvases are standardized
        products.addcmul_(_look_up(posed.means, windows.overlaps), windows.sums, value=-1)
        factors = _look_up(posed.inverse_norms, windows.overlaps) * factors
    return products.mul_(factors), factors
