"""What happens to a patch before it is correlated."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from mlgen.core.errors import InputError
from mlgen.core.images.patches import Patches, Size, format_size

Shape = tuple[int, int, int]


@dataclass(frozen=True)
class FrontEnd:
    """The identity: templates are correlated with the pixels as they are."""

    name: ClassVar[str] = "identity"
    stride: ClassVar[int] = 1  # pixels between the samples of ``dense``
    halo: ClassVar[int] = 0  # how many samples away the pixels are that one of them depends on

    def __call__(self, pixels: Tensor) -> Tensor:
        return pixels

    def tables(self, size: Size, device: torch.device) -> dict[str, Tensor]:
        """The constants for patches of one size. An exported scorer keeps them as its buffers."""
        return {}

    def with_tables(self, pixels: Tensor, tables: dict[str, Tensor]) -> Tensor:
        """The same as calling it, but no tensor is made on any particular device."""
        return self(pixels)

    def dense(self, images: Tensor, tables: dict[str, Tensor]) -> Tensor:
        """The same for whole images, which are already at the resolution of the output."""
        return images

    def fitted(self, background: Tensor) -> "FrontEnd":
        """With whatever it learns from background patches."""
        return self

    def output_size(self, size: Size) -> Size:
        return size

    def background_shape(self, template: Shape, patch_size: Size) -> Shape:
        """Of the part of a patch that a template covers."""
        sides = zip(template[1:], patch_size, self.output_size(patch_size), strict=True)
        height, width = (round(side * fine / coarse) for side, fine, coarse in sides)
        return template[0], height, width

    def lift(self, pixels: Tensor, wanted: Tensor) -> Tensor:
        """Change ``pixels`` so that the front end turns them into ``wanted``."""
        return wanted

    def for_windows(self, size: Size) -> "FrontEnd":
        """The same front end for the part of a patch that a template of ``size`` covers."""
        return self

    def apply(self, patches: Patches) -> Patches:
        return patches

    def as_dict(self) -> dict[str, Any]:
        return {"name": self.name, **vars(self)}


@dataclass(frozen=True)
class Downsample(FrontEnd):
    """Average a patch of any higher resolution down to ``resolution`` (height, width)."""

    name: ClassVar[str] = "downsample"
    resolution: tuple[int, ...]

    def __post_init__(self) -> None:
        if len(self.resolution) != 2 or min(self.resolution) < 2:
            raise InputError(
                f"model.resolution={list(self.resolution)}: give [height,width], each 2 or more"
            )
        object.__setattr__(self, "resolution", tuple(map(int, self.resolution)))

    def __call__(self, pixels: Tensor) -> Tensor:
        return self.with_tables(pixels, self.tables(_size_of(pixels), pixels.device))

    def with_tables(self, pixels: Tensor, tables: dict[str, Tensor]) -> Tensor:
        pixels = pixels.double()
        corner = pixels[..., :1, :1, :1]  # averaging around it keeps a flat patch exactly flat
        return tables["down"] @ (pixels - corner) @ tables["across"].T + corner

    def output_size(self, size: Size) -> Size:
        return self.resolution[0], self.resolution[1]

    def lift(self, pixels: Tensor, wanted: Tensor) -> Tensor:
        down, across = map(_smooth_inverse, self.tables(_size_of(pixels), pixels.device).values())
        return pixels + down @ (wanted - self(pixels)) @ across.T

    def for_windows(self, size: Size) -> FrontEnd:
        return Downsample(size)

    def apply(self, patches: Patches) -> Patches:
        for group in patches.groups:
            patches.check_channels(group, patches.groups[0].pixels.shape[1])
            if group.size[0] < self.resolution[0] or group.size[1] < self.resolution[1]:
                raise InputError(
                    f"{patches.describe(group.indices[0])} is {format_size(group.size)}, below the "
                    f"model's resolution of {format_size(self.resolution)}; use larger patches"
                )
        return patches.map(self)

    def tables(self, size: Size, device: torch.device) -> dict[str, Tensor]:
        """For each axis, (coarse, fine): the share of each coarse pixel that a fine one covers."""
        matrices = {}
        for name, coarse, fine in zip(("down", "across"), self.resolution, size, strict=True):
            edges = torch.arange(coarse + 1, dtype=torch.float64, device=device)
            starts = torch.arange(fine, device=device)
            covered = (edges[:, None] * fine / coarse - starts).clamp(0, 1)
            matrices[name] = covered.diff(dim=0) * coarse / fine
        return matrices


def _size_of(pixels: Tensor) -> Size:
    return pixels.shape[-2], pixels.shape[-1]


def _smooth_inverse(average: Tensor) -> Tensor:
    """A (fine, coarse) enlargement that ``average`` undoes, without the blocks of repetition."""
    coarse, fine = average.shape
    identity = torch.eye(coarse, dtype=average.dtype, device=average.device)
    enlarge = interpolate(identity[None], fine, mode="linear")[0].T
    return enlarge @ torch.linalg.inv(average @ enlarge)
