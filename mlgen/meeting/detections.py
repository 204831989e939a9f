"""A template model's detections as the primitives of compositions."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch

from mlgen.compositions.primitives.elements import Elements
from mlgen.compositions.primitives.sources import Batch, Primitives, read_images
from mlgen.core.errors import InputError
from mlgen.core.images.patches import Patches
from mlgen.templates.models.mixture import TemplateMixture
from mlgen.templates.scanning.layers import as_image
from mlgen.templates.scanning.scan import Scan

# Neighbouring parts overlap more than two boxes on one object may.
SCAN = Scan(min_scale=1, max_scale=1, rotations=(0,), overlap=0.4, mirror=False)
DOUBT = 0.1  # the share of a detection's evidence that is spread over all templates
BATCH = 64


@dataclass(frozen=True, eq=False)
class TemplateDetections(Primitives):
    """A point wherever a template matches at its own scale; its type is the template's number.

    Args:
        threshold: the least correlation.
    """

    name: ClassVar[str] = "templates"
    model: TemplateMixture = field(repr=False)
    threshold: float = 0.5

    def __post_init__(self) -> None:
        if not isinstance(self.model, TemplateMixture):
            raise InputError("`TemplateDetections(model)` must be a mixture, and not a PCA model")
        if not 0 < self.threshold < 1:
            raise InputError(f"`threshold={self.threshold}`: give a correlation in (0, 1)")

    @property
    def n_types(self) -> int:  # type: ignore[override]
        return len(self.model.templates)

    @property
    def channels(self) -> int:  # type: ignore[override]
        return self.model.channels

    def read(self, data: Any) -> Patches:
        return read_images(data, self.channels)

    def batches(
        self, data: Patches, copies: int, seed: int, device: torch.device
    ) -> Iterator[Batch]:
        scanner, images = self.model.scanner(device), data.unstacked()
        evidence = (1 - DOUBT) * self.n_types * torch.eye(self.n_types, device=device) + DOUBT
        for start in range(0, len(images), BATCH):
            indices, parts = list(range(start, min(start + BATCH, len(images)))), []
            for index in indices:
                image = as_image(images[index], data.describe(index), self.channels)
                found = scanner.detect(image, SCAN, -torch.inf)[0]
                found = found[found.correlation >= self.threshold]
                xy = torch.stack([found.x, found.y], 1).to(device, torch.float32).repeat(copies, 1)
                rows = torch.arange(copies, device=device).repeat_interleave(len(found))
                types = found.template.to(device).repeat(copies)
                parts.append(Elements.of_points(rows, copies, xy, evidence[types]))
            origins = torch.zeros(len(indices), 2, dtype=torch.float64, device=device)
            yield Batch(indices, Elements.join(parts), origins)
