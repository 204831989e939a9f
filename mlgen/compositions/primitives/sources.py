"""The bottom of a hierarchy: typed points from images, or the user's own."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import max_pool2d

from mlgen.compositions.primitives import edges
from mlgen.compositions.primitives.draws import Draws
from mlgen.compositions.primitives.elements import MAX_POINTS, Elements, chunk_numbers
from mlgen.compositions.primitives.thinning import SPACING, thin
from mlgen.core.devices import upload
from mlgen.core.errors import InputError, check_range
from mlgen.core.images.forms import Reader
from mlgen.core.images.outliers import mended, mostly_known
from mlgen.core.images.patches import Patches, as_patches, format_size
from mlgen.core.images.ranges import stretch_losslessly
from mlgen.core.images.resizing import resize
from mlgen.core.images.storage import as_tensor

MAX_FILTERED_PIXELS = 2**24
MAX_TYPES, MAX_OWN_POINTS = 256, 2**18
MIN_SPACING = 1.0
# "spacings" make up the root mean square distance of an image's edges from their centroid.
DRAWINGS = {"spacings": 5.0, "threshold": 0.25, "locality": 0.0, "n_types": 8}
PHOTOGRAPHS = {"spacings": 11.0, "threshold": 0.2, "locality": 0.6, "n_types": 16}
FAINT_EDGES = 0.8  # for each strong one. A drawing's edges are all about equally strong
NEIGHBOURHOOD = 13  # pixels of the filtered image
MEASURED = 100  # images


@dataclass(frozen=True)
class Batch:
    """Some images' primitives, with the copies of one image in consecutive rows."""

    indices: list[int]  # of the images
    points: Elements
    origins: Tensor  # (n, 2) float64; added to a position, it gives the input's coordinates


class Primitives(ABC):
    """A source of typed points."""

    name: ClassVar[str]
    channels = 1  # of the images that it reads
    n_types: int

    @property
    def fills_frame(self) -> bool:
        """Whether points lie all over an image. Features are then pooled over its frame."""
        return False

    @abstractmethod
    def read(self, data: Any) -> Patches:
        """Check the input, and stack it by shape."""

    @abstractmethod
    def batches(
        self, data: Patches, copies: int, seed: int, device: torch.device
    ) -> Iterator[Batch]:
        """An image's points do not depend on the other images."""

    def fitted(self, data: Patches, seed: int = 0) -> Self:
        """With the settings that were left out measured from the data."""
        return self

    def for_layers(self, points: Elements) -> Elements:
        """The points as compositions see them. The features keep them as they are."""
        return points

    def get_settings(self) -> dict[str, Any]:
        """The kind, and those of its fields that are plain numbers."""
        numbers = {key: v for key, v in vars(self).items() if isinstance(v, int | float)}
        return {"name": type(self).__qualname__, **numbers}

    def with_settings(self, settings: dict[str, Any]) -> Self:
        fields = dict(settings)
        if (name := fields.pop("name")) != type(self).__qualname__:
            raise InputError(f"the saved library's primitives are {name}; give this one the same")
        saved = fields.pop("model", {})  # format version 3 kept a model's tensors as lists here
        vars(changed := copy.copy(self)).update(fields)
        return changed.with_state(
            {n: torch.tensor(v, dtype=torch.float64) for n, v in saved.items()}
        )

    def get_state(self) -> dict[str, Tensor]:
        """The tensors of the ``model`` that some sources have."""
        return model.state_dict() if (model := getattr(self, "model", None)) is not None else {}

    def with_state(self, state: dict[str, Tensor]) -> Self:
        if not state:
            return self
        vars(changed := copy.copy(self))["model"] = model = copy.deepcopy(vars(self)["model"])
        model.load_state_dict(state)
        return changed


