"""What every model that is made of templates has."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from PIL import Image
from torch import Tensor, nn

from mlgen.core.configured import ConfiguredModule
from mlgen.core.devices import refuse_mps
from mlgen.core.errors import InputError, check_range, check_size
from mlgen.core.images.forms import Reader
from mlgen.core.images.patches import Patches, PatchesLike, Size, as_patches, format_size
from mlgen.core.images.pictures import encoded, image_grid
from mlgen.core.memory import Memory
from mlgen.templates.backgrounds.simple import IID, Background
from mlgen.templates.scoring.reducers import Matches
from mlgen.templates.sphere import standardize

MAX_TEMPLATE_NUMBERS = 2**25


class TemplateModel(ConfiguredModule):
    """A module that scores patches by ``log p(y) / p0(y)``, from correlations with templates.

    Attributes:
        templates: (M, C, h, w) parameter; each has zero mean and unit norm.
        channels: of the images that it takes. Others are converted to them.
        one_sided: whether a negative correlation can only lower the score. If not, the score is
            the paper's, under which a photographic negative can beat the background.
        background: what ``sample`` draws on. ``fit`` sets it, and it is saved with the model.
        metadata: plain values that are saved with the model.
    """

    def __init__(
        self, n_templates: int, size: Sequence[int], channels: int, depth: int, one_sided: bool
    ) -> None:
        super().__init__()
        self.channels, self.one_sided = channels, bool(one_sided)
        check_range("n_templates", n_templates, 1)
        check_range("channels", channels, 1)
        self.size = check_size("size={}", size)
        if n_templates * depth * self.size[0] * self.size[1] > MAX_TEMPLATE_NUMBERS:
            raise InputError(
                f"{n_templates} templates of {format_size(size)} take more than "
                f"{MAX_TEMPLATE_NUMBERS:,} numbers; lower `n_templates` or `size`"
            )
        self.templates = nn.Parameter(standardize(torch.randn(n_templates, depth, *self.size)))
        self.background: Background = IID()
        self.metadata: dict[str, Any] = {}

    @property
    def score_dtype(self) -> torch.dtype:
        return torch.promote_types(self.templates.dtype, torch.float32)

    def read(self, patches: PatchesLike) -> Patches:
        """Images in any form, with the channels that this model takes."""
        refuse_mps(self.templates.device)
        is_direct = self.channels == self.templates.shape[1]
        narrowest = min(self.size[1], Reader.narrowest) if is_direct else Reader.narrowest
        return as_patches(patches, Reader(self.channels, narrowest))

    def read_for_fitting(self, patches: PatchesLike) -> Patches:
        groups = patches.groups if isinstance(patches, Patches) else []
        if self.channels == 1 and (kept := max([g.channels for g in groups], default=1)) > 1:
            raise InputError(f"the patches were read in colour; give the model `channels={kept}`")
        (given := self.read(patches)).check_finite()
        if not len(given):
            raise InputError("there are no patches; pass at least one")
        return given

    @property
    def pictures(self) -> Tensor:
        """(M, C, h, w) what to show for each template."""
        return self.templates

    def captions(self) -> list[str]:
        return list(map(str, range(len(self.templates))))

    def picture(self) -> Image.Image:
        """The templates with their numbers, as a notebook shows the model."""
        return image_grid(self.pictures, self.captions())

    def _repr_png_(self) -> bytes:
        return encoded(self.picture())

    @abstractmethod
    def match(
        self, patches: PatchesLike, chunk_size: int | None = None, memory: Memory | None = None
    ) -> Matches:
        """Each patch's log ratio, and its most probable template and pose."""

    @abstractmethod
    def sample(self, n: int, seed: int = 0) -> Tensor:
        """(n, C, H, W) standardized samples: exact under ``IID``, otherwise approximate."""

    def get_config(self) -> dict[str, Any]:
        shape = {"n_templates": len(self.templates), "size": self.size, "channels": self.channels}
        return shape | {"one_sided": self.one_sided}

    def configure_(self, config: dict[str, Any]) -> None:
        self.one_sided = config["one_sided"]

    @classmethod
    @abstractmethod
    def from_config(cls, config: dict[str, Any], front_end: nn.Module | None = None) -> Self:
        """``front_end`` is the user's own, if the config names one."""

    @torch.no_grad()
    def project_(self) -> Self:
        """Put the templates back on the sphere, as after an optimizer's step. Scores are kept."""
        self.templates.copy_(standardize(self.templates.double()))
        return self

    def extra_repr(self) -> str:
        return f"n_templates={len(self.templates)}, size={self.size}"


def require_size(patches: Patches, size: Size, seen_as: Callable[[Size], Any] = tuple) -> None:
    """Refuse what a model without shifts cannot score."""
    for group in patches.groups:
        if seen_as(group.size) != seen_as(size):
            raise InputError(
                f"{patches.name(group)} is {format_size(group.size)}, but this model has no shifts "
                f"and scores {format_size(size)} patches; use `read_patches(size={list(size)})`"
            )
