"""What a mixture holds: its parts, its parameters, and their plain values for a checkpoint."""

import copy
from collections.abc import Sequence
from dataclasses import asdict, fields
from typing import Any, Self

import torch
from torch import Tensor, nn

from mlgen.core.errors import InputError, check_range
from mlgen.core.images.patches import Size
from mlgen.templates.front_ends.colour_gradients import ColourGradients
from mlgen.templates.front_ends.extractor import Extractor
from mlgen.templates.front_ends.gradients import Gradients
from mlgen.templates.front_ends.pretrained import Pretrained
from mlgen.templates.front_ends.projection import Projection
from mlgen.templates.front_ends.resizing import Downsample, Resize
from mlgen.templates.models.template_model import TemplateModel
from mlgen.templates.models.upgrades import upgrade_tensors, upgraded_config
from mlgen.templates.poses.table import Poses
from mlgen.templates.poses.warps import Warps
from mlgen.templates.scanning.calibration import Calibration
from mlgen.templates.scoring.parameters import Parameters

# Those that a checkpoint can name.
FRONT_ENDS: dict[str, Any] = {kind.name: kind for kind in (Gradients, ColourGradients, Pretrained)}
RESIZES = {kind.name: kind for kind in (Resize, Downsample)}
OWN = "own"


class StoredMixture(TemplateModel):
    """``TemplateMixture`` describes the arguments.

    Attributes:
        weights: (M,) mixing probabilities.
        rates: (M,) how sharply each component expects correlations near 1.
        sigmas: (M,) the deviation of each template's correlation with the background.
        scale_priors, rotation_priors: (M, scales) and (M, rotations) probabilities.
        mirror_priors: (M, 2), or None without ``Poses(mirror=True)``.
        null: the variance component, or None. ``weights`` share what its own weight leaves.
        means: with a front end, (M, C, H, W) the mean of each template's aligned training patches.
        patch_size: of the smallest training patch; without shifts, the one size that is scored.
        box_size: what a template covers at scale 1, in the pixels that the crops were saved with.
        calibration: what ``detect`` needs to choose a threshold, or None.
        held_out: some training patches' log ratios, each without its own part in the templates.
        fitted: what tells whether the templates have changed since they were fitted.
    """

    weights: Tensor
    rates: Tensor
    sigmas: Tensor
    scale_priors: Tensor
    rotation_priors: Tensor
    null: Tensor | None
    means: Tensor | None

    def __init__(
        self,
        n_templates: int,
        size: Sequence[int],
        poses: Poses | None = None,
        channels: int | None = None,
        front_end: nn.Module | None = None,
        variance: bool = False,
        one_sided: bool = True,
        resize: Resize | None = None,
        projection: Projection | None = None,
    ) -> None:
        if isinstance(front_end, Resize):
            front_end, resize = None, front_end
        if variance and (front_end, resize) != (None, None):
            raise InputError("`variance` does not work with a `front_end` or a `resolution`")
        check_range("channels", channels, 1)
        extractor = Extractor.probed(front_end, resize, channels, projection)
        depth = len(extractor.probe())
        super().__init__(n_templates, size, extractor.channels, depth, one_sided)
        self.front_end, self.resize, self.poses = front_end, resize, poses or Poses()
        self.projection = projection
        self.warps = Warps.build(self.size, self.poses)
        self.warps.check(n_templates * depth)
        extractor.check_warps(self.poses.warps)
        window = extractor.pixels(self.size)
        self.patch_size: Size = resize.resolution if resize else window
        self.box_size: tuple[float, float] = window
        self.calibration: Calibration | None = None
        self.held_out: list[float] = []
        self.fitted: dict[str, Any] | None = None

        initial = vars(Parameters.initial(self.templates.detach(), self.poses))
        means = None if extractor.is_linear else torch.zeros(n_templates, self.channels, *window)
        initial = initial | {"null": torch.tensor([0.5, 1, 0, 1]) if variance else None}
        for name, value in list(initial.items())[1:]:  # all but the templates
            self.register_buffer(name, value)
        self.register_buffer("means", means)
        if not extractor.is_linear:
            self.to(extractor.like.device, extractor.like.dtype)

    @property
    def extractor(self) -> Extractor:
        return Extractor(
            self.front_end, self.resize, self.channels, self.templates.new_empty(0), self.projection
        )

    def train(self, mode: bool = True) -> Self:
        """The front end stays in eval mode, as a patch's score must not depend on its batch."""
        super().train(mode).extractor.eval()
        return self

    def get_parameters(self) -> Parameters:
        return Parameters(*(getattr(self, field.name) for field in fields(Parameters)))

    @torch.no_grad()
    def set_parameters(self, parameters: Parameters) -> None:
        for name, value in parameters.as_dict().items():
            getattr(self, name).copy_(value)

    def get_config(self) -> dict[str, Any]:
        kind, resize = type(self.front_end), self.resize
        name = next((name for name, known in FRONT_ENDS.items() if kind is known), OWN)
        arguments = getattr(self.front_end, "arguments", {}) if name != OWN else {}
        return super().get_config() | {
            "poses": asdict(self.poses),
            "front_end": None
            if self.front_end is None
            else {"name": name, "class": kind.__name__, "arguments": arguments},
            "resize": resize and {"name": resize.name, "resolution": resize.resolution},
            "variance": self.null is not None,
            "patch_size": self.patch_size,
            "box_size": tuple(map(float, self.box_size)),
            "calibration": self.calibration and vars(self.calibration),
            "held_out": self.held_out,
            "fitted": self.fitted,
        }

    def configure_(self, config: dict[str, Any]) -> None:
        super().configure_(config := upgraded_config(config))
        # Templates that were learned on pixels may be put behind any front end.
        if config["front_end"] is not None and self.front_end is None:
            name = config["front_end"].get("class", config["front_end"]["name"])
            raise InputError(f"the saved model's front end is {name}; give this one the same")
        self.resize = _resize_from(config) or self.resize
        if (poses := Poses(**config["poses"])) != self.poses:
            self.poses, self.warps = poses, Warps.build(self.size, poses)
        self.patch_size, self.box_size = tuple(config["patch_size"]), tuple(config["box_size"])
        if (saved := config["calibration"]) is not None:
            saved = Calibration(
                **saved | {"scores": torch.as_tensor(saved["scores"], device="cpu")}
            )
        self.calibration = saved
        self.held_out, self.fitted = config.get("held_out", []), config.get("fitted")

    @classmethod
    def from_config(cls, config: dict[str, Any], front_end: nn.Module | None = None) -> Self:
        if front_end is None and (saved := config["front_end"]) is not None:
            front_end = FRONT_ENDS[saved["name"]](config["channels"], **_arguments(saved))
        model = cls._shaped_by(config, front_end)
        model.configure_(config)
        return model

    def untrained(self, n_templates: int) -> Self:
        """A new model with this one's settings."""
        config = self.get_config() | {"n_templates": n_templates}
        return self._shaped_by(config, copy.deepcopy(self.front_end))

    @classmethod
    def _shaped_by(cls, config: dict[str, Any], front_end: nn.Module | None) -> Self:
        plain = {k: config[k] for k in ("n_templates", "size", "channels", "variance", "one_sided")}
        poses, resize = Poses(**config["poses"]), _resize_from(config)
        return cls(**plain, poses=poses, front_end=front_end, resize=resize)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        upgrade_tensors(state, prefix)
        super()._load_from_state_dict(state, prefix, *rest)


def _resize_from(config: dict[str, Any]) -> Resize | None:
    return RESIZES[saved["name"]](saved["resolution"]) if (saved := config["resize"]) else None


def _arguments(saved: dict[str, Any]) -> dict[str, Any]:
    """Loading takes a backbone's weights from the checkpoint alone, whatever the file says."""
    arguments = saved.get("arguments", {})
    return arguments and arguments | {"weights": False}
