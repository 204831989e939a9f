"""The preset of the mixture that is made for scanning."""

import math
from collections.abc import Sequence
from typing import Any, Self

from torch import nn

from mlgen.core.errors import InputError
from mlgen.templates.backgrounds.photographic import Clutter
from mlgen.templates.backgrounds.simple import MAX_MOMENT_NUMBERS
from mlgen.templates.front_ends.extractor import Extractor
from mlgen.templates.front_ends.gradients import CELL, Gradients
from mlgen.templates.front_ends.resizing import Resize
from mlgen.templates.models.mixture import TemplateMixture
from mlgen.templates.poses.table import Poses

N_TEMPLATES = 4
# Crops are brought to about this many pixels, or to more for cells that are larger than 3.
WORKING_PIXELS = 1200


class Detector(TemplateMixture):
    """A mixture that is made for ``detect``. ``fit`` also calibrates it.

    Crops of any size are resized to about 1,200 pixels, and templates may shift by one cell.

    Args:
        size: the crops' usual (height, width), which sets the shape of the boxes.
        one_sided, channels: as for ``TemplateMixture``.
        front_end: left out, ``Gradients``.
    """

    default_background, default_shrinkage, calibrates = Clutter, 0.7, True

    def __init__(
        self,
        n_templates: int = N_TEMPLATES,
        size: Sequence[int] = (30, 40),
        one_sided: bool = True,
        channels: int | None = None,
        front_end: nn.Module | None = None,
    ) -> None:
        if len(size) != 2 or min(size) < 2 or max(size) > 10 * min(size):
            raise InputError(
                f"`size={list(size)}`: a detector's crops are [height,width], each 2 or more "
                "and at most 10 times the other"
            )
        front_end = Gradients(channels or 1) if front_end is None else front_end
        extractor = Extractor.probed(front_end, None, channels)
        zoom = math.sqrt(WORKING_PIXELS / math.prod(size)) / min(extractor.stride, CELL)
        cells, poses = [max(4, round(side * zoom)) for side in size], Poses(shifts=True, overhang=1)
        resize = Resize(extractor.pixels(cells))
        super().__init__(n_templates, cells, poses, channels, front_end, False, one_sided, resize)
        self.crop_size = self.patch_size = self.box_size = (size[0], size[1])
        if extractor.whitens and self.templates[0].numel() <= MAX_MOMENT_NUMBERS:
            self.default_schedule = "exact"

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"crop_size": self.crop_size}

    def configure_(self, config: dict[str, Any]) -> None:
        super().configure_(config)
        self.crop_size = tuple(config["crop_size"])

    @classmethod
    def _shaped_by(cls, config: dict[str, Any], front_end: nn.Module | None) -> Self:
        plain = {key: config[key] for key in ("n_templates", "one_sided", "channels")}
        return cls(**plain, size=config["crop_size"], front_end=front_end)
