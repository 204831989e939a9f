"""A mixture's stored data from before format version 4, in today's form.

Checkpoints and bare ``state_dict``s both pass through here.
"""

from typing import Any

OLD_POSES = {"refine": False, "paper_scales": True}
RENAMED = {"gradient_mean": "front_end.mean", "whitening": "front_end.whitening"}


def upgraded_config(config: dict[str, Any]) -> dict[str, Any]:
    if "refine" not in config["poses"]:
        config = config | {"poses": config["poses"] | OLD_POSES}
    # Resizing used to be a part of the front end, and ``channels`` those of the templates.
    if "resize" in config:
        return config
    old, new = config["front_end"], config | {"front_end": None, "resize": None}
    if old["name"] == "downsample":
        new["resize"] = old
    elif old["name"] == "gradients":
        resize = {"name": "resize", "resolution": old["resolution"]}
        new |= {"front_end": {"name": "gradients"}, "resize": resize, "channels": 1}
    return new


def upgrade_tensors(state: dict[str, Any], prefix: str = "") -> None:
    for old, new in RENAMED.items():
        if prefix + old in state:
            state[prefix + new] = state.pop(prefix + old)
