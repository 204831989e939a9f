"""The parts that may be classes of the user's own, named by ``_target_``."""

import inspect
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from hydra.utils import get_object, instantiate
from torch import nn

from mlgen.cli.schema import TARGET, BackgroundConfig
from mlgen.cli.settings import to_object
from mlgen.core.errors import InputError, first_line
from mlgen.core.seeds import seeded
from mlgen.templates.backgrounds.photographic import Clutter, Natural
from mlgen.templates.backgrounds.photographs import Photographs
from mlgen.templates.backgrounds.simple import GRF, IID, Background
from mlgen.templates.models.stored import FRONT_ENDS

Node = dict[str, Any]


def own_front_end(node: Node) -> nn.Module | None:
    """For loading a checkpoint, which knows mlgen's own front ends by itself."""
    arguments = {key: value for key, value in node.items() if key != "name"}
    return _instantiate("front_end", arguments, nn.Module) if node[TARGET] else None


def build_front_end(node: Node, channels: int, seed: int) -> nn.Module | None:
    if node[TARGET]:
        with torch.random.fork_rng(devices=[]):  # its weights may be random
            torch.default_generator.manual_seed(seeded(seed).initial_seed())
            return own_front_end(node)
    own = (
        {"backbone": node["backbone"]}
        if node["name"] == "pretrained" and "backbone" in node
        else {}
    )
    _refuse_others("front_end", node, ["name", *own])
    if (name := node["name"]) not in (None, "pixels", *FRONT_ENDS):
        raise InputError(f"front_end.name={name}: choose a front end with front_end=")
    return FRONT_ENDS[name](channels, **own) if name in FRONT_ENDS else None


def build_backgrounds(
    node: Node, photographs: Photographs | None
) -> tuple[Background, dict[str, Background]]:
    """The chosen one, and every kind by name. None does any work until it is drawn from."""
    known = vars(BackgroundConfig())
    config = to_object({key: node[key] for key in known}, BackgroundConfig)
    natural = Natural(photographs, config.fraction, config.eta)
    kinds: dict[str, Background] = {
        kind.name: kind for kind in (IID(), GRF(config.bandwidth), natural, Clutter(photographs))
    }
    if node[TARGET]:
        node = node | {"photographs": photographs}
        return _instantiate("background", node, Background, [*known, "photographs"]), kinds
    _refuse_others("background", node, known)
    if config.name not in kinds:
        raise InputError(f"background.name={config.name}: choose a background with background=")
    return kinds[config.name], kinds


def _instantiate(name: str, node: Node, base: type, optional: Sequence[str] = ()) -> Any:
    """The ``optional`` keys are mlgen's own, and only a class that names them gets them."""
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)  # as under python -m mlgen
    try:
        taken = inspect.signature(get_object(node[TARGET])).parameters
        own = {key: value for key, value in node.items() if key not in optional}
        named = {key: node[key] for key in optional if key in taken}
        made = instantiate(own, _partial_=True, _convert_="all")(**named)
    except (ImportError, ValueError, TypeError) as error:
        raise InputError(
            f"{name}._target_={node[TARGET]} could not be made "
            f"({first_line(error.__cause__ or error)}); check its name and arguments"
        ) from error
    if not isinstance(made, base):
        raise InputError(f"{name}._target_={node[TARGET]} must be a subclass of {base.__name__}")
    return made


def _refuse_others(name: str, node: Node, known: Iterable[str]) -> None:
    if others := node.keys() - {TARGET, *known}:
        raise InputError(f"there is no setting {name}.{min(others)}; see mlgen train --help")
