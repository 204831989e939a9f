"""A command's output folder, which never loses an earlier result."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from mlgen.data.folders import RUN_MARKER
from mlgen.errors import InputError


def output_folder() -> Path:
    return Path(HydraConfig.get().runtime.output_dir)


def refuse_to_overwrite(folder: Path, results: Sequence[str]) -> None:
    for name in results:
        if os.path.lexists(folder / name):
            resume = ", or continue it with resume=" if name == "state.pt" else ""
            raise InputError(
                f"{folder / name} is an earlier result; choose another hydra.run.dir{resume}"
            )


@contextmanager
def claim(folder: Path, results: Sequence[str], config: DictConfig) -> Iterator[None]:
    """Be the only command that writes to ``folder``, and record the settings there."""
    (folder / RUN_MARKER).mkdir(exist_ok=True)
    lock = FileLock(folder / RUN_MARKER / "lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(
            f"another mlgen command is writing to {folder}; wait, or choose another hydra.run.dir"
        ) from None
    try:
        refuse_to_overwrite(folder, results)
        records = folder / ".hydra"
        records.mkdir(exist_ok=True)
        overrides = HydraConfig.get().overrides.task
        for name, content in (("config.yaml", config), ("overrides.yaml", overrides)):
            if not (records / name).exists():
                OmegaConf.save(content, records / name)
        yield
    finally:
        lock.release()
