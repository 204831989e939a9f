"""The template mixture as a torch module."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mlgen.devices import full_precision
from mlgen.errors import InputError
from mlgen.patches import Patches, PatchesLike, Size, as_patches, format_size
from mlgen.templates import inference
from mlgen.templates.inference import Matches, Placements, Posterior
from mlgen.templates.layout import Chunk, Layout
from mlgen.templates.likelihood import Coefficients, chunk_terms, log_ratios
from mlgen.templates.parameters import Parameters
from mlgen.templates.poses import Poses
from mlgen.templates.sphere import standardize
from mlgen.templates.warps import Warps

MAX_POSED_NUMBERS = 2**25


class TemplateMixture(nn.Module):
    """A mixture of correlation templates over poses, scored against a background model.

    Patches are (N, H, W) or (N, C, H, W), or a list or dataset if their sizes differ. They may
    have any dtype, offset, gain and device; results are on the model's device.

    Args:
        n_templates: the number of components, M.
        size: the templates' (height, width).
        poses: the poses to mix over; left out, there is one.
        channels: C. A correlation is taken over all channels at once.

    Attributes:
        templates: (M, C, h, w) parameter; each has zero mean and unit norm.
        weights: (M,) mixing probabilities.
        rates: (M,) how sharply each component expects correlations near 1.
        sigmas: (M,) the deviation of each template's correlation with the background.
        scale_priors: (M, scales) probabilities.
        rotation_priors: (M, rotations) probabilities.
        patch_size: the one size that a model without shifts scores. ``fit`` sets it.
        metadata: plain values that are saved with the model.
    """

    weights: Tensor
    rates: Tensor
    sigmas: Tensor
    scale_priors: Tensor
    rotation_priors: Tensor

    def __init__(
        self,
        n_templates: int,
        size: Sequence[int],
        poses: Poses | None = None,
        channels: int = 1,
    ) -> None:
        super().__init__()
        if n_templates < 1 or channels < 1:
            key = "model.n_templates" if n_templates < 1 else "channels"
            raise InputError(f"{key} must be 1 or more")
        if not isinstance(size, Sequence) or len(size) != 2:
            raise InputError(f"model.size={size}: give [height,width]")
        self.size: Size = (int(size[0]), int(size[1]))
        self.poses = poses or Poses()
        self.warps = Warps.build(self.size, self.poses)
        self._check_warps(n_templates * channels)
        self.patch_size: Size = self.size
        self.metadata: dict[str, Any] = {}

        templates = standardize(torch.randn(n_templates, channels, *self.size))
        initial = Parameters.initial(templates, self.poses).as_dict()
        self.templates = nn.Parameter(initial.pop("templates"))
        for name, value in initial.items():
            self.register_buffer(name, value)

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

    def forward(self, patches: PatchesLike, chunk_size: int | None = None) -> Tensor:
        """(N,) ``log p(y) / p0(y)``, differentiable in the patches and the templates."""
        patches = as_patches(patches)
        if not len(patches):
            return self.templates.new_zeros(0)
        with full_precision(self.templates.device):
            layout = self._layout(patches, chunk_size)
            coefficients = Coefficients.of(self.get_parameters(), layout)

        def score(chunk: Chunk) -> Tensor:
            with full_precision(layout.device):
                return log_ratios(chunk_terms(coefficients, chunk, layout).log_joint)

        def score_lightly(chunk: Chunk) -> Tensor:
            # Recomputing in the backward pass keeps one chunk's windows in memory, not all.
            return checkpoint(score, chunk, use_reentrant=False, preserve_rng_state=False)

        chunks = list(layout.chunks())
        many_windows = self.poses.shifts and len(chunks) > 1 and torch.is_grad_enabled()
        return patches.in_order(list(map(score_lightly if many_windows else score, chunks)))

    @torch.no_grad()
    def posterior(self, patches: PatchesLike, chunk_size: int | None = None) -> Posterior:
        """The probability of every template and pose, for each patch."""
        with full_precision(self.templates.device):
            layout = self._layout(as_patches(patches), chunk_size)
            return inference.posterior(self.get_parameters(), layout)

    @torch.no_grad()
    def match(self, patches: PatchesLike, chunk_size: int | None = None) -> Matches:
        """Each patch's log ratio, and its most probable template and pose."""
        with full_precision(self.templates.device):
            layout = self._layout(as_patches(patches), chunk_size)
            return inference.best_matches(self.get_parameters(), layout.chunks(), layout)

    def align(self, patches: PatchesLike, chunk_size: int | None = None) -> Tensor:
        """(N, C, h, w) the patches with their most probable poses undone, in their own units."""
        patches = as_patches(patches)
        best = self.match(patches, chunk_size)
        where = Placements(*(v[:, None] for v in (best.scale, best.rotation, best.x, best.y)))
        return inference.cut_at(patches, where, self.size)[:, 0].to(best.log_ratio.dtype)

    @torch.no_grad()
    def project_(self) -> Self:
        """Put the templates back on the sphere, as after an optimizer's step. Scores are kept."""
        self.templates.copy_(standardize(self.templates.double()))
        return self

    def get_parameters(self) -> Parameters:
        return Parameters(
            self.templates,
            self.weights,
            self.rates,
            self.sigmas,
            self.scale_priors,
            self.rotation_priors,
        )

    @torch.no_grad()
    def set_parameters(self, parameters: Parameters) -> None:
        for name, value in parameters.as_dict().items():
            getattr(self, name).copy_(value)

    def get_config(self) -> dict[str, Any]:
        """Plain values from which ``from_config`` makes a model of the same shape."""
        count, channels = self.templates.shape[:2]
        return {
            "n_templates": count,
            "size": self.size,
            "poses": asdict(self.poses),
            "channels": channels,
            "patch_size": self.patch_size,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        poses = Poses(**config["poses"])
        model = cls(config["n_templates"], config["size"], poses, config["channels"])
        model.patch_size = config["patch_size"]
        return model

    def extra_repr(self) -> str:
        count, channels = self.templates.shape[:2]
        return f"n_templates={count}, size={self.size}, poses={self.poses}, channels={channels}"

    def _layout(self, patches: Patches, chunk_size: int | None) -> Layout:
        if not len(patches):
            raise InputError("there are no patches; pass at least one")
        for group in [] if self.poses.shifts else patches.groups:
            if group.size != self.patch_size and group.pixels.shape[1] == self.templates.shape[1]:
                height, width = self.patch_size
                raise InputError(
                    f"{patches.describe(group.indices[0])} is {format_size(group.size)}, but this "
                    f"model has no shifts and scores {height}x{width} patches; resize it "
                    f"(data.size=[{height},{width}])"
                )
        count, channels = self.templates.shape[:2]
        device, dtype = self.templates.device, self.templates.dtype
        return Layout(patches, self.warps, count, channels, device, dtype, chunk_size)
