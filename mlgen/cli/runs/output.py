"""A command's output folder, which never loses an earlier result.

A Slurm job that is started again runs the same commands, and finds their folders here.
"""

import hashlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from mlgen.cli.settings import folder_is_named
from mlgen.core.errors import InputError
from mlgen.data.results import RUN_MARKER, add_results, mark


def folder_for(config: DictConfig) -> Path:
    """Hydra's, unless this is a requeued job that has already begun another."""
    folder = Path(HydraConfig.get().runtime.output_dir)
    return folder if folder_is_named() else earlier_folder(folder, config) or folder


def check_folder(folder: Path, protected: Sequence[str]) -> None:
    """Before any work: results can be written there, and would replace none."""
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"?")
    except OSError as error:
        raise InputError(
            f"cannot write to {folder} ({error.strerror}); choose another hydra.run.dir"
        ) from None
    _refuse_to_overwrite(folder, protected)


def _refuse_to_overwrite(folder: Path, results: Sequence[str]) -> None:
    for name in results:
        if os.path.lexists(folder / name):
            can_resume = name == "state.pt" or ".partial." in name
            resume = ", or continue it with resume=" if can_resume else ""
            raise InputError(
                f"{folder / name} is an earlier result; choose another hydra.run.dir{resume}"
            )


@contextmanager
def claim(
    folder: Path, protected: Sequence[str], config: DictConfig, results: Sequence[str]
) -> Iterator[None]:
    """Be the only command that writes to ``folder``, and record the settings there.

    Args:
        protected: the names that must not exist yet.
        results: all that the command may write, which no later command takes for data.
    """
    mark(folder)
    lock = FileLock(folder / RUN_MARKER / "lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(
            f"another mlgen command is writing to {folder}; wait, or choose another hydra.run.dir"
        ) from None
    try:
        _refuse_to_overwrite(folder, protected)
        add_results(folder, results)
        if "SLURM_JOB_ID" in os.environ:
            (folder / _mark(config)).touch()
        records = folder / ".hydra"
        records.mkdir(exist_ok=True)
        overrides = HydraConfig.get().overrides.task
        for name, content in (("config.yaml", config), ("overrides.yaml", overrides)):
            if not (records / name).exists():
                OmegaConf.save(content, records / name)
        yield
    finally:
        lock.release()


def is_requeued() -> bool:
    return os.environ.get("SLURM_RESTART_COUNT", "0") != "0"


def began_in(folder: Path, config: DictConfig) -> bool:
    return is_requeued() and (folder / _mark(config)).exists()


def earlier_folder(new: Path, config: DictConfig) -> Path | None:
    """Among the default folders, which are named by date and time, this job's for this command."""
    depth = 3 if HydraConfig.get().mode == RunMode.MULTIRUN else 2
    if not is_requeued() or len(new.parents) < depth:
        return None
    marks = new.parents[depth - 1].glob("*/" * depth + _mark(config))
    return max((mark.parents[1] for mark in marks), default=None)


def _mark(config: DictConfig) -> str:
    job = os.environ.get("SLURM_JOB_ID", "") + OmegaConf.to_yaml(config)
    return f"{RUN_MARKER}/job-{hashlib.sha256(ascii(job).encode()).hexdigest()[:16]}"
