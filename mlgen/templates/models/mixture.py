"""The template mixture as a torch module."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from mlgen.core.devices import refuse_mps
from mlgen.core.errors import InputError
from mlgen.core.guest import as_guest
from mlgen.core.images.forms import each_image
from mlgen.core.images.patches import Patches, PatchesLike, Size, format_size
from mlgen.core.memory import Memory
from mlgen.templates.backgrounds.interface import Background, Natural
from mlgen.templates.backgrounds.photographs import Photographs, as_photographs, bundled_photographs
from mlgen.templates.front_ends.extractor import Downsample, FrontEnd, Shape
from mlgen.templates.front_ends.gradients import OrientedGradients
from mlgen.templates.models.sampling import draw_backgrounds, draw_correlations, project, seeded
from mlgen.templates.models.template_model import TemplateModel, require_size
from mlgen.templates.poses.table import Poses
from mlgen.templates.poses.warps import Warps
from mlgen.templates.scanning.calibration import Calibration, calibrate
from mlgen.templates.scanning.detections import Detections, Scan
from mlgen.templates.scanning.layers import as_image
from mlgen.templates.scanning.scanner import Scanner
from mlgen.templates.scoring.chunks import Layout, Piece
from mlgen.templates.scoring.parameters import Parameters
from mlgen.templates.scoring.reducers import (
    Matches,
    Placements,
    Posterior,
    best_matches,
    cut_at,
    posterior,
)
from mlgen.templates.scoring.terms import Coefficients, chunk_terms, log_ratios
from mlgen.templates.scoring.variance import check_grey_levels
from mlgen.templates.sphere import standardize

MAX_POSED_NUMBERS = 2**25
FALSE_ALARMS = 0.5  # a megapixel
FRONT_ENDS = {kind.name: kind for kind in (FrontEnd, Downsample, OrientedGradients)}


class TemplateMixture(TemplateModel):
    """A mixture of correlation templates over poses, scored against a background model.

    Patches are a stack, one image, or a list, ``Dataset`` or ``DataLoader``; docs/input.md lists
    the forms. They may have any dtype, offset, gain and device; results are on the model's device.

    Args:
        n_templates: the number of components, M.
        size: the templates' (height, width).
        poses: the poses to mix over; left out, there is one.
        channels: C. A correlation is taken over all channels at once.
        front_end: what happens to a patch first, such as ``Downsample((10, 10))``.
        variance: add a component for patches without structure. Such a model is not blind to
            gain: it takes grey levels from 0 to 255.
        one_sided: False gives the paper's score, under which negatives can score high.

    Attributes:
        weights: (M,) mixing probabilities.
        rates: (M,) how sharply each component expects correlations near 1.
        sigmas: (M,) the deviation of each template's correlation with the background.
        scale_priors: (M, scales) probabilities.
        rotation_priors: (M, rotations) probabilities.
        null: the variance component, or None. ``weights`` share what its own weight leaves.
        patch_size: of the smallest training patch; without shifts, the one size that is scored.
        box_size: what a template covers at scale 1, in the pixels that the crops were saved with.
        calibration: what ``detect`` needs to choose a threshold, or None.
    """

    default_schedule: ClassVar[str] = "distinct"
    default_shrinkage: ClassVar[float] = 0.9
    calibrates: ClassVar[bool] = False  # whether ``fit`` does; it takes several seconds

    weights: Tensor
    rates: Tensor
    sigmas: Tensor
    scale_priors: Tensor
    rotation_priors: Tensor
    null: Tensor | None

    def __init__(
        self,
        n_templates: int,
        size: Sequence[int],
        poses: Poses | None = None,
        channels: int = 1,
        front_end: FrontEnd | None = None,
        variance: bool = False,
        one_sided: bool = True,
    ) -> None:
        super().__init__(n_templates, size, channels, one_sided)
        self.poses, self.front_end = poses or Poses(), front_end or FrontEnd()
        self.warps = Warps.build(self.size, self.poses)
        self._check_warps(n_templates * channels)
        if variance and self.front_end != FrontEnd():
            raise InputError("model.variance does not work with model.resolution; leave one out")
        self.patch_size: Size = self.front_end.output_size(self.size)
        self.box_size: tuple[float, float] = self.size
        self.calibration: Calibration | None = None

        for name, value in (
            Parameters.initial(self.templates.detach(), self.poses).as_dict().items()
        ):
            if name != "templates":
                self.register_buffer(name, value)
        self.register_buffer("null", torch.tensor([0.5, 1, 0, 1]) if variance else None)

    def _check_warps(self, planes: int) -> None:
        shortest = min(map(min, self.warps.boxes))
        if shortest < 2:
            raise InputError(
                f"poses.scales shrinks a template of {format_size(self.size)} below 2 pixels; "
                "use larger scales or a larger model.size"
            )
        if self.poses.overhang > shortest // 2:
            raise InputError(
                f"poses.overhang={self.poses.overhang} is more than half of a warped template "
                f"of {format_size(self.size)}; use at most {shortest // 2}"
            )
        if planes * math.prod(self.warps.support.shape) > MAX_POSED_NUMBERS:
            raise InputError(
                f"the warped templates would take more than {MAX_POSED_NUMBERS:,} numbers; "
                "lower model.n_templates or model.size, or use fewer poses"
            )

    @as_guest
    def forward(
        self, patches: PatchesLike, chunk_size: int | None = None, memory: Memory | None = None
    ) -> Tensor:
        """(N,) ``log p(y) / p0(y)``, differentiable in the patches and the templates."""
        patches = self.read(patches)
        if not len(patches):
            return self.templates.new_zeros(0)
        layout = self.layout(patches, chunk_size, memory)
        coefficients = Coefficients.of(self.get_parameters(), layout)

        @as_guest  # the backward pass may run it again
        def score(pieces: list[Piece]) -> Tensor:
            chunk = layout.chunk(pieces)
            return log_ratios(coefficients, chunk_terms(coefficients, chunk, layout), chunk)[0]

        def score_lightly(pieces: list[Piece]) -> Tensor:
            # Recomputing in the backward pass keeps one chunk's windows in memory, not all.
            return checkpoint(score, pieces, use_reentrant=False, preserve_rng_state=False)

        lightly = torch.is_grad_enabled() and not layout.can_keep(layout.working_bytes)
        return layout.patches.gather(map(score_lightly if lightly else score, layout.plan()))

    @as_guest
    @torch.no_grad()
    def posterior(
        self, patches: PatchesLike, chunk_size: int | None = None, memory: Memory | None = None
    ) -> Posterior:
        """The probability of every template and pose, with places in the front end's pixels."""
        layout = self.layout(self.read(patches), chunk_size, memory)
        return posterior(self.get_parameters(), layout)

    @as_guest
    @torch.no_grad()
    def match(
        self, patches: PatchesLike, chunk_size: int | None = None, memory: Memory | None = None
    ) -> Matches:
        """Each patch's log ratio, and its most probable template and pose."""
        patches = self.read(patches)
        best, seen = self._match(patches, chunk_size, memory)
        tall, wide = (patches.sizes().double() / seen.sizes()).to(best.x.device).T
        return replace(best, x=(best.x + 0.5) * wide - 0.5, y=(best.y + 0.5) * tall - 0.5)

    @as_guest
    def detect(
        self, images: PatchesLike, false_alarms: float = FALSE_ALARMS, **scan: Any
    ) -> list[Detections]:
        """Find the thing in whole images, in any form and of any sizes. NaN means missing.

        A model that is not calibrated is first calibrated on the bundled photographs.

        Args:
            false_alarms: how many boxes to expect in a megapixel of photographs that lack it.
            **scan: the fields of ``Scan``, such as ``min_scale`` and ``rotations``.
        """
        poses, scanner = Scan(**scan), self.scanner()
        threshold = self.threshold(false_alarms, poses)
        return [
            scanner.detect(as_image(image, f"image {index}"), poses, threshold)[0]
            for index, image in enumerate(each_image(images))
        ]

    def threshold(self, false_alarms: float = FALSE_ALARMS, scan: Scan | None = None) -> float:
        """The log ratio above which a scan gives ``false_alarms`` boxes a megapixel."""
        if not 0 < false_alarms < math.inf:
            raise InputError(f"false_alarms={false_alarms}: give a rate per megapixel, above 0")
        calibration = self.calibration or self.calibrate_()
        windows = 1e6 * self.scanner().windows_per_pixel(scan or Scan())
        return calibration.threshold(false_alarms / windows)

    @as_guest
    def calibrate_(
        self,
        photographs: PatchesLike | Photographs | None = None,
        device: torch.device | None = None,
    ) -> Calibration:
        """Count false alarms on photographs that lack the thing; left out, the bundled ones."""
        source = bundled_photographs() if photographs is None else as_photographs(photographs)
        self.calibration = calibrate(self.scanner(device), source)
        return self.calibration

    def scanner(self, device: torch.device | None = None) -> Scanner:
        if self.takes_channels != 1:
            raise InputError("only a model of grey patches can scan; score windows with it instead")
        refuse_mps(device := device or self.templates.device)
        return Scanner(self.get_parameters(), self.front_end, self.box_size, device)

    @as_guest
    def align(
        self, patches: PatchesLike, chunk_size: int | None = None, memory: Memory | None = None
    ) -> Tensor:
        """(N, C, h, w) the patches with their most probable poses undone, in their own units."""
        best, seen = self._match(self.read(patches), chunk_size, memory)
        where = Placements(*(v[:, None] for v in (best.scale, best.rotation, best.x, best.y)))
        return cut_at(seen, where, self.size)[:, 0].to(best.log_ratio.dtype)

    @as_guest
    @torch.no_grad()
    def sample(self, n: int, seed: int = 0) -> Tensor:
        """(n, C, H, W) standardized samples of what a template covers, upright and unscaled.

        They are exact under ``IID`` with no front end, and otherwise approximate.
        """
        generator, templates = seeded(seed), self.templates.cpu().double()
        patches = draw_backgrounds(
            self.background, n, self.background_shape(self.patch_size), generator
        )
        chosen, wanted = self.draw_features(n, generator)
        shrink = self.front_end.for_windows(self.size)
        moved = project(shrink(patches), templates[chosen, None], wanted[:, None])
        samples = shrink.lift(patches, moved)
        if self.null is not None:  # standardized, its samples are the background's
            is_null = torch.rand(n, 1, 1, 1, generator=generator) < self.null[0].cpu()
            samples = patches.where(is_null, samples)
        return standardize(samples).to(self.templates)

    def draw_features(self, n: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """(n,) templates by their weights, and a correlation for each, on the CPU."""
        chosen = torch.multinomial(self.weights.cpu().double(), n, True, generator=generator)
        return chosen, draw_correlations(self.rates.cpu()[chosen], generator)

    def background_shape(self, patch_size: Size) -> Shape:
        """Of the background patches that go with training patches of this size."""
        return self.front_end.background_shape((self.templates.shape[1], *self.size), patch_size)

    @property
    def takes_channels(self) -> int:
        return self.background_shape(self.patch_size)[0]

    def prepare(self, patches: Patches) -> Patches:
        """The patches as the templates see them."""
        if not len(patches):
            raise InputError("there are no patches; pass at least one")
        if self.null is not None:
            check_grey_levels(patches)
        return self.front_end.apply(patches)

    @staticmethod
    def default_background() -> Background:
        return Natural()

    def describe_(self, patches: Patches) -> None:
        """Keep whatever the model shows of its training patches, once it is fitted to them."""

    def get_parameters(self) -> Parameters:
        return Parameters(
            self.templates,
            self.weights,
            self.rates,
            self.sigmas,
            self.scale_priors,
            self.rotation_priors,
            self.null,
        )

    @torch.no_grad()
    def set_parameters(self, parameters: Parameters) -> None:
        for name, value in parameters.as_dict().items():
            getattr(self, name).copy_(value)

    def get_config(self) -> dict[str, Any]:
        kind = type(self.front_end)
        is_own = kind in FRONT_ENDS.values()
        return super().get_config() | {
            "poses": asdict(self.poses),
            "front_end": self.front_end.as_dict() if is_own else {"name": kind.__qualname__},
            "variance": self.null is not None,
            "patch_size": self.patch_size,
            "box_size": tuple(map(float, self.box_size)),
            "calibration": self.calibration and vars(self.calibration),
        }

    def configure_(self, config: dict[str, Any]) -> None:
        super().configure_(config)
        # Templates that were learned on pixels may be put behind any front end.
        if config["front_end"]["name"] not in (FrontEnd.name, type(self.front_end).__qualname__):
            self.front_end = front_end_from(config["front_end"])
        if (poses := Poses(**config["poses"])) != self.poses:
            self.poses, self.warps = poses, Warps.build(self.size, poses)
        self.patch_size, self.box_size = tuple(config["patch_size"]), tuple(config["box_size"])
        if (saved := config["calibration"]) is not None:
            saved = Calibration(torch.as_tensor(saved["scores"], device="cpu"), saved["windows"])
        self.calibration = saved

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        model = cls.shaped_by(config, FrontEnd())
        model.configure_(config)
        return model

    def untrained(self, n_templates: int) -> Self:
        """A new model with this one's settings."""
        return self.shaped_by(self.get_config() | {"n_templates": n_templates}, self.front_end)

    @classmethod
    def shaped_by(cls, config: dict[str, Any], front_end: FrontEnd) -> Self:
        return cls(
            config["n_templates"],
            config["size"],
            Poses(**config["poses"]),
            config["channels"],
            front_end,
            config["variance"],
            config["one_sided"],
        )

    @torch.no_grad()
    def _match(
        self, patches: Patches, chunk_size: int | None, memory: Memory | None
    ) -> tuple[Matches, Patches]:
        layout = self.layout(patches, chunk_size, memory)
        best = best_matches(self.get_parameters(), layout)
        return best, layout.patches

    def layout(
        self, patches: Patches, chunk_size: int | None = None, memory: Memory | None = None
    ) -> Layout:
        patches, (count, channels) = self.prepare(patches), self.templates.shape[:2]
        if not self.poses.shifts:
            require_size(patches, self.front_end.output_size(self.patch_size), channels)
        device, dtype = self.templates.device, self.templates.dtype
        return Layout(
            patches, self.warps, count, channels, device, dtype, chunk_size, memory, self.one_sided
        )


def front_end_from(saved: dict[str, Any]) -> FrontEnd:
    if saved["name"] not in FRONT_ENDS:
        raise InputError(
            f"the saved model's front end is a {saved['name']}; give this one the same"
        )
    return FRONT_ENDS[saved["name"]](**{key: v for key, v in saved.items() if key != "name"})
