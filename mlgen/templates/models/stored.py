"""What a mixture holds: its parts, its parameters, and their plain values for a checkpoint."""

import copy
import math
from collections.abc import Sequence
from dataclasses import asdict, fields
from typing import Any, Self

import torch
from torch import Tensor, nn

from mlgen.core.errors import InputError, check_range
from mlgen.core.images.patches import Size, format_size
from mlgen.templates.front_ends.colour_gradients import ColourGradients
from mlgen.templates.front_ends.embedding import Embedding
from mlgen.templates.front_ends.extractor import Extractor
from mlgen.templates.front_ends.gradients import Gradients
from mlgen.templates.front_ends.pretrained import Pretrained
from mlgen.templates.front_ends.projection import Projection
from mlgen.templates.front_ends.resizing import Downsample, Resize
from mlgen.templates.models.template_model import TemplateModel
from mlgen.templates.models.upgrades import upgrade_tensors, upgraded_config
from mlgen.templates.poses.circle import angles_for, band_of
from mlgen.templates.poses.table import Poses
from mlgen.templates.poses.warps import Warps
from mlgen.templates.scanning.calibration import Calibration
from mlgen.templates.scoring.parameters import Parameters
from mlgen.templates.sphere import standardize

# Those that a checkpoint can name.
FRONT_ENDS: dict[str, Any] = {kind.name: kind for kind in (Gradients, ColourGradients, Pretrained)}
RESIZES = {kind.name: kind for kind in (Resize, Downsample)}
OWN = "own"
MAX_RANK, PICTURED_DIRECTIONS = 64, 8
CIRCLE_SIDES = (8, 128)
MOST_VIEWS = 32  # angles, where each costs a pass through the front end


class StoredMixture(TemplateModel):
    """``TemplateMixture`` describes the arguments.

    Attributes:
        weights: (M,) mixing probabilities.
        rates: (M,) how sharply each component expects correlations near 1.
        sigmas: (M,) the deviation of each template's correlation with the background.
        scale_priors, rotation_priors: (M, scales) and (M, rotations) probabilities.
        mirror_priors: (M, 2), or None without ``Poses(mirror=True)``.
        directions: at a rank above 1, the (M, R - 1, C, h, w) parameter of further directions.
        direction_sigmas, spreads: (M, R - 1) their deviations under the background, and how many
            times wider those are under their component.
        direction_means: with a front end, how the pixels change along the first few of them.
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
    directions: nn.Parameter | None
    direction_sigmas: Tensor | None
    spreads: Tensor | None
    direction_means: Tensor | None
    embedding: Embedding | None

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
        rank: int = 1,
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
        self.register_module("embedding", None)
        self._set_poses(self.poses)
        self._check_shape(rank, variance)
        if not self.is_viewed:
            extractor.check_warps(self.poses.warps)
        window = extractor.pixels(self.size)
        self.patch_size: Size = resize.resolution if resize else window
        self.box_size: tuple[float, float] = window
        self.calibration: Calibration | None = None
        self.held_out: list[float] = []
        self.fitted: dict[str, Any] | None = None

        bases = self.templates.detach()[:, None]
        if rank > 1:
            bases = torch.cat(
                [bases, standardize(torch.randn(n_templates, rank - 1, *bases.shape[2:]))], 1
            )
        initial = vars(Parameters.initial(bases, self.poses)).copy()
        rest = initial.pop("directions")
        self.register_parameter("directions", None if rest is None else nn.Parameter(rest.clone()))
        means = None if extractor.is_linear else torch.zeros(n_templates, self.channels, *window)
        initial = initial | {"null": torch.tensor([0.5, 1, 0, 1]) if variance else None}
        for name, value in list(initial.items())[1:]:  # all but the templates
            self.register_buffer(name, value)
        self.register_buffer("means", means)
        shown = min(rank, PICTURED_DIRECTIONS) - 1
        more = means[:, None].repeat(1, shown, 1, 1, 1) if means is not None and shown else None
        self.register_buffer("direction_means", more)
        if not extractor.is_linear:
            self.to(extractor.like.device, extractor.like.dtype)

    @property
    def rank(self) -> int:
        return 1 if self.directions is None else 1 + self.directions.shape[1]

    @property
    def is_viewed(self) -> bool:
        """Whether patches are warped before the front end, in place of templates after it."""
        return self.poses.circle and self.front_end is not None

    def _set_poses(self, poses: Poses) -> None:
        """``warps`` are those that are left to the templates."""
        self.poses, side = poses, min(self.extractor.pixels(self.size))
        if self.is_viewed:
            self.poses, poses = poses.with_angles(min(MOST_VIEWS, 4 * math.ceil(side / 4))), Poses()
        elif poses.circle:
            self.poses = poses.with_angles(angles_for(band_of(side)))
            poses = Poses(poses.scales, mirror=poses.mirror)
        self.warps = Warps.build(self.size, poses)

    def _check_shape(self, rank: int, variance: bool) -> None:
        count, depth = self.templates.shape[:2]
        check_range("rank", rank, 1, max(1, min(MAX_RANK, self.templates[0].numel() // 4)))
        self.warps.check(count * depth * rank)
        if rank > 1 and self.poses.overhang:
            raise InputError("a `rank` above 1 cannot reach past a patch's edge; give `overhang=0`")
        if variance and (rank > 1 or self.poses.circle):
            raise InputError("`variance` does not work with a `rank` above 1, or with `circle`")
        least, most = (4, math.inf) if self.is_viewed else CIRCLE_SIDES
        fits = least <= self.size[0] * min(1, *self.poses.scales) and self.size[0] <= most
        if self.poses.circle and not (self.size[0] == self.size[1] and fits):
            raise InputError(
                f"`circle` takes square templates of {least} to {most} cells, and "
                f"not {format_size(self.size)}; set `size`, or shrink the patches with `resolution`"
            )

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
            "rank": self.rank,
            "projection": self.projection and self.projection.arguments,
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
            self._set_poses(poses)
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
        return cls(**cls._settings_of(config), front_end=front_end)

    @classmethod
    def _settings_of(cls, config: dict[str, Any]) -> dict[str, Any]:
        plain = {k: config[k] for k in ("n_templates", "size", "channels", "variance", "one_sided")}
        parts: dict[str, Any] = {"poses": Poses(**config["poses"]), "resize": _resize_from(config)}
        parts["projection"] = Projection(*own) if (own := config.get("projection")) else None
        return plain | parts | {"rank": config.get("rank", 1)}

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        upgrade_tensors(state, prefix)
        super()._load_from_state_dict(state, prefix, *rest)


def _resize_from(config: dict[str, Any]) -> Resize | None:
    return RESIZES[saved["name"]](saved["resolution"]) if (saved := config["resize"]) else None


def _arguments(saved: dict[str, Any]) -> dict[str, Any]:
    """Loading takes a backbone's weights from the checkpoint alone, whatever the file says."""
    arguments = saved.get("arguments", {})
    return arguments and arguments | {"weights": False}
