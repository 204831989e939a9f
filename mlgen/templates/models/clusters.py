"""The preset of the mixture that sorts a pile of images."""

import math
from dataclasses import replace
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from mlgen.core.errors import InputError, check_range
from mlgen.core.guest import as_guest
from mlgen.core.images.affine import affine_grid
from mlgen.core.images.patches import Patches, PatchesLike
from mlgen.core.images.resizing import resize
from mlgen.templates.backgrounds.simple import IID, Background
from mlgen.templates.front_ends.colour_gradients import ColourGradients
from mlgen.templates.front_ends.embedding import Embedding
from mlgen.templates.front_ends.extractor import Extractor
from mlgen.templates.front_ends.resizing import Resize
from mlgen.templates.models.mixture import TemplateMixture
from mlgen.templates.poses.circle import disc
from mlgen.templates.poses.table import Poses
from mlgen.templates.poses.warps import default_template_size
from mlgen.templates.scoring.viewed import Viewed
from mlgen.templates.sphere import standardize

SIDES, LEAST_CELLS = (28, 48), 7  # of a square image, as the front end sees it
MOST_PIXELS = 64  # along a side, without a front end
DIMENSIONS, PATCHES_A_DIMENSION = (12, 140), 6
MOST_RANK, PATCHES_A_RANK = 32, 6
SMALL_WARPS = {"scales": (0.9, 1.0, 1.1), "rotations": (-12.0, 0.0, 12.0)}
NOISY = 0.55  # neighbouring pixels that correlate less are mostly noise, which gradients magnify
FLAT_GROUND = 0.55  # the median step between pixels over their deviation; noise has 0.67
GLANCE, PIXEL_FEATURES = 256, 16


class Clusters(TemplateMixture):
    """A mixture with a component for each cluster. ``mlgen.cluster`` shapes and fits one.

    With a front end, a component is a subspace of the features' principal components, and EM
    keeps the classes of its start. Without one, it is a plain template of pixels.
    """

    def __init__(self, *arguments: Any, dimensions: int | None = None, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        if dimensions is not None:
            cells = int(disc(self.size).sum()) if self.poses.circle else math.prod(self.size)
            inputs = self.templates.shape[1] * cells
            self.embedding = Embedding(inputs, min(dimensions, inputs - 1)).to(self.templates)
            check_range("rank", self.rank, 1, len(self.embedding.gains) - 1)
        self.default_schedule = "anchored" if dimensions else "graph"

    @classmethod
    def for_patches(
        cls,
        patches: Patches,
        n_clusters: int,
        poses: Poses | None = None,
        front_end: nn.Module | str | None = None,
        rank: int | None = None,
    ) -> Self:
        """With a size, a rank and poses that suit them. ``mlgen.cluster`` has the arguments."""
        check_range("n_clusters", n_clusters, 1, len(patches))
        poses, channels = poses or Poses(), patches.groups[0].channels
        size = patches.sizes().double().median(0).values
        if poses.circle and size.max() > 1.1 * size.min():
            raise InputError("`circle` sorts square images; crop or pad them")
        size = size.min().expand(2) if poses.circle else size
        side = float(size.prod().sqrt())
        if front_end == "pixels" or (front_end is None and _are_noisy(patches)):
            pixels = (size * min(1, MOST_PIXELS / side)).round().long().tolist()
            template = default_template_size((pixels[0], pixels[1]), poses)
            return cls(n_clusters, template, poses, channels, resize=Resize(pixels), rank=rank or 1)
        module = ColourGradients(channels) if front_end in (None, "gradients") else front_end
        extractor = Extractor.probed(module, None, channels)
        zoom = max(LEAST_CELLS * extractor.stride, min(max(side, SIDES[0]), SIDES[1])) / side
        cells = (size * zoom / extractor.stride).round().clamp(min=2).long().tolist()
        if not poses.circle:
            small = {key: own for key, own in SMALL_WARPS.items() if len(getattr(poses, key)) == 1}
            poses = replace(poses, **small, shifts=True, overhang=0)  # type: ignore[arg-type]
        dimensions = min(max(len(patches) // PATCHES_A_DIMENSION, DIMENSIONS[0]), DIMENSIONS[1])
        usual = min(MOST_RANK, dimensions // 4, len(patches) // (PATCHES_A_RANK * n_clusters))
        resizer, rank = Resize(extractor.pixels(cells)), rank or max(1, usual)
        return cls(
            n_clusters,
            cells,
            poses,
            channels,
            module,
            resize=resizer,
            rank=rank,
            dimensions=dimensions,
        )

    @property
    def is_viewed(self) -> bool:
        return self.front_end is not None

    @as_guest
    @torch.no_grad()
    def features(self, patches: PatchesLike) -> Tensor:
        """(N, D) unit rows in which the aligned patches can be compared with each other."""
        aligned = self.align(patches)
        if self.embedding is None:
            return standardize(resize(aligned, (PIXEL_FEATURES,) * 2)).flatten(1).float()
        views = cast(Viewed, self.chunks_of(Patches.of_stack(aligned), None, None))
        upright = affine_grid(views.window, one := aligned.new_ones(1), 0 * one)
        return views.rows_of(aligned, upright)[:, 0, :-2]

    def default_background(self) -> Background:
        return IID()

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"dimensions": self.embedding and len(self.embedding.gains)}

    @classmethod
    def _settings_of(cls, config: dict[str, Any]) -> dict[str, Any]:
        return super()._settings_of(config) | {"dimensions": config["dimensions"]}


def _are_noisy(patches: Patches) -> bool:
    """Thin strokes have unlike neighbours too, but on a ground that is flat."""
    shares, flat = [], []
    for batch in patches.some(GLANCE).batches():
        steps = torch.cat([standardize(batch.double()).diff(dim=d).flatten(1) for d in (2, 3)], 1)
        shares.append(1 - steps.square().sum(1) / 4)
        flat.append(steps.abs().median(1)[0] / (steps.std(1) + 1e-12))
    return bool(torch.cat(shares).median() < NOISY and torch.cat(flat).median() > FLAT_GROUND)
