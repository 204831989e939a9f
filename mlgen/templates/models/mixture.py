"""What a template mixture does: the pipeline from images to a reducer over poses."""

from typing import Any, ClassVar, cast

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import one_hot

from mlgen.core.errors import InputError
from mlgen.core.guest import as_guest
from mlgen.core.images.patches import Patches, PatchesLike
from mlgen.core.images.pictures import image_grid
from mlgen.core.memory import Memory
from mlgen.core.seeds import seeded
from mlgen.templates.backgrounds.photographic import Natural
from mlgen.templates.backgrounds.simple import IID, Background
from mlgen.templates.models import sampling
from mlgen.templates.models.finding import FindingMixture
from mlgen.templates.models.stored import PICTURED_DIRECTIONS
from mlgen.templates.models.template_model import require_size
from mlgen.templates.poses.circle import disc
from mlgen.templates.poses.placements import cut_at
from mlgen.templates.poses.places import Places
from mlgen.templates.poses.refinement import refined
from mlgen.templates.scoring.chunks import Chunks
from mlgen.templates.scoring.frames import Frames
from mlgen.templates.scoring.parameters import Parameters
from mlgen.templates.scoring.reducers import Matches, Posterior, best_matches, log_ratios, posterior
from mlgen.templates.scoring.score import Score, lowest_correlation
from mlgen.templates.scoring.steered import Steered
from mlgen.templates.scoring.terms import posed_for
from mlgen.templates.scoring.variance import check_grey_levels
from mlgen.templates.scoring.viewed import Viewed
from mlgen.templates.scoring.windows import PosedTemplates
from mlgen.templates.sphere import standardize, subspaces

SHARPENINGS = 2
PICTURED_PATCHES = 1024


