"""The ``mlgen`` command: picks a subcommand, runs it under Hydra, and words its errors."""

import importlib
import os
import re
import sys
import warnings
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException
from torch import OutOfMemoryError

from mlgen.cli.arguments import quote_paths
from mlgen.cli.launch import aside_if_following
from mlgen.cli.schema import register_schemas
from mlgen.core.errors import InputError, first_line
from mlgen.core.ranks import PeerLostError

COMMANDS = {
    "train": "learn templates from image patches",
    "score": "score patches with a checkpoint",
    "detect": "find a checkpoint's thing in whole images",
    "sample": "draw from a checkpoint",
    "compose": "learn a hierarchy of parts from edges",
    "parse": "turn images into parse trees and features",
}
# Both commands that learn take experiment= from one folder.
COMPOSE_EXPERIMENTS = ("cats", "digits", "letters")
LESS_MEMORY = dict.fromkeys(("train", "score"), "lower memory.cuda") | {"detect": "lower scan.tile"}
EXPECTED = (InputError, OSError, OutOfMemoryError, HydraException, OmegaConfBaseException)


def main() -> None:
    command, *arguments = sys.argv[1:] or ["--help"]
    if command in ("-h", "--help"):
        listed = "\n".join(f"  {name:<9}{summary}" for name, summary in COMMANDS.items())
        print(
            f"usage: mlgen COMMAND [key=value ...]\n\n{listed}\n\nmlgen COMMAND --help says more."
        )
    elif command == "--version":
        print(f"mlgen {version('mlgen')}")
    elif command not in COMMANDS:
        sys.exit(f"mlgen: {command!r} is not a command; use one of {', '.join(COMMANDS)}")
    else:
        _check_experiments(command, arguments)
        with aside_if_following(command, arguments) as own_arguments:
            _run(command, own_arguments)


def _owner(experiment: str) -> str:
    return "compose" if experiment in COMPOSE_EXPERIMENTS else "train"


def _check_experiments(command: str, arguments: list[str]) -> None:
    known = {file.stem for file in (config_folder() / "experiment").iterdir()}
    for key, _, name in (argument.partition("=") for argument in arguments):
        if key == "experiment" and name in known and (owner := _owner(name)) != command:
            sys.exit(f"mlgen: experiment={name} belongs to another command; use mlgen {owner}")


def config_folder() -> Path:
    """Inside the package in a wheel; beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def _run(command: str, arguments: list[str]) -> None:
    register_schemas()
    warnings.filterwarnings("ignore", module="PIL")  # of metadata that mlgen does not use
    traceback_wanted = os.environ.get("HYDRA_FULL_ERROR") == "1"

    @hydra.main(str(config_folder()), command, version_base="1.3")
    def job(config: DictConfig) -> None:
        hydra_config = HydraConfig.get()
        try:
            importlib.import_module(f"mlgen.cli.commands.{command}").run(config)
        except EXPECTED as error:
            if traceback_wanted or hydra_config.mode == RunMode.MULTIRUN:
                raise  # Hydra goes on with the sweep's other jobs
            sys.exit(_message(error, command))
        finally:
            with suppress(OSError):
                Path(hydra_config.runtime.output_dir).rmdir()  # if nothing was written

    # Hydra reads sys.argv, and hands its own errors on only under HYDRA_FULL_ERROR.
    with (
        mock.patch.object(sys, "argv", [f"mlgen {command}", *quote_paths(arguments)]),
        mock.patch.dict(os.environ, HYDRA_FULL_ERROR="1"),
    ):
        try:
            job()
        except EXPECTED as error:
            if traceback_wanted:
                raise
            sys.exit(_message(error, command))
        except KeyboardInterrupt:
            sys.exit(130)


def _message(error: BaseException, command: str) -> str:
    if isinstance(error, InputError | PeerLostError):
        text = str(error)
    elif isinstance(error, OSError) and not isinstance(error, HydraException):
        text = f"{error}; check the path, its permissions and the free space"
    elif isinstance(error, OutOfMemoryError):
        remedy = LESS_MEMORY.get(command, "use fewer or smaller images")
        text = f"the GPU ran out of memory; {remedy}, or use device=cpu"
    else:
        text = _config_message(error, command)
    return "mlgen: " + re.sub(r"\s*[\r\n]\s*", " ", text)


def _config_message(error: BaseException, command: str) -> str:
    text = first_line(error)
    if options := getattr(error, "options", None):
        if "'experiment/" in text:
            options = [name for name in options if _owner(name) == command]
        return f"{text.split(': ', 1)[-1]}; choose from {', '.join(options)}"
    cause = error.__cause__
    if isinstance(cause, OmegaConfBaseException) and not text.startswith("Could not override"):
        text += f": {first_line(cause)}"
    elif key := getattr(error, "full_key", None):
        text = f"{key}: {text}"
    elif override := getattr(error, "override", None):
        text = f"cannot parse {override!r} as key=value"
    return f"{text}; see mlgen {command} --help for the settings"
