"""A Slurm job that is started again runs the same commands, and must find their folders."""

import hashlib
import os
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from mlgen.data.results import RUN_MARKER


def is_requeued() -> bool:
    return os.environ.get("SLURM_RESTART_COUNT", "0") != "0"


def mark_job(folder: Path, config: DictConfig) -> None:
    if "SLURM_JOB_ID" in os.environ:
        (folder / _mark(config)).touch()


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
