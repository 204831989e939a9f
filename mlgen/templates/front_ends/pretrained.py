"""A pretrained network's features, beside the gradients, which keep the fine detail and colour."""

import logging
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, interpolate, normalize, pad, pixel_unshuffle

from mlgen.core.errors import InputError, first_line
from mlgen.templates.front_ends.colour_gradients import ColourGradients

BACKBONE = "convnext_atto.d2_in1k"
REDUCTIONS = (4, 8, 16)  # of the stages that are used


class Pretrained(nn.Module):
    """The middle stages of a timm backbone, each of unit length, in cells of 8x8 pixels.

    Args:
        backbone: a timm model's name, or a folder with its config.json and weights.
        weights: False leaves them random, for a checkpoint to fill in.
    """

    name, stride, margin = "pretrained", 8, 3
    centre: Tensor
    deviation: Tensor

    def __init__(self, channels: int = 3, backbone: str = BACKBONE, weights: bool = True) -> None:
        super().__init__()
        self.network, self.gradients = _network(backbone, weights), ColourGradients(channels)
        config = self.network.pretrained_cfg
        self.arguments = {"backbone": config["architecture"], "weights": False}
        self.register_buffer("centre", torch.tensor(config["mean"])[:, None, None])
        self.register_buffer("deviation", torch.tensor(config["std"])[:, None, None])
        self.stages = self.network.feature_info.channels()
        self.parts = [sum(self.stages)]

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat([self.stage_maps(images), pixel_unshuffle(self.gradients(images), 2)], 1)

    def stage_maps(self, images: Tensor) -> Tensor:
        rgb = images if images.shape[1] == 3 else images.mean(1, keepdim=True)
        rgb = ((rgb - self.centre) / self.deviation).contiguous(memory_format=torch.channels_last)
        fine, middle, coarse = self.network(rgb)
        # Some networks round an odd size down.
        coarse = interpolate(pad(coarse, (0, 1, 0, 1), "replicate"), None, 2, "bilinear")
        stages = avg_pool2d(fine, 2), middle, coarse[..., : middle.shape[2], : middle.shape[3]]
        return torch.cat([normalize(stage, dim=1) for stage in stages], 1)


def _network(backbone: str, weights: bool) -> Any:
    import timm  # it takes seconds to import
    from huggingface_hub import try_to_load_from_cache

    # It would warn of the classifier's weights, which are left out.
    logging.getLogger("timm.models._builder").setLevel(logging.ERROR)
    is_folder = weights and Path(backbone).expanduser().is_dir()
    if not is_folder and not timm.is_model(backbone):
        raise InputError(f"`backbone={backbone!r}` is no timm model and no folder; try {BACKBONE}")
    name = f"local-dir:{Path(backbone).expanduser()}" if is_folder else backbone
    try:
        blank = timm.create_model(name, features_only=True)
        stages = [blank.feature_info.reduction().index(each) for each in REDUCTIONS]
    except (ValueError, RuntimeError, OSError) as error:
        raise InputError(
            f"`backbone={backbone!r}` must be a convolutional network with stages at 1/4, 1/8 and "
            f"1/16 ({first_line(error)})"
        ) from error
    source = weights and not is_folder and blank.pretrained_cfg.get("hf_hub_id")
    if source and not try_to_load_from_cache(source, "model.safetensors"):
        print(f"Downloading {source} from Hugging Face, once.", file=sys.stderr)
    try:
        network = timm.create_model(name, weights, features_only=True, out_indices=stages)
    except Exception as error:  # the hub's client raises many kinds
        raise InputError(
            f"the weights of {backbone} cannot be had ({first_line(error)}); connect to the "
            "network, or give `backbone` a folder that holds them"
        ) from error
    return network.requires_grad_(False).to(memory_format=torch.channels_last)
