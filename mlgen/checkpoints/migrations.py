"""Bringing a checkpoint of an earlier format up to date, so that it gives the same results."""

from typing import Any

import torch

from mlgen.compositions.library import upgraded_config as upgraded_library
from mlgen.core.errors import InputError
from mlgen.templates.models.upgrades import OLD_POSES, upgrade_tensors, upgraded_config
from mlgen.templates.poses.table import distinct_turns


def to_version_2(checkpoint: dict[str, Any]) -> None:
    """Version 1 has the published score, and takes rotations as they were listed."""
    checkpoint["version"] = 2
    if checkpoint["kind"] == "composition_library":
        if "model" in checkpoint["primitives"]:
            to_version_2(checkpoint["primitives"]["model"])
        return
    config = checkpoint["config"]
    config["one_sided"] = False
    settings = {"model.one_sided": False}
    if checkpoint["kind"] == "template_mixture" and config["front_end"]["name"] == "gradients":
        raise InputError("mlgen 0.2 did not save what this model's front end had learned")
    if poses := config.get("poses"):
        rotations = poses["rotations"]
        repeats = len(distinct_turns(rotations)) < len(rotations)
        sideways = poses["shifts"] and any(angle % 180 == 90 for angle in rotations)
        differs = repeats or (sideways and sum(config["size"]) % 2)
        poses["tidy"] = settings["poses.tidy"] = not differs
    if "training" in checkpoint:
        checkpoint["training"]["settings"] |= settings


def to_version_3(checkpoint: dict[str, Any]) -> None:
    """In version 2 a front end was no module, and only a detector had ``means``."""
    checkpoint["version"] = 3
    if "model" in checkpoint.get("primitives", ()):
        to_version_3(checkpoint["primitives"]["model"])
    if (old := checkpoint["config"].get("front_end")) is None:
        return
    if checkpoint["kind"] == "detector" and (training := checkpoint.get("training")):
        training["settings"]["fit.schedule"] = training["settings"]["fit.schedule"] or "exact"
    state = checkpoint["state_dict"]
    if "whitening" in old:
        count, _, rows, columns = state["templates"].shape
        means = torch.zeros(count, 1, 3 * rows, 3 * columns)
        state |= {"gradient_mean": old["mean"], "whitening": old["whitening"], "means": means}
    checkpoint["config"] = upgraded_config(checkpoint["config"])
    upgrade_tensors(state)


def to_version_4(checkpoint: dict[str, Any]) -> None:
    """Version 3 has the paper's rule for scales, and reports poses on their grid."""
    checkpoint["version"] = 4
    if "model" in checkpoint.get("primitives", ()):
        to_version_4(checkpoint["primitives"]["model"])
    if checkpoint["kind"] == "composition_library":
        checkpoint["config"] = upgraded_library(checkpoint["config"])
    if "poses" in checkpoint["config"]:
        checkpoint["config"] = upgraded_config(checkpoint["config"])
        if checkpoint["kind"] == "template_mixture" and "training" in checkpoint:
            checkpoint["training"]["settings"] |= {f"poses.{k}": v for k, v in OLD_POSES.items()}


# By the version that each starts from.
MIGRATIONS = {1: to_version_2, 2: to_version_3, 3: to_version_4}
