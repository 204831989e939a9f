"""The step before a front end that brings every patch to one size."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from mlgen.core.errors import InputError, check_size
from mlgen.core.images.patches import Size, format_size
from mlgen.core.images.resizing import area_shares, resize


class Resize(nn.Module):
    """Interpolate a patch of any size to ``resolution`` (height, width), with anti-aliasing."""

    name, area = "resize", False

    def __init__(self, resolution: Sequence[int]) -> None:
        super().__init__()
        self.resolution = check_size("resolution={}", resolution)

    def forward(self, pixels: Tensor) -> Tensor:
        dtype = torch.float32 if pixels.dtype == torch.float32 else torch.float64
        return resize(pixels, self.resolution, dtype=dtype)

    def check(self, size: Size, name: str) -> None:
        """Refuse a patch that cannot be brought to the resolution."""

    def lift(self, pixels: Tensor, wanted: Tensor) -> Tensor:
        """Change ``pixels`` smoothly, so that this step turns them into ``wanted``."""
        return wanted

    def extra_repr(self) -> str:
        return str(self.resolution)


class Downsample(Resize):
    """Average a patch of any higher resolution down to ``resolution`` (height, width)."""

    name, area = "downsample", True

    def forward(self, pixels: Tensor) -> Tensor:
        return resize(pixels.double(), self.resolution, area=True)

    def check(self, size: Size, name: str) -> None:
        if size[0] < self.resolution[0] or size[1] < self.resolution[1]:
            raise InputError(
                f"{name} is {format_size(size)}, below the model's resolution of "
                f"{format_size(self.resolution)}; use larger patches"
            )

    def lift(self, pixels: Tensor, wanted: Tensor) -> Tensor:
        shares = map(partial(area_shares, pixels), self.resolution, pixels.shape[2:])
        down, across = map(_smooth_inverse, shares)
        return pixels + down @ (wanted - self(pixels)) @ across.T


def _smooth_inverse(average: Tensor) -> Tensor:
    """A (fine, coarse) enlargement that ``average`` undoes, without the blocks of repetition."""
    identity = torch.eye(len(average)).to(average)[None, None]
    enlarge = resize(identity, average.shape[::-1])[0, 0]
    return enlarge @ torch.linalg.inv(average @ enlarge)
