"""Errors as one line, in the command line's own terms."""

import re
import sys

from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException

from mlgen.cli.schema import PLUG_INS, SCHEMAS, owner_of
from mlgen.cli.settings import default_settings
from mlgen.core.errors import InputError, PeerLostError, first_line

LESS_MEMORY = dict.fromkeys(("train", "score", "align"), "lower memory.cuda")
LESS_MEMORY |= dict.fromkeys(("detect", "evaluate"), "lower scan.tile")
# How the library writes `name`, `name=value` and `function(name=value)`.
ARGUMENT = re.compile(r"`(?:(\w+)\()?(\w+)(=[^`]*?)?(?(1)\))`")
RENAMED = {"patches": "data.path", "photographs": "background.path", "channels": "data.colour"}
RENAMED |= {"validation": "data.validation", "model": "primitives.checkpoint"}
RENAMED |= {name: f"data.{name}" for name in ("boxes", "labels")}
RENAMED |= {"backbone": "front_end.backbone"}
RENAMED |= {group: group for group in PLUG_INS}


def out_of_memory() -> tuple[type[Exception], ...]:
    """torch's error, if torch has been loaded."""
    return (torch.OutOfMemoryError,) if (torch := sys.modules.get("torch")) else ()


def translated(text: str, command: str) -> str:
    """Put each setting in place of the Python argument that it stands for."""
    keys = [*default_settings(SCHEMAS[command]), *default_settings(SCHEMAS["train"])]

    def setting(match: re.Match[str]) -> str:
        function, name, value = match.groups("")
        if function == "load":
            return "front_end._target_="
        named = (key for key in keys if key.split(".")[-1] == name)
        own = (key for key in named if key.startswith("data.") == (function == "read_patches"))
        value = value.replace("'", "").replace(", ", ",").replace("True", "true")
        return key + value if (key := RENAMED.get(name) or next(own, None)) else match[0]

    return ARGUMENT.sub(setting, text)


def message(error: BaseException, command: str) -> str:
    if isinstance(error, InputError | PeerLostError):
        text = translated(str(error), command)
    elif isinstance(error, OSError) and not isinstance(error, HydraException):
        text = f"{error}; check the path, its permissions and the free space"
    elif isinstance(error, out_of_memory()):
        remedy = LESS_MEMORY.get(command, "use fewer or smaller images")
        text = f"the GPU ran out of memory; {remedy}, or use device=cpu"
    else:
        text = _config_message(error, command)
    return "mlgen: " + re.sub(r"\s*[\r\n]\s*", " ", text)


def _config_message(error: BaseException, command: str) -> str:
    text = first_line(error)
    if options := getattr(error, "options", None):
        if "'experiment/" in text:
            options = [name for name in options if owner_of(name) == command]
        return f"{text.split(': ', 1)[-1]}; choose from {', '.join(options)}"
    cause = error.__cause__
    if isinstance(cause, OmegaConfBaseException) and not text.startswith("Could not override"):
        text += f": {first_line(cause)}"
    elif key := getattr(error, "full_key", None):
        text = f"{key}: {text}"
    elif override := getattr(error, "override", None):
        text = f"cannot parse {override!r} as key=value"
    return f"{text}; see mlgen {command} --help for the settings"
