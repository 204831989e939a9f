"""Continuing a run with the settings that it was started with."""

from mlgen.cli.settings import Settings
from mlgen.core.errors import InputError

LENGTH_KEYS = ("fit.max_iter", "fit.tol", "fit.n_init")
# These may differ on resuming. Files may move, as their content is checked.
CHANGEABLE = (
    "resume",
    "device",
    "data.path",
    "data.root",
    "background.path",
    *LENGTH_KEYS,
    "fit.chunk_size",
    "fit.kernel",
    "fit.save_seconds",
    "memory.cpu",
    "memory.cuda",
    "learn.save_seconds",
    "checkpoint",
    "chunk_size",
    "scan.tile",
)


def same_settings(saved: Settings, given: Settings) -> bool:
    return saved | {"resume": None, "device": None} == given | {"resume": None, "device": None}


def resumed_settings(saved: Settings, given: Settings, typed_keys: set[str]) -> Settings:
    """The saved settings, with the changes that the user asked for."""
    if "fit.batch_size" in given:
        saved = {"fit.batch_size": None} | saved  # a run that names none had none
    typed_keys = typed_keys | {"resume"} | ({"study.name"} if "experiment" in typed_keys else set())
    asked = {
        key: value
        for key, value in given.items()
        if key in typed_keys or key.partition(".")[0] in typed_keys
    }
    for key, value in asked.items():
        if key not in CHANGEABLE and saved.get(key, value) != value:
            raise InputError(
                f"{key}={value}, but the run to resume has {key}={saved[key]}; "
                "leave it out, or start a new run"
            )
    # A run may be resumed on a machine that lacks its device.
    return given | saved | {"device": given["device"]} | asked
