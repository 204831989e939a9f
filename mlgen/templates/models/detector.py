"""The template mixture over whitened oriented gradients."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from mlgen.core.errors import InputError
from mlgen.core.guest import as_guest
from mlgen.core.images.patches import Patches, PatchesLike, as_patches, resize
from mlgen.core.memory import Memory
from mlgen.templates.backgrounds.interface import Background, Clutter
from mlgen.templates.front_ends.extractor import FrontEnd
from mlgen.templates.front_ends.gradients import OrientedGradients
from mlgen.templates.models.mixture import TemplateMixture
from mlgen.templates.models.sampling import draw_backgrounds, seeded
from mlgen.templates.poses.table import Poses
from mlgen.templates.scoring.reducers import Placements, cut_at
from mlgen.templates.sphere import standardize

N_TEMPLATES = 4
PICTURED_PATCHES = 1024
BLENDS = 16


class Detector(TemplateMixture):
    """A mixture that is made for ``detect``. ``fit`` also calibrates it.

    Crops of any size are resized to about 1,200 pixels, and templates may shift by one cell of 3.

    Args:
        size: the crops' usual (height, width), which sets the shape of the boxes.
        one_sided: as for ``TemplateMixture``.

    Attributes:
        templates: (M, 8, rows, columns) over the front end's cells.
        means: (M, 1, H, W) the pose-aligned mean of each template's training crops.
    """

    default_schedule: ClassVar[str] = "exact"
    default_shrinkage: ClassVar[float] = 0.7
    calibrates: ClassVar[bool] = True
    gradient_mean: Tensor
    whitening: Tensor
    means: Tensor

    def __init__(
        self, n_templates: int = N_TEMPLATES, size: Sequence[int] = (30, 40), one_sided: bool = True
    ) -> None:
        if len(size) != 2 or min(size) < 2 or max(size) > 10 * min(size):
            raise InputError(
                f"model.size={list(size)}: a detector's crops are [height,width], each 2 or more "
                "and at most 10 times the other"
            )
        front_end = OrientedGradients.for_crops((size[0], size[1]))
        cells, poses = front_end.output_size(front_end.resolution), Poses(shifts=True, overhang=1)
        super().__init__(n_templates, cells, poses, front_end.channels, front_end, False, one_sided)
        self.crop_size = self.patch_size = self.box_size = (size[0], size[1])
        self.register_buffer("means", torch.zeros(n_templates, 1, *front_end.resolution))

    # What the front end has learned lives in buffers, so that ``state_dict`` holds it.
    @property  # type: ignore[override]
    def front_end(self) -> OrientedGradients:
        return OrientedGradients(self.resolution, self.gradient_mean, self.whitening)

    @front_end.setter
    def front_end(self, value: OrientedGradients) -> None:
        self.resolution = value.resolution
        self.register_buffer("gradient_mean", value.mean.to(self.templates, copy=True))
        self.register_buffer("whitening", value.whitening.to(self.templates, copy=True))

    @property
    def pictures(self) -> Tensor:
        return self.means

    @staticmethod
    def default_background() -> Background:
        return Clutter()

    @as_guest
    def align(
        self, patches: PatchesLike, chunk_size: int | None = None, memory: Memory | None = None
    ) -> Tensor:
        """(N, 1, H, W) the crops at the front end's resolution, with their shifts undone."""
        return self._aligned(self.read(patches), chunk_size, memory)[0]

    @torch.no_grad()
    def describe_(self, patches: Patches) -> None:
        aligned, templates = self._aligned(patches.select(patches.spread(PICTURED_PATCHES)))
        members = one_hot(templates, len(self.templates)).T.to(aligned)
        self.means.copy_(
            standardize((members @ standardize(aligned).flatten(1)).view_as(self.means))
        )

    @as_guest
    @torch.no_grad()
    def sample(self, n: int, seed: int = 0) -> Tensor:
        """(n, 1, H, W) approximate samples, standardized.

        Gradients cannot be turned back into pixels. So a background patch is blended with a
        template's mean, as far as brings its correlation nearest to the one that was drawn.
        """
        generator, shape = seeded(seed), self.background_shape(self.patch_size)
        patches = draw_backgrounds(self.background, n, shape, generator)
        patches = standardize(resize(patches, self.front_end.resolution)).float()
        chosen, wanted = self.draw_features(n, generator)
        means, templates = (
            self.means.cpu().float()[chosen],
            standardize(self.templates.cpu())[chosen],
        )
        best, least = patches, torch.full((n, 1, 1, 1), torch.inf)
        for share in torch.linspace(0, 0.85, BLENDS):  # some of the background always stays
            blends = torch.lerp(patches, means, share)
            maps = standardize(self.front_end.apply(as_patches(blends)).stack())
            errors = ((maps * templates).sum((1, 2, 3)) - wanted).abs().view_as(least).float()
            best, least = blends.where(errors < least, best), torch.minimum(errors, least)
        return standardize(best).to(self.templates)

    def get_config(self) -> dict[str, Any]:
        front_end = {"name": OrientedGradients.name, "resolution": self.resolution}
        return super().get_config() | {"front_end": front_end, "crop_size": self.crop_size}

    def configure_(self, config: dict[str, Any]) -> None:
        super().configure_(config | {"front_end": FrontEnd().as_dict()})  # the buffers hold its own
        self.crop_size = tuple(config["crop_size"])

    @classmethod
    def shaped_by(cls, config: dict[str, Any], front_end: FrontEnd) -> Self:
        return cls(config["n_templates"], config["crop_size"], config["one_sided"])

    def _aligned(
        self, patches: Patches, chunk_size: int | None = None, memory: Memory | None = None
    ) -> tuple[Tensor, Tensor]:
        best, size = self._match(patches, chunk_size, memory)[0], self.front_end.resolution
        resized = patches.map(lambda pixels: resize(pixels, size).double())
        x, y = ((along + 0.5) * self.front_end.stride - 0.5 for along in (best.x, best.y))
        where = Placements(*(value[:, None] for value in (best.scale, best.rotation, x, y)))
        return cut_at(resized, where, size)[:, 0].to(best.log_ratio.dtype), best.template
