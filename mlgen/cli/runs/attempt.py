"""One start of a command: its settings, its folder, and the earlier start that it continues."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

from omegaconf import DictConfig

from mlgen.cli import settings
from mlgen.cli.runs.output import check_folder, folder_for, is_requeued
from mlgen.cli.schema import TARGET
from mlgen.cli.settings import Settings
from mlgen.core.errors import InputError

LENGTH_KEYS = ("fit.max_iter", "fit.tol", "fit.n_init")
# These may differ on resuming. Files may move, as their content is checked.
PLACES = (
    "resume",
    "device",
    "checkpoint",
    "data.path",
    "data.root",
    "data.boxes",
    "background.path",
)
BUDGETS = ("chunk_size", "fit.chunk_size", "fit.kernel", "memory.cpu", "memory.cuda", "scan.tile")
CHANGEABLE = (*PLACES, *BUDGETS, *LENGTH_KEYS, "fit.save_seconds", "learn.save_seconds")


Saved = TypeVar("Saved")


class Attempt(ABC, Generic[Saved]):
    """Making one reads the settings and finds the folder. It writes nothing.

    Attributes:
        source, earlier: the folder of the attempt that is continued, and what that one saved.
    """

    def __init__(self, command: str, config: DictConfig, schema: type[Any]) -> None:
        self.command, self.schema, self.settings = command, schema, settings.read_settings(config)
        self.source: Path | None = None
        self.earlier: Saved | None = None
        if self.settings["resume"] is not None:
            source = Path(self.settings["resume"])
            self.source = source = source.parent if source.is_file() else source
            self.earlier = self.load(source)
            self.settings = _resumed(self.settings_of(self.earlier), self.settings)
        self.record = settings.to_config(self.settings, schema)
        self.config = settings.to_object(self.settings, schema)
        self.folder = folder_for(self.record)
        if (
            self.source is not None
            and not self.is_done(self.source)
            and not settings.folder_is_named()
        ):
            self.folder = self.source
        elif is_requeued() or not self.is_done(self.folder):
            self._continue_own()
        self.in_place = self.source is not None and self.folder.samefile(self.source)

    @abstractmethod
    def load(self, folder: Path) -> Saved: ...

    @abstractmethod
    def is_done(self, folder: Path) -> bool: ...

    def begin(self, is_finished: bool, protected: Sequence[str]) -> None:
        if is_finished:
            print(f"The run in {self.source} has already finished.")
        else:
            check_folder(self.folder, protected)

    def settings_of(self, saved: Any) -> Settings:
        """A setting that did not exist yet had its default."""
        return settings.default_settings(self.schema) | saved.settings

    def _continue_own(self) -> None:
        """The same command again, as from a job that was requeued."""
        with suppress(InputError):  # then whatever is there is refused as an earlier result
            own, ignored = self.load(self.folder), {"resume": None, "device": None}
            if self.settings_of(own) | ignored == self.settings | ignored:
                self.source, self.earlier = self.folder, own


def _resumed(saved: Settings, given: Settings) -> Settings:
    """The saved settings, with the changes that the user asked for."""
    # A run may be resumed on a machine that lacks its device.
    typed = settings.typed_keys() | {"resume", "device"}
    typed |= {"study.name"} if "experiment" in typed else set()
    asked = {key: v for key, v in given.items() if key in typed or key.partition(".")[0] in typed}
    for key, value in saved.items():
        # No file may choose the code that runs, nor the names that such code is handed.
        is_code = saved.get(f"{key.partition('.')[0]}.{TARGET}") and isinstance(value, str | list)
        if key in CHANGEABLE or given.get(key) == value:
            continue
        if is_code and not key.endswith(".name"):
            raise InputError(f"the run to resume has code of your own; give {key}={value} again")
        if key in asked:
            raise InputError(
                f"{key}={asked[key]}, but the run to resume has {key}={value}; "
                "leave it out, or start a new run"
            )
    if added := asked.keys() - saved.keys():
        raise InputError(f"the run to resume has no {min(added)}; leave it out, or start a new run")
    return saved | asked
