"""What every model that is made of templates has."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from mlgen.core.configured import ConfiguredModule
from mlgen.core.devices import refuse_mps
from mlgen.core.errors import InputError
from mlgen.core.images.forms import Reader
from mlgen.core.images.patches import Patches, PatchesLike, Size, as_patches, format_size
from mlgen.core.memory import Memory
from mlgen.templates.backgrounds.interface import IID, Background
from mlgen.templates.scoring.reducers import Matches
from mlgen.templates.sphere import standardize

MAX_TEMPLATE_NUMBERS = 2**25


class TemplateModel(ConfiguredModule):
    """A module that scores patches by ``log p(y) / p0(y)``, from correlations with templates.

    Attributes:
        templates: (M, C, h, w) parameter; each has zero mean and unit norm.
        one_sided: whether a negative correlation can only lower the score. If not, the score is
            the paper's, under which a photographic negative can beat the background.
        background: what ``sample`` draws on. ``fit`` sets it, and it is saved with the model.
        metadata: plain values that are saved with the model.
    """

    def __init__(
        self, n_templates: int, size: Sequence[int], channels: int, one_sided: bool
    ) -> None:
        super().__init__()
        self.one_sided = bool(one_sided)
        if n_templates < 1 or channels < 1:
            key = "model.n_templates" if n_templates < 1 else "channels"
            raise InputError(f"{key} must be 1 or more")
        if not isinstance(size, Sequence) or len(size) != 2 or min(size) < 2:
            raise InputError(f"model.size={size}: give [height,width], each 2 or more")
        self.size: Size = (int(size[0]), int(size[1]))
        if n_templates * channels * self.size[0] * self.size[1] > MAX_TEMPLATE_NUMBERS:
            raise InputError(
                f"{n_templates} templates of {format_size(size)} take more than "
                f"{MAX_TEMPLATE_NUMBERS:,} numbers; lower model.n_templates or data.size"
            )
        self.templates = nn.Parameter(standardize(torch.randn(n_templates, channels, *self.size)))
        self.background: Background = IID()
        self.metadata: dict[str, Any] = {}

    def read(self, patches: PatchesLike) -> Patches:
        """Images in any form, with the channels that this model takes."""
        refuse_mps(self.templates.device)
        is_direct = self.takes_channels == self.templates.shape[1]
        narrowest = min(self.size[1], Reader.narrowest) if is_direct else Reader.narrowest
        return as_patches(patches, Reader(self.takes_channels, narrowest))

    @property
    def takes_channels(self) -> int:
        return self.templates.shape[1]

    @property
    def pictures(self) -> Tensor:
        """(M, C, h, w) what to show for each template."""
        return self.templates

    @abstractmethod
    def match(
        self, patches: PatchesLike, chunk_size: int | None = None, memory: Memory | None = None
    ) -> Matches:
        """Each patch's log ratio, and its most probable template and pose."""

    @abstractmethod
    def sample(self, n: int, seed: int = 0) -> Tensor:
        """(n, C, H, W) standardized samples: exact under ``IID``, otherwise approximate."""

    def get_config(self) -> dict[str, Any]:
        count, channels = self.templates.shape[:2]
        shape = {"n_templates": count, "size": self.size, "channels": channels}
        return shape | {"one_sided": self.one_sided}

    def configure_(self, config: dict[str, Any]) -> None:
        self.one_sided = config["one_sided"]

    @classmethod
    @abstractmethod
    def from_config(cls, config: dict[str, Any]) -> Self: ...

    @torch.no_grad()
    def project_(self) -> Self:
        """Put the templates back on the sphere, as after an optimizer's step. Scores are kept."""
        self.templates.copy_(standardize(self.templates.double()))
        return self

    def extra_repr(self) -> str:
        return f"n_templates={len(self.templates)}, size={self.size}"


def require_size(patches: Patches, size: Size, channels: int) -> None:
    """Refuse what a model without shifts cannot score."""
    for group in patches.groups:
        group_name = patches.describe(group.indices[0])
        patches.check_channels(group, channels)
        if group.size != size:
            raise InputError(
                f"{group_name} is {format_size(group.size)}, but this model has no shifts and "
                f"scores {format_size(size)} patches; resize it (data.size=[{size[0]},{size[1]}])"
            )
