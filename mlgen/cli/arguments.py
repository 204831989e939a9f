"""Letting paths be typed plainly, whatever Hydra's override grammar makes of their characters."""

import os
import re

from hydra.core.override_parser.types import Quote, QuotedString

from mlgen.cli.schema import PATH_KEYS

OUTPUT_KEYS = ("hydra.run.dir", "hydra.sweep.dir")


def quote_paths(arguments: list[str]) -> list[str]:
    sweeping = bool({"-m", "--multirun", "hydra.mode=MULTIRUN"} & set(arguments))
    return [_quote_argument(argument, sweeping) for argument in arguments]


def maximizing(arguments: list[str]) -> list[str]:
    """Optuna would otherwise look for the lowest log ratio. A later override still wins."""
    if (choice := "hydra/sweeper=optuna") not in arguments:
        return arguments
    at = arguments.index(choice)
    return [*arguments[:at], "hydra.sweeper.direction=maximize", *arguments[at:]]


def _quote_argument(argument: str, sweeping: bool) -> str:
    key, equals, value = argument.partition("=")
    name = key.lstrip("+")
    if not equals or name not in (*PATH_KEYS, *OUTPUT_KEYS, "data.key") or value == "null":
        return argument
    if _exists(value):
        return f"{key}={_quote(value)}"
    if name == "data.validation" and re.fullmatch(r"[\d.,e-]+", value):  # shares
        return argument
    if not value or re.fullmatch(r"""(['"]).*\1""", value):  # the user has quoted it for Hydra
        return argument
    several = sweeping and name not in OUTPUT_KEYS and "${" not in value
    return f"{key}={','.join(map(_quote, value.split(',') if several else [value]))}"


def _quote(path: str) -> str:
    """``${...}`` stays an interpolation, unless it is part of an existing file's name."""
    text = escape_interpolations(path) if _exists(path) else path
    return QuotedString(os.path.expanduser(text), Quote.single).with_quotes()  # noqa: PTH111


def escape_interpolations(text: str) -> str:
    return text.replace("${", r"\${")


def _exists(path: str) -> bool:
    # Unlike pathlib's, these never raise on an unknown user or an overlong name.
    return os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111
