"""The ``mlgen`` command: picks a subcommand, runs it under Hydra, and words its errors."""

import importlib
import os
import sys
import warnings
from contextlib import nullcontext, suppress
from importlib.metadata import version
from pathlib import Path

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from mlgen.cli.arguments import maximizing, quote_paths
from mlgen.cli.launch import SHARED, aside_if_following, process_group
from mlgen.cli.messages import message, out_of_memory, translated
from mlgen.cli.schema import SCHEMAS, owner_of
from mlgen.core.errors import InputError

COMMANDS = {
    "train": "learn templates or clusters from patches, or a detector from boxes",
    "score": "score patches with a checkpoint",
    "align": "bring patches into register, and average each class",
    "detect": "find a checkpoint's thing in whole images",
    "evaluate": "compare what a checkpoint finds with true boxes",
    "sample": "draw from a checkpoint",
    "compose": "learn a hierarchy of parts from edges",
    "parse": "turn images into parse trees and features",
}
FULL_ERROR = "HYDRA_FULL_ERROR"


def main() -> None:
    command, *arguments = sys.argv[1:] or ["--help"]
    if command in ("-h", "--help"):
        listed = "\n".join(f"  {name:<9}{summary}" for name, summary in COMMANDS.items())
        print(f"usage: mlgen COMMAND [key=value ...]\n\n{listed}\n\nCOMMAND --help says more.")
    elif command == "--version":
        print(f"mlgen {version('mlgen')}")
    elif command not in COMMANDS:
        sys.exit(f"mlgen: {command!r} is not a command; use one of {', '.join(COMMANDS)}")
    else:
        _check_experiments(command, arguments)
        with aside_if_following(command, arguments) as own_arguments:
            _run(command, own_arguments)


def _check_experiments(command: str, arguments: list[str]) -> None:
    known = {file.stem for file in (config_folder() / "experiment").iterdir()}
    for key, _, name in (argument.partition("=") for argument in arguments):
        if key == "experiment" and name in known and (owner := owner_of(name)) != command:
            sys.exit(f"mlgen: experiment={name} belongs to another command; use mlgen {owner}")


def _expected() -> tuple[type[BaseException], ...]:
    return (InputError, OSError, HydraException, OmegaConfBaseException, *out_of_memory())


def config_folder() -> Path:
    """Inside the package in a wheel; beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def _run(command: str, arguments: list[str]) -> None:
    ConfigStore.instance().store(f"{command}_schema", SCHEMAS[command])
    warnings.filterwarnings("ignore", module="PIL")  # of metadata that mlgen does not use
    warnings.formatwarning = lambda warning, *_, **__: (
        f"mlgen: {translated(str(warning), command)}\n"
    )
    traceback_wanted = os.environ.get(FULL_ERROR) == "1"

    @hydra.main(str(config_folder()), command, version_base="1.3")
    def job(config: DictConfig) -> float | None:
        hydra_config = HydraConfig.get()
        try:
            run = importlib.import_module(f"mlgen.cli.commands.{command}").run
            with process_group(config.device) if command in SHARED else nullcontext():
                return run(config)
        except _expected() as error:
            if traceback_wanted or hydra_config.mode == RunMode.MULTIRUN:
                raise  # Hydra goes on with the sweep's other jobs
            sys.exit(message(error, command))
        finally:
            with suppress(OSError):
                Path(hydra_config.runtime.output_dir).rmdir()  # if nothing was written

    # Hydra reads sys.argv, and hands its own errors on only under HYDRA_FULL_ERROR.
    given, sys.argv = sys.argv, [f"mlgen {command}", *quote_paths(maximizing(arguments))]
    os.environ[FULL_ERROR] = "1"
    try:
        job()
    except _expected() as error:
        if traceback_wanted:
            raise
        sys.exit(message(error, command))
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        sys.argv, os.environ[FULL_ERROR] = given, str(int(traceback_wanted))