class TemplateMixture(FindingMixture):
    """A mixture of correlation templates over poses, scored against a background model.

    Patches are a stack, one image, or a list, ``Dataset`` or ``DataLoader``; docs/input.md lists
    the forms. They may have any dtype, offset, gain and device; results are on the model's device.

    Args:
        n_templates: the number of components, M.
        size: the templates' (height, width), in the front end's cells.
        poses: the poses to mix over; left out, there is one.
        channels: of the images, such as 3 for RGB. A correlation is taken over all at once.
            Left out, it is 1, or 3 if the front end needs that.
        front_end: a module that turns images into feature maps; see ``mlgen.front_ends``.
        variance: add a component for patches without structure. Such a model is not blind to
            gain: it takes grey levels from 0 to 255.
        one_sided: False gives the paper's score, under which negatives can score high.
        resize: brings every patch to one size first. It may also be passed as the ``front_end``.
        rank: how many directions each component has. Above 1 it is a subspace, which holds a
            class that varies: its template, and the directions in which its patches depart from it.
    """

    default_shrinkage: ClassVar[float] = 0.9
    calibrates: ClassVar[bool] = False  # whether EM does; it takes several seconds
    default_schedule = "distinct"

    def default_background(self) -> Background:
        """Against a smooth one, a circle's templates would hardly be told apart."""
        return IID() if self.poses.circle else Natural()

    @as_guest
    def forward(
        self, patches: PatchesLike, chunk_size: int | None = None, memory: Memory | None = None
    ) -> Tensor:
        """(N,) ``log p(y) / p0(y)``, differentiable in the patches and in every parameter."""
        if not len(patches := self.read(patches)):
            return self.templates.new_zeros(0)
        return log_ratios(*self.pipeline(patches, chunk_size, memory))

    @as_guest
    @torch.no_grad()
    def posterior(
        self, patches: PatchesLike, chunk_size: int | None = None, memory: Memory | None = None
    ) -> Posterior:
        """The probability of every template and pose, with places in the front end's cells."""
        return posterior(*self.pipeline(self.read(patches), chunk_size, memory))

    @as_guest
    @torch.no_grad()
    def match(
        self, patches: PatchesLike, chunk_size: int | None = None, memory: Memory | None = None
    ) -> Matches:
        """Each patch's log ratio, and its most probable template and pose."""
        best = self._best(patches := self.read(patches), chunk_size, memory)
        return best.zoomed(self.extractor.cell_sizes(patches))

    @as_guest
    def align(
        self, patches: PatchesLike, chunk_size: int | None = None, memory: Memory | None = None
    ) -> Tensor:
        """(N, C, H, W) the resized patches, in their units, with their best poses undone."""
        best = self._best(patches := self.read(patches), chunk_size, memory)
        return self._cut(patches, best).to(best.log_ratio.dtype)

    def pipeline(
        self, patches: Patches, chunk_size: int | None = None, memory: Memory | None = None
    ) -> tuple[Score, PosedTemplates, Chunks]:
        """What every reducer takes."""
        if not len(patches):
            raise InputError("there are no patches; pass at least one")
        maps = self.maps_of(patches)
        if not self.poses.shifts and not self.is_viewed:
            require_size(patches, self.patch_size, self.extractor.cells)
        chunks = self.chunks_of(maps, chunk_size, memory)
        return *self.scoring(self.get_parameters(), chunks), chunks

    def maps_of(self, patches: Patches) -> Patches:
        if self.null is not None:
            check_grey_levels(patches)
        if self.is_viewed:
            return patches.map(self.resize) if self.resize else patches
        return self.extractor.maps_of(patches)

    def chunks_of(self, maps: Patches, chunk_size: int | None, memory: Memory | None) -> Chunks:
        count, depth = self.templates.shape[:2]
        places = Places(self.warps.to(self.templates.device), depth, maps.smallest)
        shared: Any = maps, places, count, self.score_dtype, chunk_size, memory or Memory()
        kind: Any = Viewed if self.is_viewed else Steered if self.poses.circle else Chunks
        own = {Viewed: (self.poses, self.extractor, self.embedding), Steered: (self.poses,)}
        return cast(Chunks, kind(*shared, *own.get(kind, ()), rank=self.rank).checked())

    def scoring(
        self, parameters: Parameters, chunks: Chunks, features_only: bool = False
    ) -> tuple[Score, PosedTemplates]:
        table, lowest = parameters.table(self.poses), lowest_correlation(self.one_sided)
        shares = None if isinstance(chunks, Frames) else chunks.places.warps.shares
        score = Score.of(parameters, table, lowest, features_only, shares)
        return score, posed_for(chunks, parameters.bases)

    @as_guest
    @torch.no_grad()
    def sample(self, n: int, seed: int = 0) -> Tensor:
        """(n, C, H, W) standardized samples of what a template covers, upright and unscaled.

        They are exact under ``IID`` with no front end, and otherwise approximate.
        """
        extractor, shape = self.extractor.for_windows(self.size, self.patch_size)
        generator = seeded(seed)
        patches = sampling.draw_backgrounds(self.background, n, shape, generator)
        chosen, wanted = self.draw_features(n, generator)
        templates = self.templates.cpu().double()[chosen]
        if self.means is not None:
            means = self.means.cpu()[chosen]
            samples = sampling.blend_with_means(patches, means, templates, wanted, extractor)
        else:
            bases = self.get_parameters().orthonormal_bases.cpu()[chosen]
            maps = extractor(patches)
            if self.poses.circle:
                mask = disc(self.size)
                maps = (maps - maps[..., mask].mean((1, 2))[:, None, None, None]) * mask
            samples = sampling.project(maps, bases, self._along(chosen, wanted, generator))
            samples = extractor.resize.lift(patches, samples) if extractor.resize else samples
        if self.null is not None:  # standardized, its samples are the background's
            is_null = torch.rand(n, 1, 1, 1, generator=generator) < self.null[0].cpu()
            samples = patches.where(is_null, samples)
        return standardize(samples).to(self.templates)

    def draw_features(self, n: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """(n,) templates by their weights, and a correlation for each, on the CPU."""
        chosen = torch.multinomial(self.weights.cpu().double(), n, True, generator=generator)
        return chosen, sampling.draw_correlations(self.rates.cpu()[chosen], generator)

    def _along(self, chosen: Tensor, first: Tensor, generator: torch.Generator) -> Tensor:
        """(n, R) correlations with every direction."""
        if self.spreads is None or self.direction_sigmas is None:
            return first[:, None]
        seen = disc(self.size).double().mean() if self.poses.circle else 1
        deviations = (self.spreads * self.direction_sigmas).cpu().double() / seen**0.5
        return sampling.draw_in_ball(first, self.rates.cpu()[chosen], deviations[chosen], generator)

    @property
    def direction_pictures(self) -> Tensor:
        """(M, up to 8, C, H, W) each component's picture, and then those of its directions."""
        rest = self.directions if self.means is None else self.direction_means
        first = self.pictures.detach()[:, None]
        return (
            first if rest is None else torch.cat([first, rest.detach()], 1)[:, :PICTURED_DIRECTIONS]
        )

    def picture(self) -> Image.Image:
        """A subspace has a row: its template, and then its directions."""
        if self.rank == 1:
            return super().picture()
        count = (rows := self.direction_pictures).shape[1]
        more = [f"direction {number}" for number in range(1, count)]
        captions = [text for own in self.captions() for text in (own, *more)]
        return image_grid(rows.flatten(0, 1), captions, count, fixed=True)

    @property
    def pictures(self) -> Tensor:
        return self.templates if self.means is None else self.means

    def captions(self) -> list[str]:
        """Each template's number, and its share of the patches."""
        shares = self.weights * (1 if self.null is None else 1 - self.null[0])
        return [f"{number}: {share:.0%}" for number, share in enumerate(shares.tolist())]

    @torch.no_grad()
    def describe_(self, patches: Patches, chunks: Chunks) -> None:
        """Keep the ``means`` of the patches that the model was fitted to, which ``chunks`` hold."""
        if self.means is None:
            return
        some = patches.spread(PICTURED_PATCHES * (4 if self.is_viewed else 1))
        chunks = chunks.select(some)
        best = best_matches(*self.scoring(self.get_parameters(), chunks), chunks)
        members = one_hot(best.template, len(self.templates)).T
        # A view's poses are coarse, so its means are sharpened by poses refined against them.
        for sharpened in range(1 + SHARPENINGS * (self.is_viewed and self.poses.refine)):
            posed = self._refined(best, chunks) if sharpened else best
            rows = standardize(self._cut(patches.select(some), posed).to(self.score_dtype))
            self.means.copy_(standardize((members.to(rows) @ rows.flatten(1)).view_as(self.means)))
        if self.direction_means is not None:
            # Features cannot be turned back into pixels, so the pixels' own directions are shown.
            count = self.direction_means.shape[1] + 1
            bases = subspaces(rows, best.template, len(self.templates), count)
            self.direction_means.copy_(bases[:, 1:])

    @torch.no_grad()
    def _best(self, patches: Patches, chunk_size: int | None, memory: Memory | None) -> Matches:
        """With places in the front end's cells."""
        score, posed, chunks = self.pipeline(patches, chunk_size, memory)
        best = best_matches(score, posed, chunks)
        return self._refined(best, chunks) if self.poses.refine else best

    def _refined(self, best: Matches, chunks: Chunks) -> Matches:
        pixel, pictures = (
            (self.extractor.stride, self.pictures) if self.is_viewed else (1, self.templates)
        )
        step = max(pixel / 2, 1) * (chunks.step if isinstance(chunks, Steered) else 1)
        best = best.zoomed(zoom := best.x.new_full((1, 2), pixel))
        return refined(best, best.template, pictures, chunks.patches, self.poses, step).zoomed(
            1 / zoom
        )

    def _cut(self, patches: Patches, best: Matches) -> Tensor:
        where = best.zoomed(best.x.new_full((1, 2), self.extractor.stride))
        resized = patches.map(self.resize) if self.resize else patches
        return cut_at(resized, where, self.extractor.pixels(self.size))[:, 0]
