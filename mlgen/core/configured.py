"""Modules whose ``state_dict`` also holds the settings that their results depend on."""

import json
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn

SETTINGS_KEY = "_extra_state"  # torch's name for it


class ConfiguredModule(nn.Module, ABC):
    """The settings travel as a tensor of JSON's bytes, since many tools take only tensors."""

    @abstractmethod
    def get_config(self) -> dict[str, Any]:
        """Plain values from which ``from_config`` makes a model of the same shape."""

    @abstractmethod
    def configure_(self, config: dict[str, Any]) -> None:
        """Take over the settings of a model whose tensors have the same shapes."""

    def get_settings(self) -> dict[str, Any]:
        """What ``state_dict`` holds, and ``load_state_dict`` hands to ``configure_``."""
        return self.get_config()

    def get_extra_state(self) -> Tensor:
        text = json.dumps(self.get_settings(), default=lambda array: array.tolist())
        return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        self.configure_(settings_from(state))

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing: list[str],
        *rest: Any,
    ) -> None:  # fmt: skip
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, *rest)
        if prefix + SETTINGS_KEY in missing:  # tensors alone leave the settings as they are
            missing.remove(prefix + SETTINGS_KEY)


def settings_from(state: Tensor) -> dict[str, Any]:
    text = state.cpu().float().round().byte()  # a running average may have made floats of it
    return json.loads(text.numpy().tobytes())
