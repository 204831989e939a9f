"""Responses in a basis: each window becomes a short row of numbers once, for every template.

That suits poses which are too many to warp the templates for, or which a front end's channels do
not follow. ``steered.py`` and ``viewed.py`` are the two kinds.
"""

import math
import shutil
import tempfile
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from mlgen.core.devices import upload
from mlgen.core.errors import InputError, check_range
from mlgen.core.images.patches import Patches, Size, format_size
from mlgen.templates.poses.placements import Placements
from mlgen.templates.poses.table import Poses
from mlgen.templates.scoring.chunks import Chunks, Piece
from mlgen.templates.scoring.windows import PosedTemplates
from mlgen.templates.sphere import orthonormal

MOST_KEPT_BYTES = 2**34


class Frame(NamedTuple):
    """A chunk. Its windows have unit length before anything is left out of them."""

    rows: Tensor  # (n, windows, D + 2), ending in the x and y of each window's centre
    frames: "Frames"


@dataclass(frozen=True)
class Frames(Chunks, ABC):
    """``places`` only warps the templates, as far as ``grid`` leaves that to them.

    Attributes:
        kept: every patch's rows, as (1, windows, D + 2), once ``prepared`` has made them.
    """

    grid: Poses
    kept: Patches | None = field(default=None, kw_only=True)

    @property
    def poses(self) -> Poses:
        return self.grid

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]:
        """How many windows a patch has, and how many numbers each."""

    @property
    @abstractmethod
    def count(self) -> int:
        """The k of the score: how many independent numbers a window has under the background."""

    @property
    @abstractmethod
    def offsets(self) -> Tensor:
        """(Q, 2) down and across, of the places from a patch's middle."""

    @abstractmethod
    def rows_of(self, patches: Tensor) -> Tensor:
        """``Frame.rows``, from (n, C, H, W)."""

    @abstractmethod
    def in_basis(self, templates: Tensor) -> Tensor:
        """(Z, P, D) float64 at any length, from (P, C, h, w)."""

    @abstractmethod
    def correlations(self, posed: Tensor, rows: Tensor) -> Tensor:
        """(V, P, places, 1, n), from (Z, P, D) templates."""

    def pose(self, bases: Tensor, dtype: torch.dtype) -> PosedTemplates:
        """From (M, R, C, h, w)."""
        rows = normalize(self.in_basis(bases.flatten(0, 1)), dim=2).unflatten(1, bases.shape[:2])
        rows = (orthonormal(rows) if bases.shape[1] > 1 else rows).flatten(1, 2).to(dtype)
        return PosedTemplates(rows, rows.new_zeros(0), rows.new_zeros(0))

    def placements(self, rows: Tensor, warp: Tensor, place: Tensor) -> Placements:
        """From (..., n) indices."""
        warps = upload(torch.tensor(self.grid.warps, dtype=torch.float64), warp.device)
        scale, rotation, mirrored = warps[warp].unbind(-1)
        x, y = rows[torch.arange(len(rows), device=rows.device), place, -2:].double().unbind(-1)
        return Placements(scale, rotation, x, y, mirrored.bool())

    def prepared(self) -> Self:
        """With the rows kept, on disk if they are many. Without room, they are made at each use."""
        size = len(self.patches) * self.kept_bytes((0, 0))
        if self.kept or size > min(
            MOST_KEPT_BYTES, shutil.disk_usage(tempfile.gettempdir()).free / 2
        ):
            return self
        most = max(1, min(self.chunk_size or 2**30, self._capacity(self.patches.smallest)))
        return replace(self, kept=self.patches.map(lambda p: self._made(p)[:, None].cpu(), most))

    def select(self, keep: Tensor) -> Self:
        kept = self.kept and self.kept.select(keep)
        return replace(self, patches=self.patches.select(keep), kept=kept)

    def of(self, patches: Patches) -> Self:
        return self if patches is self.patches else replace(self, patches=patches, kept=None)

    def chunk(self, pieces: list[Piece]) -> Frame:
        if self.kept is None:
            parts = [self._made(piece.read()) for piece in pieces]
        else:
            kept = (self.kept.take(p.group.indices[p.start : p.stop]).stack() for p in pieces)
            parts = [upload(own[:, 0], self.device) for own in kept]
        return Frame(parts[0] if len(parts) == 1 else torch.cat(parts), self)

    def kept_bytes(self, size: Size) -> int:
        return self.dtype.itemsize * self.shape[0] * (self.shape[1] + 2)

    def checked(self) -> Self:
        check_range("chunk_size", self.chunk_size, 1)
        for group in self.patches.groups:
            if any(side < 0.75 * own for side, own in zip(group.size, self.window, strict=True)):
                raise InputError(
                    f"{self.patches.name(group)} is {format_size(group.size)}, but a template "
                    f"covers {format_size(self.window)}; enlarge it with `read_patches(size)`"
                )
        return self

    @property
    def window(self) -> Size:
        """What a template covers of ``patches``."""
        return self.places.warps.size

    def _made(self, patches: Tensor) -> Tensor:
        return self.rows_of(upload(patches, self.device))

    def _numbers(self, size: Size) -> int:
        terms = len(self.offsets) * len(self.grid.warps) * self.n_templates * self.rank
        return max(terms, math.prod(self.shape))
