"""Hard alignment of a sample of patches, whatever their responses are computed by."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from mlgen.core.images.patches import Patches
from mlgen.templates.poses.circle import angles_for, band_of, disc
from mlgen.templates.poses.placements import Placements, cut_at
from mlgen.templates.poses.places import Places
from mlgen.templates.poses.table import Poses
from mlgen.templates.poses.warps import Warps
from mlgen.templates.scoring.chunks import Chunks
from mlgen.templates.scoring.frames import Frame
from mlgen.templates.scoring.reducers import unravel
from mlgen.templates.scoring.steered import Steered
from mlgen.templates.scoring.terms import placements_of, posed_for
from mlgen.templates.scoring.viewed import Viewed
from mlgen.templates.scoring.windows import PosedTemplates, correlate, cut_windows
from mlgen.templates.sphere import standardize

GRAPH_WORK = 3e10  # multiplications for comparing all pairs, where templates are warped
COARSE_BAND = 18.0  # at which noisy patches are compared with each other
CANDIDATES = 40  # neighbours under a circle, which small warps then rank anew
# Scale, aspect, shear, turn, and shifts as shares of the side.
SMALL_WARPS = (0.1, 0.12, 0.12, 0.09, 0.03, 0.03)


class Alignment(NamedTuple):
    """Of each patch to each of P subspaces; every tensor is (n, P)."""

    merit: Tensor  # the sum of squared correlations
    warp: Tensor
    where: Placements

    def chosen(self, labels: Tensor) -> "Alignment":
        def pick(values: Tensor) -> Tensor:
            return values.gather(1, labels[:, None])[:, 0]

        return Alignment(pick(self.merit), pick(self.warp), self.where.map(pick))


class Aligner:
    """A *unit* is a patch's standardized window at some pose, in the shape of a template."""

    def __init__(self, chunks: Any) -> None:
        self.chunks, self.size = chunks, chunks.places.warps.size

    @classmethod
    def on_sample(cls, chunks: Chunks, generator: torch.Generator) -> "Aligner":
        kinds: dict[type, type[Aligner]] = {Steered: CircleAligner, Viewed: ViewAligner}
        kind = kinds.get(type(chunks), cls)
        most = max(kind.most(chunks), 20 * chunks.n_templates)
        chosen = torch.randperm(len(chunks.patches), generator=generator) < most
        return kind(chunks if chosen.all() else chunks.select(chosen))

    @staticmethod
    def most(chunks: Chunks) -> int:
        """How many patches a sample has."""
        work = (
            math.prod(chunks.places.count(chunks.patches.smallest)) * chunks.places.support.numel()
        )
        return min(4000, max(256, math.isqrt(int(GRAPH_WORK / work))))

    def __len__(self) -> int:
        return len(self.chunks.patches)

    def align(self, bases: Tensor) -> Alignment:
        """To (P, R, ...) units."""
        parts = []
        for merits, rows in self._merits(bases):
            by_place = merits.amax(0).flatten(1, 2)
            merit, place = by_place.max(1)
            down, across = unravel(place, merits.shape[2:4])
            each = torch.arange(merit.shape[1], device=merit.device)
            owner = torch.arange(len(merit), device=merit.device)[:, None]
            warp = merits[:, owner, down, across, each].max(0)[1]
            where = vars(placements_of(self.chunks, rows, warp, down, across)).values()
            parts.append(torch.stack([v.double().T for v in (merit, warp, *where)], 2))
        merit, warp, *pose, mirrored = self.chunks.patches.in_order(parts).unbind(2)
        merit = merit if bases.shape[1] > 1 else merit.relu().square()
        return Alignment(merit, warp.long(), Placements(*pose, mirrored.bool()))  # type: ignore[call-arg]

    def units(self, found: Alignment, labels: Tensor) -> Tensor:
        """At (n,) poses. Under a circle, each class is centred where its patches' middles are."""
        where = found.where
        if self.chunks.poses.circle:
            y, x = (self.chunks.patches.sizes().to(where.x).T - 1) / 2
            members = one_hot(labels).double()
            offsets = members @ (normalize(members, p=1, dim=0).T @ where.offsets_of(x, y))
            still = offsets.new_tensor([1, 0]).expand(len(x), 2)
            where = where.moved(torch.cat([still, offsets], 1))
        return self._standardized(
            cut_at(self.chunks.patches, where, self.size, self.chunks.dtype)[:, 0]
        )

    def central(self) -> Tensor:
        """Each patch's unit, in a frame that all share as far as they are alike."""
        y, x = (self.chunks.patches.sizes().double().to(self.chunks.device).T - 1) / 2
        zeros = torch.zeros_like(x)
        middle = Placements(zeros + 1, zeros, x, y, zeros.bool())
        units = self.units(Alignment(zeros, zeros.long(), middle), zeros.long())
        if self.chunks.poses.shifts:
            found = self.align(units.mean(0)[None, None]).chosen(zeros.long())
            units = self.units(found, zeros.long())
        return units

    def neighbours(self, central: Tensor, count: int) -> Tensor:
        """(n, count) the patches whose ``central`` units each one fits best at any pose."""
        return self._nearest(central, count)[0]

    def as_templates(self, units: Tensor) -> Tensor:
        return units

    def as_units(self, templates: Tensor) -> Tensor:
        return templates

    def _nearest(self, central: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Also the warps at which they fit, if a patch has one place."""
        order = torch.cat([torch.from_numpy(g.indices) for g in self.chunks.patches.groups])
        parts, done = [], 0
        for merits, _ in self._merits(central[:, None]):
            best = merits.amax((0, 2, 3)).T
            own = order[done : (done := done + len(best))].to(best.device)
            nearest = best.scatter(1, own[:, None], -torch.inf).topk(count).indices
            each = torch.arange(len(best), device=best.device)[:, None]
            parts.append(torch.stack([nearest, merits[:, nearest, 0, 0, each].argmax(0)], 2))
        return self.chunks.patches.in_order(parts).unbind(2)

    def _merits(self, bases: Tensor) -> Iterator[tuple[Tensor, Tensor | None]]:
        """(V, P, Y, X, n) for each chunk: correlations, or a subspace's sums of their squares."""
        chunks = replace(self.chunks, n_templates=len(bases), rank=bases.shape[1])
        posed = self._posed(bases)
        for chunk in chunks:
            if isinstance(chunk, Frame):
                merits, rows = self.chunks.correlations(posed.canvases, chunk.rows), chunk.rows
            else:
                windows, rows = cut_windows(chunk), None
                covered = windows.counts / chunk.overlap_counts[..., :1, None, None]
                merits = correlate(posed, windows)[0] * covered.sqrt()
            if bases.shape[1] > 1:
                merits = merits.unflatten(1, bases.shape[:2])
                merits = merits.square().sum(2).where(merits[:, :, 0] > 0, 0)
            yield merits, rows

    def _posed(self, bases: Tensor) -> PosedTemplates:
        return posed_for(self.chunks, bases)

    def _standardized(self, cuts: Tensor) -> Tensor:
        return standardize(cuts).to(self.chunks.dtype)


class CircleAligner(Aligner):
    @staticmethod
    def most(chunks: Chunks) -> int:
        return 2000

    def neighbours(self, central: Tensor, count: int) -> Tensor:
        """The units are centred already, and their fine detail is mostly noise."""
        band, chunks = min(COARSE_BAND, band_of(self.size[0])), self.chunks
        poses = Poses(circle=True, mirror=chunks.poses.mirror, max_shift=0)
        warps = Warps.build(self.size, Poses(mirror=poses.mirror)).to(chunks.device)
        coarse = replace(
            chunks.of(Patches.of_stack(central)),
            places=Places(warps, chunks.places.channels, self.size),
            grid=poses.with_angles(angles_for(band)),
            band=band,
        )
        return Aligner(coarse.prepared()).neighbours(central, count)

    def as_templates(self, units: Tensor) -> Tensor:
        return self.chunks.as_templates(units)

    def _standardized(self, cuts: Tensor) -> Tensor:
        mask = disc(self.size, cuts.device)
        mean = (cuts * mask).mean((1, 2, 3), keepdim=True) / mask.to(cuts).mean()
        return super()._standardized((cuts - mean) * mask)


class ViewAligner(Aligner):
    """Its units are the windows' rows."""

    @staticmethod
    def most(chunks: Chunks) -> int:
        return max(256, min(10_000, 2**25 // math.prod(chunks.shape) * 2))  # type: ignore[attr-defined]

    def units(self, found: Alignment, labels: Tensor) -> Tensor:
        return self._rows(found.warp[:, None])[:, 0]

    def central(self) -> Tensor:
        warps = self.chunks.poses.warps
        plain = min(warps, key=lambda w: (w[2], abs(math.log(w[0])), abs(w[1])))
        return self._rows(torch.full((len(self), 1), warps.index(plain)))[:, 0]

    def neighbours(self, central: Tensor, count: int) -> Tensor:
        if not self.chunks.poses.circle:
            return super().neighbours(central, count)
        nearest, warps = self._nearest(central, min(CANDIDATES, len(self) - 1))
        changes = torch.cat([torch.zeros(1, 6), (own := torch.tensor(SMALL_WARPS).diag()), -own])
        grow, aspect, shear, turn, right, down = changes.to(central).T[..., None, None]
        x, y = self.chunks.points[0].unbind(2)
        side = min(self.chunks.window)
        across = (1 + grow + aspect) * x + (shear + turn) * y + side * right
        points = torch.stack(
            [across, (shear - turn) * x + (1 + grow - aspect) * y + side * down], 3
        )
        warped = self.chunks.patches.map(
            lambda some: self.chunks.rows_of(some.to(x.device), points)[:, None, :, :-2], 256
        ).stack()[:, 0]
        pairs = zip(self._rows(warps).split(64), nearest.split(64), strict=True)
        merits = torch.cat([(warped[near] * own[:, :, None]).sum(3).amax(2) for own, near in pairs])
        return nearest.gather(1, merits.topk(count).indices)

    def as_templates(self, units: Tensor) -> Tensor:
        return self.chunks.as_templates(units)

    def as_units(self, templates: Tensor) -> Tensor:
        return self.chunks.in_basis(templates.flatten(0, -4))[0].unflatten(0, templates.shape[:-3])

    def _rows(self, warps: Tensor) -> Tensor:
        """(n, k, D) at (n, k) warps."""
        patches, parts = self.chunks.patches, []
        for pieces in self.chunks.plan():
            rows = self.chunks.chunk(pieces).rows[..., :-2]
            own = torch.cat([warps[p.group.indices[p.start : p.stop]] for p in pieces])
            parts.append(rows[torch.arange(len(rows), device=rows.device)[:, None], own])
        return patches.in_order(parts)

    def _posed(self, bases: Tensor) -> PosedTemplates:
        rows = normalize(bases.flatten(0, 1))[None].to(self.chunks.dtype)
        return PosedTemplates(rows, rows, rows)
