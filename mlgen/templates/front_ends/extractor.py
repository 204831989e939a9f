"""From pixels to feature maps. The rest of mlgen knows a front end only through this.

A front end is any ``nn.Module`` from (N, C, H, W) to (N, C', H / stride, W / stride), with the
integers ``stride`` and ``margin``. docs/extending.md lists its optional members.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mlgen.core.devices import upload
from mlgen.core.errors import InputError, first_line
from mlgen.core.guest import as_guest
from mlgen.core.images.patches import Patches, Shape, Size, format_size
from mlgen.core.images.ranges import stretch
from mlgen.core.seeds import Stream, seeded
from mlgen.templates.front_ends.resizing import Resize

BATCH = 512
PROBE_CELLS = 12
# Half of a step between 8 directions. Up to here, a turned map is near the map of a turned image.
MAX_PLAIN_TURN = 22.5


class Extractor(nn.Module):
    """Resizes, and then runs the front end. Without either, the maps are the pixels.

    Args:
        like: an empty tensor with the front end's device and dtype.
        projection: follows the front end, in a detector that has learned one.
    """

    like: Tensor

    def __init__(
        self,
        front_end: Any,
        resize: Resize | None,
        channels: int,
        like: Tensor,
        projection: Any = None,
    ) -> None:
        super().__init__()
        self.front_end, self.resize, self.channels = front_end, resize, channels
        self.register_buffer("like", like)
        self.is_linear = front_end is None  # then maps can be turned back into pixels
        self.whitens = getattr(front_end, "whitens", False)
        own = (getattr(front_end, name, None) for name in ("stride", "margin"))
        stride, margin = (1, 0) if self.is_linear else own
        if not (isinstance(stride, int) and isinstance(margin, int) and stride > 0 <= margin):
            raise InputError(
                f"the `front_end` {type(front_end).__name__} needs whole numbers as attributes: "
                "stride, 1 or more, and margin, 0 or more"
            )
        self.projection = projection
        self.stride, self.margin = stride * (projection.gather if projection else 1), margin

    @classmethod
    def probed(
        cls, front_end: Any, resize: Resize | None, channels: int | None, projection: Any = None
    ) -> "Extractor":
        """For a new model. Left out, the channels are 1 if the front end takes that, or else 3."""
        if not isinstance(front_end, nn.Module | None):
            raise InputError(f"`front_end` is a {type(front_end).__name__}; give an nn.Module")
        tensors = front_end.eval().state_dict().values() if front_end is not None else ()
        like = next((t.new_empty(0) for t in tensors if t.is_floating_point()), torch.empty(0))
        for count in (1, 3) if channels is None else (channels,):
            try:
                (extractor := cls(front_end, resize, count, like, projection)).probe()
                return extractor
            except RuntimeError as error:
                trouble = first_line(error)
        raise InputError(
            f"the `front_end` fails on {channels or '1 and on 3'}-channel images ({trouble}); "
            "give the model its `channels`, and see that `read_patches(colour)` agrees"
        )

    @as_guest
    @torch.no_grad()
    def probe(self) -> Tensor:
        """The maps of a fixed image of noise, on the CPU."""
        shape = (1, self.channels, *[PROBE_CELLS * self.stride] * 2)
        return self.dense(torch.rand(shape, generator=seeded(0, Stream.PROBE)))[0].cpu()

    def forward(self, pixels: Tensor) -> Tensor:
        """The maps of (n, C, H, W) patches, on the patches' own device."""
        if self.is_linear:
            return self.resized(pixels)
        maps = self.dense(self._stretched(pixels))
        return maps if maps.device == pixels.device else maps.to(pixels.device)

    def dense(self, images: Tensor) -> Tensor:
        """The maps of images that run from about 0 to 1, with no resizing."""
        if self.is_linear:
            return images
        cells = [side // self.stride for side in images.shape[2:]]
        images = images[..., : cells[0] * self.stride, : cells[1] * self.stride]
        maps = self.front_end(upload(images, self.like.device).to(self.like.dtype))
        maps = maps if self.projection is None else self.projection(maps)
        if list(maps.shape[2:]) != cells:
            raise InputError(
                f"the `front_end` turned {tuple(images.shape)} into {tuple(maps.shape)}, but its "
                f"stride of {self.stride} promises {format_size(cells)} cells; pad its filters"
            )
        return maps

    def resized(self, pixels: Tensor) -> Tensor:
        return pixels if self.resize is None else self.resize(pixels)

    def maps_of(self, patches: Patches) -> Patches:
        if self.is_linear and self.resize is None:
            return patches
        patches.check_not_empty()
        for group in patches.groups:
            if self.resize is not None:
                self.resize.check(group.size, patches.name(group))
            if min(self.cells(group.size)) < 2:
                raise InputError(f"{patches.name(group)} is under two cells across; enlarge it")
        return patches.map(self, BATCH)

    def cells(self, size: Size) -> Size:
        """The size of a patch's maps."""
        height, width = self.resize.resolution if self.resize else size
        return height // self.stride, width // self.stride

    def pixels(self, cells: Sequence[int]) -> Size:
        """What so many cells cover of a resized patch."""
        return cells[0] * self.stride, cells[1] * self.stride

    def cell_sizes(self, patches: Patches) -> Tensor:
        """(N, 2) a cell's height and width, in each patch's own pixels."""
        sizes = patches.sizes().double()
        resized = sizes.new_tensor(self.resize.resolution) if self.resize else sizes
        return self.stride * sizes / resized

    def for_windows(self, cells: Size, patch_size: Size) -> tuple["Extractor", Shape]:
        """For the part of a patch that a template covers: its extractor, and its shape."""
        window = self.pixels(cells)
        if self.resize is None:
            return self, (self.channels, *window)
        sides = zip(window, patch_size, self.resize.resolution, strict=True)
        covered = [round(side * given / resized) for side, given, resized in sides]
        # Small crops are enlarged, and a background must be as blurred as they are.
        height, width = covered if self.resize.area else min(covered, window, key=math.prod)
        own = Extractor(
            self.front_end, type(self.resize)(window), self.channels, self.like, self.projection
        )
        return own, (self.channels, height, width)

    def fit_(self, background: Tensor) -> None:
        """Let the front end learn from background patches, if it does."""
        if hasattr(self.front_end, "fit_background_"):
            images = torch.cat(list(map(self._stretched, background.split(BATCH))))
            self.front_end.fit_background_(images)

    def check_warps(self, warps: Sequence[Sequence[float]]) -> None:
        """Training warps the maps, which moves a feature but does not turn it."""
        turns = (180 if flip else abs((angle + 180) % 360 - 180) for _, angle, flip in warps)
        if not getattr(self.front_end, "isotropic", self.is_linear) and max(turns) > MAX_PLAIN_TURN:
            raise InputError(
                f"the channels of this `front_end` may change as an image turns, so keep "
                f"`rotations` within {MAX_PLAIN_TURN} degrees and leave `mirror` out; "
                "a scan has no such limit"
            )

    def _stretched(self, pixels: Tensor) -> Tensor:
        return self.resized(stretch(upload(pixels, self.like.device).double()).to(self.like.dtype))
