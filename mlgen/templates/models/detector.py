"""The preset of the mixture that is made for scanning."""

import json
import math
from collections.abc import Sequence
from typing import Any, Self

from torch import nn

from mlgen.core.configured import SETTINGS_KEY, settings_from
from mlgen.core.errors import InputError
from mlgen.core.images.patches import Patches, Size
from mlgen.templates.backgrounds.photographic import Clutter
from mlgen.templates.backgrounds.simple import MAX_MOMENT_NUMBERS, Background
from mlgen.templates.front_ends.extractor import Extractor
from mlgen.templates.front_ends.gradients import CELL, Gradients
from mlgen.templates.front_ends.projection import Projection
from mlgen.templates.front_ends.resizing import Resize
from mlgen.templates.models.mixture import TemplateMixture
from mlgen.templates.poses.table import Poses
from mlgen.templates.scanning.head import BoxHead

N_TEMPLATES = 4
# Crops are brought to about this many pixels, or to more for cells that are larger than 3.
WORKING_PIXELS = 1200
MOST_ASPECTS = 1.4  # between the shapes of classes whose crops can be resized alike


class Detector(TemplateMixture):
    """A mixture that is made for ``detect``. ``fit`` chooses its size, poses and threshold.

    Until then it has the plain shape that ``EM`` trains: crops of about 1,200 pixels, and
    templates that may shift by one cell.

    Args:
        n_templates: the most for each class and pose. ``fit`` takes one for every 25 examples.
        size: the crops' usual (height, width). ``fit`` measures it.
        one_sided: as for ``TemplateMixture``.
        channels: left out, those of the examples.
        front_end: left out, ``ColourGradients``; in the plain shape, ``Gradients``.

    Attributes:
        head: the templates' classes and poses and their box regression, once it is fitted.
    """

    default_shrinkage, calibrates = 0.7, True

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
        self.asked: dict[str, Any] = {
            "n_templates": n_templates,
            "channels": channels,
            "own": front_end is not None,
        }
        front_end = Gradients(channels or 1) if front_end is None else front_end
        extractor = Extractor.probed(front_end, None, channels)
        zoom = math.sqrt(WORKING_PIXELS / math.prod(size)) / min(extractor.stride, CELL)
        cells, poses = [max(4, round(side * zoom)) for side in size], Poses(shifts=True, overhang=1)
        resize = Resize(extractor.pixels(cells))
        super().__init__(n_templates, cells, poses, channels, front_end, False, one_sided, resize)
        self.crop_size = self.patch_size = self.box_size = (size[0], size[1])
        self.head: BoxHead | None = None
        if extractor.whitens and self.templates[0].numel() <= MAX_MOMENT_NUMBERS:
            self.default_schedule = "exact"

    @classmethod
    def learned(
        cls,
        size: Size,
        channels: int,
        front_end: nn.Module | None,
        projection: Projection,
        head: BoxHead,
        margin: int,
    ) -> Self:
        """With windows of ``size`` cells, of which ``margin`` at each edge are a box's context."""
        stride, model = front_end.stride * projection.gather, cls.__new__(cls)  # type: ignore[union-attr,operator]
        resize = Resize([stride * (side - 2 * margin) for side in size])  # type: ignore[misc]
        poses, count = Poses(shifts=True, overhang=margin + 1), len(head.classes)
        TemplateMixture.__init__(
            model, count, size, poses, channels, front_end, False, True, resize, projection
        )
        model.head, model.crop_size = head.to(model.templates.device), model.patch_size
        model.asked = {"n_templates": N_TEMPLATES, "channels": channels, "own": True}
        return model

    def become_(self, other: "Detector") -> None:
        """Take another's shape and parameters, on this one's device."""
        asked, metadata = self.asked, self.metadata
        self.__dict__ = vars(other.to(self.templates.device))
        self.asked, self.metadata = asked, metadata

    def default_background(self) -> Background:
        return Clutter()

    @property
    def labels(self) -> list[str]:
        return self.head.labels if self.head else super().labels

    def captions(self) -> list[str]:
        if self.head is None:
            return super().captions()
        rows = zip(
            super().captions(), self.head.classes.tolist(), self.head.turns.tolist(), strict=True
        )
        return [
            f"{own}\n{self.labels[k][:10]} {angle:.0f}°{' flip' * int(flip)}"
            for own, k, (angle, flip) in rows
        ]

    def maps_of(self, patches: Patches) -> Patches:
        aspects = self.head.shapes[:, 2] / self.head.shapes[:, 3] if self.head else None
        if (
            len(self.labels) > 1
            and aspects is not None
            and aspects.max() > MOST_ASPECTS * aspects.min()
        ):
            raise InputError(
                "this detector's classes differ in shape, so it cannot score crops; use detect"
            )
        return super().maps_of(patches)

    def get_config(self) -> dict[str, Any]:
        learned = None
        if self.head and self.projection:
            learned = {"head": self.head.arguments, "projection": self.projection.arguments}
        return super().get_config() | {
            "crop_size": self.crop_size,
            "asked": self.asked,
            "learned": learned,
        }

    def configure_(self, config: dict[str, Any]) -> None:
        super().configure_(config)
        self.crop_size, self.asked = tuple(config["crop_size"]), config.get("asked", self.asked)

    @classmethod
    def _shaped_by(cls, config: dict[str, Any], front_end: nn.Module | None) -> Self:
        if saved := config.get("learned"):
            parts = Projection(*saved["projection"]), BoxHead(*saved["head"])
            margin = config["poses"]["overhang"] - 1
            return cls.learned(config["size"], config["channels"], front_end, *parts, margin)
        plain = {key: config[key] for key in ("n_templates", "one_sided", "channels")}
        return cls(**plain, size=config["crop_size"], front_end=front_end)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """A fit has chosen the saved one's shape, which the user cannot know beforehand."""
        config = (
            settings_from(state[prefix + SETTINGS_KEY]) if prefix + SETTINGS_KEY in state else {}
        )
        if (saved := config.get("learned")) and saved != json.loads(
            json.dumps(self.get_config()["learned"])
        ):
            self.become_(self.from_config(config, self.front_end if self.asked["own"] else None))
        super()._load_from_state_dict(state, prefix, *rest)
