"""The detector's front end: oriented gradients, whitened by the background's statistics.

Every step is local, so a crop and the same place in a whole image give the same features, but for
what lies beyond the crop's edge.
"""

import math
from dataclasses import dataclass, field, replace
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, conv2d, pad, unfold

from mlgen.core.devices import upload
from mlgen.core.images.patches import Patches, Size, unit_range
from mlgen.templates.front_ends.extractor import FrontEnd, Shape

DIRECTIONS = 8
CELL = 3  # pixels between samples
WORKING_PIXELS = 1200  # crops of any size are brought to about this many
BLUR = 1.5
NEAR, FAR = 3, 7  # in cells: the neighbourhoods whose gradient energy a cell is divided by
FAR_SHARE = 0.5
FLAT_GRADIENT = 1e-4  # as a share of the image's range; rounding errors stay well below it
NEIGHBOURHOOD = 3  # of the whitening filter, in cells
SHRINKAGE = 0.5
BATCH = 512


@dataclass(frozen=True, eq=False)
class OrientedGradients(FrontEnd):
    """Resize a patch to ``resolution``, and describe each cell by its gradients' directions.

    Attributes:
        mean: of a channel, over the background.
        whitening: (C, C, k, k) filter. Until ``fitted``, neither changes anything.
    """

    name: ClassVar[str] = "gradients"
    stride: ClassVar[int] = CELL
    channels: ClassVar[int] = DIRECTIONS
    halo: ClassVar[int] = 1 + FAR // 2 + NEIGHBOURHOOD // 2  # the blur reaches one cell

    resolution: Size
    mean: Tensor = field(repr=False)
    whitening: Tensor = field(repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "resolution", tuple(self.resolution))
        for name in ("mean", "whitening"):  # lists, if they come from a ``state_dict``
            if not isinstance(value := getattr(self, name), Tensor):
                object.__setattr__(self, name, torch.tensor(value, device="cpu"))

    @classmethod
    def for_crops(cls, size: Size) -> "OrientedGradients":
        zoom = math.sqrt(WORKING_PIXELS / math.prod(size))
        height, width = (CELL * max(4, round(side * zoom / CELL)) for side in size)
        whitening = pad(torch.eye(DIRECTIONS)[..., None, None], [NEIGHBOURHOOD // 2] * 4)
        return cls((height, width), torch.zeros(()), whitening)

    def __call__(self, pixels: Tensor) -> Tensor:
        """Computed on the GPU if the filter is there. The result is where the pixels are."""
        where = pixels.device if self.whitening.is_cpu else self.whitening.device
        tables = self.tables((pixels.shape[2], pixels.shape[3]), where)
        return self.with_tables(upload(pixels, where), tables).to(pixels.device)

    def tables(self, size: Size, device: torch.device) -> dict[str, Tensor]:
        tables = _filters(device) | {
            "mean": self.mean.to(device, torch.float32),
            "whitening": self.whitening.to(device, torch.float32),
        }
        if size != self.resolution:  # matrices do the resizing, as they can be exported
            for name, have, want in zip(("down", "across"), size, self.resolution, strict=True):
                tables[name] = _resizing(have, want, device)
        return tables

    def with_tables(self, pixels: Tensor, tables: dict[str, Tensor]) -> Tensor:
        images = unit_range(pixels.double())
        if "down" in tables:
            images = tables["down"] @ images @ tables["across"].T
        return self.dense(images, tables)

    def dense(self, images: Tensor, tables: dict[str, Tensor]) -> Tensor:
        """(n, 8, H / 3, W / 3), from (n, 1, H, W) images whose range is about 1."""
        maps, activity = _normalized_gradients(images, tables)
        maps = (maps - tables["mean"]) * activity  # a flat region is exactly zero
        return conv2d(maps, tables["whitening"], padding=NEIGHBOURHOOD // 2)

    def fitted(self, background: Tensor) -> "OrientedGradients":
        """With the filter that decorrelates neighbouring cells of ``background`` patches."""
        plain = self.for_crops(self.resolution)
        identity = plain.whitening.to(self.whitening.device)
        plain = replace(plain, resolution=self.resolution, whitening=identity)
        maps = torch.cat([plain(batch) for batch in background.split(BATCH)])
        mean, dimensions = maps.mean(), DIRECTIONS * NEIGHBOURHOOD**2
        covariance = torch.zeros(dimensions, dimensions, dtype=torch.float64)
        for batch in maps.split(BATCH):
            cells = unfold(batch - mean, NEIGHBOURHOOD).transpose(0, 1).flatten(1)
            covariance += (cells @ cells.T).double()
        values, vectors = torch.linalg.eigh(covariance * dimensions / covariance.trace())
        whitening = vectors * ((1 - SHRINKAGE) * values + SHRINKAGE).rsqrt() @ vectors.T
        of_centre = whitening.unflatten(0, (DIRECTIONS, -1))[:, NEIGHBOURHOOD**2 // 2]
        shape = (DIRECTIONS, DIRECTIONS, NEIGHBOURHOOD, NEIGHBOURHOOD)
        return replace(self, mean=mean, whitening=of_centre.reshape(shape).float().clone())

    def output_size(self, size: Size) -> Size:
        return self.resolution[0] // CELL, self.resolution[1] // CELL

    def background_shape(self, template: Shape, patch_size: Size) -> Shape:
        # Small crops are enlarged, and the background must be as blurred as they are.
        return 1, *min(patch_size, self.resolution, key=math.prod)

    def apply(self, patches: Patches) -> Patches:
        patches.check_grey()
        return patches.map(self, BATCH)


def _resizing(have: int, want: int, device: torch.device) -> Tensor:
    """(want, have) anti-aliased linear interpolation."""
    ratio = have / want
    centres = (torch.arange(want, device=device) + 0.5) * ratio - 0.5
    distances = (torch.arange(have, device=device) - centres[:, None]).abs()
    weights = (1 - distances / max(1.0, ratio)).clamp(min=0)
    return weights / weights.sum(1, keepdim=True)


def _filters(device: torch.device) -> dict[str, Tensor]:
    angles = torch.arange(DIRECTIONS, device=device).float() * (2 * math.pi / DIRECTIONS)
    # A gradient counts for the two directions on either side of it.
    beyond = math.cos(2 * math.pi / DIRECTIONS)
    votes = torch.stack([angles.cos(), angles.sin(), torch.full_like(angles, -beyond)])
    taps = torch.softmax(-0.5 * (torch.arange(-3, 4, device=device).float() / BLUR) ** 2, 0)
    blur = (taps[:, None] * taps).expand(DIRECTIONS, 1, -1, -1)
    return {"votes": votes / (1 - beyond), "blur": blur}


def _normalized_gradients(images: Tensor, tables: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Each direction's share of the local gradient energy, and whether a cell has any."""
    # In these units the guards below are not tiny. ONNX's optimizer takes a tiny term for zero.
    padded = pad(images / FLAT_GRADIENT, (1, 1, 1, 1), "replicate")
    dx = padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2]
    dy = padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]
    length = (dx * dx + dy * dy + 1e-6).sqrt()
    # This leaves the channels last in memory, where the pooling is several times faster.
    votes = torch.cat([dx, dy, length], 1).flatten(2).mT @ tables["votes"]
    votes = votes.relu_().unflatten(1, images.shape[2:]).movedim(3, 1)
    cells = conv2d(votes, tables["blur"], stride=CELL, padding=3 - CELL // 2, groups=DIRECTIONS)
    energy = cells.sum(1, keepdim=True).square()
    energy = _local_mean(energy, NEAR) + FAR_SHARE * _local_mean(energy, FAR)
    # The root evens out strong and weak edges. Its slope at zero is kept finite.
    maps = (cells * (energy + 1).rsqrt() + 1e-6).sqrt()
    return maps, energy / (energy + 1)


def _local_mean(values: Tensor, side: int) -> Tensor:
    rows = avg_pool2d(values, (side, 1), 1, (side // 2, 0), count_include_pad=False)
    return avg_pool2d(rows, (1, side), 1, (0, side // 2), count_include_pad=False)
