"""Part types that a template mixture learns over a front end."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from mlgen.compositions.primitives.elements import Elements
from mlgen.compositions.primitives.sources import MAX_TYPES, Batch, Primitives, read_images
from mlgen.core.errors import InputError, check_range
from mlgen.core.images.outliers import mended
from mlgen.core.images.patches import Patches, Size, format_size
from mlgen.core.images.ranges import stretch
from mlgen.core.images.resizing import resize
from mlgen.core.images.storage import batches
from mlgen.core.seeds import seeded
from mlgen.templates.backgrounds.simple import IID
from mlgen.templates.fitting.fit import fit
from mlgen.templates.front_ends.colour_gradients import ColourGradients
from mlgen.templates.front_ends.extractor import Extractor
from mlgen.templates.front_ends.projection import Projection
from mlgen.templates.models.mixture import TemplateMixture
from mlgen.templates.sphere import standardize

CELLS = 14  # along the side of a square image of the usual size
PART = (2, 2)  # cells
LEARNED_IMAGES, LEARNED_WINDOWS, ITERATIONS = 300, 8000, 8
SHARPNESS = 12.0  # from a correlation to log evidence. Under a likelihood ratio one type takes all
DOUBT = 0.02  # the share of a point's evidence that is spread over all types
FLAT = 0.1  # of the usual length of a window's features, below which it is no point
PIXELS_AT_ONCE, MAX_PIXELS = 2**19, 2**24


@dataclass(frozen=True, eq=False)
class FeatureParts(Primitives):
    """A point between each 2x2 cells of a front end, with evidence for every part type.

    Args:
        front_end: left out, gradients and colour.
        n_types: how many part types the mixture learns.
        spacing: the input's pixels for each cell. Left out, an image is about 14 cells across.
        model, centre, floor: what ``compose`` learns: the mixture, the mean cell, which is taken
            from every cell, and the least length of a point's window.
    """

    name: ClassVar[str] = "features"
    channels = 3
    front_end: nn.Module | None = field(default=None, repr=False)
    n_types: int = 96
    spacing: float | None = None
    model: Any = field(default=None, repr=False)
    centre: list[float] = field(default_factory=list, repr=False)
    floor: float = 0.0

    def __post_init__(self) -> None:
        check_range("n_types", self.n_types, 2, MAX_TYPES)
        check_range("spacing", self.spacing, 1)

    @property
    def fills_frame(self) -> bool:
        return True

    def read(self, data: Any) -> Patches:
        images = read_images(data, self.channels)
        for group in images.groups if self.model else ():
            if math.prod(self._working(self.model.extractor, group.size)) > MAX_PIXELS:
                raise InputError(
                    f"{images.name(group)} is {format_size(group.size)}, too large for parts "
                    f"{self.spacing:.3g} pixels apart; crop it, "
                    "or shrink it with `read_patches(size)`"
                )
        return images

    @torch.no_grad()
    def fitted(self, data: Patches, seed: int = 0) -> Self:
        if self.model is not None or not len(data):
            return self
        front_end = copy.deepcopy(self.front_end) or ColourGradients(self.channels)
        side = float(data.sizes().prod(1).double().sqrt().median())
        own = replace(self, front_end=None, spacing=self.spacing or max(1, side / CELLS))
        raw, generator = Extractor.probed(front_end, None, self.channels), seeded(seed)
        windows = own._sample(raw, data.some(LEARNED_IMAGES), generator)
        if len(windows) < 2 * self.n_types:
            raise InputError(
                f"the images have too few places for `n_types={self.n_types}`; lower it"
            )
        # Each stage of a network gets an equal say, or colour would outweigh what a part is.
        projection = Projection.fitted(windows, windows, getattr(front_end, "stages", ()), 1)
        centre = (windows := projection(windows)).mean((0, 2, 3))
        lengths = (windows := windows - centre[:, None, None]).flatten(1).norm(dim=1)
        floor = FLAT * float(lengths.mean()) + 1e-6
        if len(windows := windows[lengths > floor]) < 2 * self.n_types:
            raise InputError("the images are too blank to learn parts from; check them")
        with torch.random.fork_rng(devices=[]):
            on_maps = TemplateMixture(self.n_types, PART, channels=len(centre))
            model = TemplateMixture(
                self.n_types,
                PART,
                None,
                self.channels,
                front_end,
                projection=projection.to(raw.like),
            )
        start = windows[torch.randperm(len(windows), generator=generator)[: self.n_types]]
        options: Any = {"start": start, "max_iter": ITERATIONS, "schedule": "iid", "device": "cpu"}
        fit(on_maps, Patches.of_stack(windows), IID(), kernel="torch", **options)
        model.set_parameters(on_maps.get_parameters())
        return replace(own, model=model, centre=centre.tolist(), floor=floor)

    def get_settings(self) -> dict[str, Any]:
        return super().get_settings() | {"centre": self.centre}

    def batches(
        self, data: Patches, copies: int, seed: int, device: torch.device
    ) -> Iterator[Batch]:
        model = (
            self.model
            if self.model.templates.device == device
            else copy.deepcopy(self.model).to(device)
        )
        templates = standardize(model.templates.detach().float()).flatten(1)
        centre = templates.new_tensor(self.centre)[:, None, None]
        for group in data.groups:
            step = self._at_once(model.extractor, group.size)
            for start, pixels in enumerate(batches(group.pixels, step)):
                windows = self._windows(model.extractor, pixels).float() - centre
                is_point = windows.flatten(3).norm(dim=3) > self.floor
                shares = (SHARPNESS * normalize(windows.flatten(3), dim=3) @ templates.T).softmax(3)
                evidence = (1 - DOUBT) * self.n_types * shares + DOUBT
                rows, y, x = is_point.repeat_interleave(copies, 0).nonzero().T
                cell = templates.new_tensor(group.size) / templates.new_tensor(
                    windows.shape[1:3]
                ).add(1)
                xy = torch.stack([(x + 1) * cell[1], (y + 1) * cell[0]], 1) - 0.5
                points = Elements.of_points(
                    rows, copies * len(pixels), xy, evidence[rows // copies, y, x]
                )
                origins = torch.zeros(len(pixels), 2, dtype=torch.float64, device=device)
                yield Batch(
                    group.indices[start * step : (start + 1) * step].tolist(), points, origins
                )

    def _sample(self, extractor: Extractor, images: Patches, generator: torch.Generator) -> Tensor:
        """(n, C, *PART) windows from all over these images."""
        parts = []
        for group in images.groups:
            for pixels in batches(group.pixels, self._at_once(extractor, group.size)):
                windows = self._windows(extractor, pixels).flatten(0, 2)
                count = math.ceil(LEARNED_WINDOWS * len(pixels) / len(images))
                chosen = torch.randperm(len(windows), generator=generator)[:count]
                parts.append(windows[chosen].float().cpu())
        return torch.cat(parts)

    def _working(self, extractor: Extractor, size: Sequence[int]) -> Size:
        return extractor.pixels([max(2, round(side / (self.spacing or 1))) for side in size])

    def _at_once(self, extractor: Extractor, size: Size) -> int:
        return max(1, PIXELS_AT_ONCE // math.prod(self._working(extractor, size)))

    def _windows(self, extractor: Extractor, pixels: Tensor) -> Tensor:
        """(n, Y, X, C, *PART)"""
        size = self._working(extractor, pixels.shape[2:])
        images = resize(stretch(mended(pixels)[0].double()).float(), size, dtype=torch.float32)
        maps = extractor.dense(images)
        return maps.unfold(2, PART[0], 1).unfold(3, PART[1], 1).permute(0, 2, 3, 1, 4, 5)
