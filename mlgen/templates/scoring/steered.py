"""Every angle at once: in the basis of ``poses/circle.py``, turning a template is a phase."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from mlgen.core.devices import upload
from mlgen.core.images.affine import cut
from mlgen.core.images.ranges import stretch
from mlgen.templates.poses.circle import Basis, band_of, basis_of, disc, shifts_within
from mlgen.templates.scoring.frames import Frames
from mlgen.templates.sphere import inverse_norm

FLAT_ENERGY = 1e-10
SHIFTS_AT_ONCE = 8


@dataclass(frozen=True)
class Steered(Frames):
    """A window is the disc of the smallest scale at one shift. Past its edge, a patch is mirrored.

    A window's row holds its coefficients by function, channel, and then cosine and sine.
    """

    band: float | None = None  # left out, that of the window's size

    @cached_property
    def side(self) -> int:
        whole = self.places.warps.size[0]
        side = min(*self.places.warps.canvas, round(whole * min(self.grid.scales)))
        return side - (whole - side) % 2

    @cached_property
    def basis(self) -> Basis:
        rows, counts = basis_of(self.side, self.band or band_of(self.side))
        return Basis(upload(rows, self.device), counts)

    @cached_property
    def inside(self) -> Tensor:
        """The disc's pixels, as indices into its flattened square."""
        return upload(disc((self.side, self.side)).flatten().nonzero()[:, 0], self.device)

    @cached_property
    def offsets(self) -> Tensor:
        return torch.from_numpy(shifts_within(self.grid.max_shift * self.places.warps.size[0]))

    @property
    def step(self) -> int:
        """Between the shifts."""
        return int(self.offsets[:, 0].unique().diff().max()) if len(self.offsets) > 1 else 0

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.offsets), 2 * sum(self.basis.counts) * self.places.channels

    @property
    def count(self) -> int:
        return len(self.inside) * self.places.channels

    def rows_of(self, patches: Tensor) -> Tensor:
        reach, side = int(self.offsets.max()), self.side
        corner = [(length - side) // 2 for length in patches.shape[2:]]
        images = stretch(patches.double())
        images = (images - images.mean((1, 2, 3), keepdim=True)).to(self.dtype)
        framed = cut(images, [at - reach for at in corner], [side + 2 * reach] * 2, "reflect")
        basis, parts = self._columns, []
        for some in self.offsets.split(SHIFTS_AT_ONCE):
            windows = torch.stack(
                [framed[..., y : y + side, x : x + side] for y, x in (some + reach).tolist()], 1
            ).flatten(3)
            windows = windows - (windows @ self._mask).sum(2)[..., None, None] / self.count
            energy = (windows.square() @ self._mask).sum(2, keepdim=True)
            coefficients = (windows[..., self.inside] @ basis).unflatten(3, (-1, 2)).transpose(2, 3)
            parts.append(coefficients.flatten(2) * inverse_norm(energy, FLAT_ENERGY))
        centres = (self.offsets + torch.tensor(corner) + (side - 1) / 2).flip(1)
        centres = upload(centres.to(self.dtype), self.device).expand(len(patches), -1, -1)
        return torch.cat([torch.cat(parts, 1), centres], 2)

    def in_basis(self, templates: Tensor) -> Tensor:
        canvases = self.places.warps.centred(templates)
        corner = [(length - self.side) // 2 for length in canvases.shape[3:]]
        pixels = cut(canvases.flatten(0, 1), corner, (self.side, self.side)).flatten(2)
        pixels = pixels[..., self.inside]
        pixels = pixels - pixels.mean((1, 2), keepdim=True)
        coefficients = torch.einsum("pcx,fsx->pfcs", pixels, self.basis.rows)
        return coefficients.flatten(1).unflatten(0, canvases.shape[:2])

    def as_templates(self, bases: Tensor) -> Tensor:
        """(..., C, h, w) without what no window can see: the corners and the finest detail."""
        if self.side != bases.shape[-1] or self.grid.scales != (1,):
            return bases * disc(self.places.warps.size, bases.device)
        pixels, rows = bases.flatten(-2)[..., self.inside].double(), self.basis.rows.flatten(0, 1)
        kept = (pixels - pixels.mean((-2, -1), keepdim=True)) @ rows.T @ rows
        return (
            torch.zeros_like(bases)
            .flatten(-2)
            .index_copy(-1, self.inside, kept.to(bases))
            .view_as(bases)
        )

    def correlations(self, posed: Tensor, rows: Tensor) -> Tensor:
        """At the angle a, it is the sum over k of ``cos(k a) <t, y> + sin(k a) <t', y>``.

        There t and y are the coefficients of order k, and t' is t with each pair turned.
        """
        pairs = posed.flatten(0, 1).unflatten(1, (-1, 2))
        both = torch.cat([pairs, torch.stack([-pairs[..., 1], pairs[..., 0]], 2)]).flatten(1)
        widths = [2 * self.places.channels * count for count in self.basis.counts]
        windows = rows.transpose(0, 1).flatten(0, 1)[:, :-2].T
        orders = zip(both.split(widths, 1), windows.split(widths), strict=True)
        harmonics = torch.stack([own @ of_windows for own, of_windows in orders])
        turned = self._waves @ harmonics.view(2 * len(widths), -1)
        scales, _, mirrors = map(len, self.grid.axes)
        turned = turned.view(-1, scales, mirrors, posed.shape[1], rows.shape[1], 1, len(rows))
        return turned.transpose(0, 1).flatten(0, 2)

    @cached_property
    def _waves(self) -> Tensor:
        """(angles, 2 * orders)"""
        angles = torch.tensor(self.grid.rotations, dtype=torch.float64).deg2rad()
        phases = angles[:, None] * torch.arange(len(self.basis.counts))
        waves = torch.stack([phases.cos(), phases.sin()], 2).flatten(1)
        return upload(waves.to(self.dtype), self.device)

    @cached_property
    def _mask(self) -> Tensor:
        return upload(disc((self.side, self.side)).flatten().to(self.dtype), self.device)

    @cached_property
    def _columns(self) -> Tensor:
        return self.basis.rows.flatten(0, 1).T.to(self.dtype).contiguous()
