"""A job's config as plain values and as typed objects."""

from collections.abc import Iterator
from typing import Any, TypeVar, cast

from hydra.core.hydra_config import HydraConfig
from hydra.utils import to_absolute_path
from omegaconf import DictConfig, OmegaConf

from mlgen.cli.arguments import escape_interpolations
from mlgen.cli.schema import PATH_KEYS, PLUG_INS
from mlgen.core.errors import InputError

Settings = dict[str, Any]  # by dotted key, such as "fit.max_iter"
Schema = TypeVar("Schema")


def read_settings(config: DictConfig) -> Settings:
    settings = dict(_flatten(OmegaConf.to_container(config, resolve=True, throw_on_missing=True)))
    for key, value in settings.items():
        is_list = isinstance(value, list) and key.partition(".")[0] not in PLUG_INS
        is_list &= key != "data.labels"
        if is_list and not all(isinstance(item, int | float) for item in value):
            raise InputError(f"{key}={value}: give a plain list of numbers")
        if key in PATH_KEYS and value == "":
            raise InputError(f"{key} is empty; give a path")
        if key in PATH_KEYS and isinstance(value, str):
            settings[key] = to_absolute_path(value)
    return settings


def default_settings(schema: type) -> Settings:
    return dict(_flatten(OmegaConf.to_container(OmegaConf.structured(schema))))


def to_config(settings: Settings, schema: type) -> DictConfig:
    config = OmegaConf.structured(schema)
    for key, value in settings.items():
        OmegaConf.update(config, key, _escaped(value))
    return config


def _escaped(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_escaped, value))
    return escape_interpolations(value) if type(value) is str else value


def to_object(settings: Settings, schema: type[Schema]) -> Schema:
    return cast(Schema, OmegaConf.to_object(to_config(settings, schema)))


def typed_keys() -> set[str]:
    """The keys and groups that the user named on the command line."""
    overrides = HydraConfig.get().overrides
    return {text.partition("=")[0].lstrip("+~") for text in [*overrides.task, *overrides.hydra]}


def folder_is_named() -> bool:
    return bool(typed_keys() & {"hydra.run.dir", "hydra.sweep.dir"})


def _flatten(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