@dataclass(frozen=True)
class Edgels(Primitives):
    """Edge pixels, thinned at random.

    Args:
        spacing: the least distance between edgels of like direction, in the input's pixels. The
            filters scale with it. Left out, it follows from the size of what the images show.
        threshold: the weakest edge, as a share of the image's strongest. Left out, it and
            ``locality`` follow from whether the images are drawings or photographs.
        n_types: how many directions are told apart. Left out, 8, or 16 for photographs' gradients.
        locality: the weakest edge, as a share of the strongest near it.
    """

    spacing: float | None = None
    threshold: float | None = None
    n_types: int = 0
    locality: float = 0.0
    period: ClassVar[float]

    def __post_init__(self) -> None:
        check_range("spacing", self.spacing, MIN_SPACING)
        check_range("locality", self.locality, 0, 0.99)
        if self.threshold is not None and not 0 < self.threshold < 1:
            raise InputError(f"`threshold={self.threshold}`: give a share, within (0, 1)")
        if self.spacing and self.threshold and not self.n_types:  # nothing is left to be measured
            object.__setattr__(self, "n_types", DRAWINGS["n_types"])
        check_range("n_types", self.n_types or 2, 2, 32)

    @abstractmethod
    def filter(self, images: Tensor) -> tuple[Tensor, Tensor]: ...

    def angles(self, device: torch.device) -> Tensor:
        """(T,) each type's normal, in radians clockwise from the x axis."""
        return torch.arange(self.n_types, device=device) * (self.period / self.n_types)

    def read(self, data: Any) -> Patches:
        images = read_images(data)
        for group in images.groups:
            if self.spacing and math.prod(self._working(group.size)) > MAX_FILTERED_PIXELS:
                raise InputError(
                    f"{images.name(group)} is {format_size(group.size)}, which at "
                    f"a spacing of {self.spacing:.3g} takes over {MAX_FILTERED_PIXELS:,} pixels "
                    "to filter; crop it, or shrink it with `read_patches(size)`"
                )
        return images

    @property
    def fills_frame(self) -> bool:
        return bool(self.locality)

    def fitted(self, data: Patches, seed: int = 0) -> Self:
        if self.spacing is not None and self.threshold is not None:
            return self
        measured = (_measured(image.cpu()) for image in data.some(MEASURED).unstacked())
        extent, faint = np.median([own for own in measured if own[0] > 0] or [(0, 0)], 0).tolist()
        usual = PHOTOGRAPHS if faint > FAINT_EDGES else DRAWINGS
        spacing = max(MIN_SPACING, round(extent / usual["spacings"], 2))
        own = {} if self.threshold else {key: usual[key] for key in ("threshold", "locality")}
        own["n_types"] = (
            self.n_types or (usual if own and self.period > math.pi else DRAWINGS)["n_types"]
        )
        return replace(self, spacing=self.spacing or spacing, **own)  # type: ignore[arg-type]

    def batches(
        self, data: Patches, copies: int, seed: int, device: torch.device
    ) -> Iterator[Batch]:
        ranks = Draws(device, seed, "thinning").permutations(copies, 4 * MAX_POINTS)
        for group in data.groups:
            size = self._working(group.size)
            step = max(1, chunk_numbers(device) // max(math.prod(size), math.prod(group.size)))
            ratio = torch.tensor([group.size[1] / size[1], group.size[0] / size[0]], device=device)
            for start in range(0, len(group), step):
                pixels = group.pixels[start : start + step]
                images, known = _working_images(pixels, size, device)
                strength, angle = self.filter(images)
                strength = self._strong(edges.ridges(strength, angle) * known)
                phase = angle * (2 * math.pi / self.period)
                rows, xy, phases = thin(strength, phase, ranks)
                evidence = self._evidence(phases)
                n = len(pixels)
                points = Elements.of_points(rows, n * copies, (xy + 0.5) * ratio - 0.5, evidence)
                origins = torch.zeros(n, 2, dtype=torch.float64, device=device)
                yield Batch(group.indices[start : start + step].tolist(), points, origins)

    def _working(self, size: Sequence[int]) -> tuple[int, int]:
        """Images are filtered at the size where the spacing is a fixed number of pixels."""
        assert self.spacing is not None
        height, width = (max(1, round(side * SPACING / self.spacing)) for side in size)
        return height, width

    def _strong(self, strength: Tensor) -> Tensor:
        # The floor keeps rounding errors on a flat or evenly shaded image from counting.
        share = self.threshold or DRAWINGS["threshold"]
        least = (share * strength.amax((1, 2), keepdim=True)).clamp(min=1e-3)
        if self.locality:
            nearby = max_pool2d(strength, (NEIGHBOURHOOD, 1), 1, (NEIGHBOURHOOD // 2, 0))
            nearby = max_pool2d(nearby, (1, NEIGHBOURHOOD), 1, (0, NEIGHBOURHOOD // 2))
            least = least.maximum(self.locality * nearby)
        return strength * (strength > least)

    def _evidence(self, phases: Tensor) -> Tensor:
        """An edgel also counts a little for the directions beside its own."""
        turns = phases[:, None] - self.angles(phases.device) * (2 * math.pi / self.period)
        return self.n_types * (self.n_types / 2 * turns.cos()).softmax(1)


@dataclass(frozen=True)
class GradientEdgels(Edgels):
    """Type ``t`` of 8 gets lighter in the direction ``45 t`` degrees clockwise from the x axis."""

    name: ClassVar[str] = "gradient"
    period: ClassVar[float] = 2 * math.pi

    def filter(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return edges.gradient(images)

    def for_layers(self, points: Elements) -> Elements:
        """In photographs, the same outline is dark on light here and light on dark there."""
        if not self.fills_frame or self.n_types % 2:
            return points
        return replace(
            points, evidence=(points.evidence + points.evidence.roll(self.n_types // 2, 2)) / 2
        )


@dataclass(frozen=True)
class GaborEdges(Edgels):
    """Edges and lines of either contrast. Type ``t`` of 8 leans ``22.5 t`` degrees clockwise."""

    name: ClassVar[str] = "gabor"
    period: ClassVar[float] = math.pi

    def filter(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return edges.gabor(images)


@dataclass(frozen=True)
class OwnPoints(Primitives):
    """An image is an (n, 3) array with rows of ``x, y, type``. Types count from 0.

    Args:
        n_types: left out, one more than the largest type in the training data.
    """

    n_types: int = 0
    name: ClassVar[str] = "points"

    def __post_init__(self) -> None:
        check_range("n_types", self.n_types, 0, MAX_TYPES)

    def read(self, data: Any) -> Patches:
        if isinstance(data, list | tuple):
            tables = (as_tensor(rows) for rows in data)
            data = [rows if rows.numel() else rows.reshape(0, 3) for rows in tables]
        lists = as_patches(data)
        limit = self.n_types or MAX_TYPES
        for group in lists.groups:
            name = lists.name(group)
            if group.channels != 1 or group.size[1] != 3:
                raise InputError(f"{name} is no list of points; give (n, 3) rows of x, y, type")
            if group.size[0] > MAX_OWN_POINTS:
                raise InputError(f"{name} has over {MAX_OWN_POINTS:,} points; thin or split it")
            types = group.pixels[:][:, 0, :, 2].double()
            wrong = ((types != types.round()) | (types < 0) | (types >= limit)).any(1)
            if wrong.any():
                name = lists.describe(group.indices[int(wrong.int().argmax())])
                raise InputError(f"{name} has an unknown type; use whole numbers 0 to {limit - 1}")
        lists.check_finite()
        return lists

    def fitted(self, data: Patches, seed: int = 0) -> Self:
        largest = [int(lists[..., 2].max()) for lists in data.batches() if lists.numel()]
        return replace(self, n_types=self.n_types or 1 + max(largest, default=0))

    def batches(
        self, data: Patches, copies: int, seed: int, device: torch.device
    ) -> Iterator[Batch]:
        one_hot = self.n_types * torch.eye(self.n_types, device=device)
        for group in data.groups:
            count = group.size[0]
            step = max(1, chunk_numbers(device) // (copies * max(1, count) * self.n_types))
            for start in range(0, len(group), step):
                lists = group.pixels[start : start + step][:, 0].to(device, torch.float64)
                # Far from zero, float32 would round neighbours together.
                origins = lists[..., :2].mean(1).nan_to_num()
                xy = (lists[..., :2] - origins[:, None]).float().repeat_interleave(copies, 0)
                types = lists[..., 2].long().repeat_interleave(copies, 0).flatten()
                rows = torch.arange(len(xy), device=device).repeat_interleave(count)
                points = Elements.of_points(rows, len(xy), xy.flatten(0, 1), one_hot[types])
                yield Batch(group.indices[start : start + step].tolist(), points, origins)


def read_images(data: Any, channels: int = 1) -> Patches:
    images = as_patches(data, Reader(channels))
    images.check_not_empty()
    return images


def _working_images(
    pixels: Tensor, size: tuple[int, int], device: torch.device
) -> tuple[Tensor, Tensor | bool]:
    """(n, 1, h, w) images to filter, and (n, h, w) where they show more than filled-in pixels."""
    pixels, holes = mended(pixels)
    images = resize(stretch_losslessly(upload(pixels, device), torch.float32)[0], size)
    return images, holes is None or mostly_known(holes.to(device), size)[:, 0]


def _measured(image: Tensor) -> tuple[float, float]:
    """Of a (1, H, W) image: its edges' extent, and how many are faint for each strong one."""
    shrink = max(1, max(image.shape) / 256)
    height, width = (max(1, round(side / shrink)) for side in image.shape[1:])
    pixels, known = _working_images(image[None], (height, width), image.device)
    strength, angle = edges.gradient(pixels)
    most = float((strength := strength * known).max())
    if not len(strong := (strength[0] > max(1e-3, 0.25 * most)).nonzero().float()):
        return 0, 0
    ridges = edges.ridges(strength, angle)
    faint = float((ridges > 0.2 * most).sum() / (ridges > 0.5 * most).sum().clamp(min=1)) - 1
    return shrink * math.sqrt(strong.var(0, correction=0).sum()), faint
