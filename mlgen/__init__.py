"""Readable generative models of what things look like, from a few images and no labels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mlgen._public import *  # noqa: F403


def __getattr__(name: str) -> Any:
    """The names are loaded on first use, so that the command line can answer without torch."""
    if name == "__all__" or (name[0] != "_" and name in __getattr__("__all__")):
        return getattr(import_module("mlgen._public"), name)
    raise AttributeError(f"module 'mlgen' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__getattr__("__all__")})
