"""A job's anonymous memory, which leaves out the files that it maps. Linux only."""

import multiprocessing
import re
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

STATUS = Path("/proc/self/status")
Outcome = TypeVar("Outcome")


def in_fresh_process(job: Callable[..., Outcome], *arguments: Any) -> tuple[Outcome, float]:
    """What the job returns, and the peak in megabytes of a process that does nothing else."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_watched, job, *arguments).result()


def _watched(job: Callable[..., Outcome], *arguments: Any) -> tuple[Outcome, float]:
    done, readings = threading.Event(), [_megabytes()]

    def watch() -> None:
        while not done.wait(0.01):
            readings.append(_megabytes())

    threading.Thread(target=watch, daemon=True).start()
    outcome = job(*arguments)
    done.set()
    return outcome, max(readings)


def _megabytes() -> float:
    return int(re.findall(r"RssAnon:\s*(\d+)", STATUS.read_text())[0]) / 1024
