"""A job's anonymous memory, which leaves out the files that it maps. Linux only."""

import multiprocessing
import re
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

Outcome = TypeVar("Outcome")


def in_fresh_process(job: Callable[..., Outcome], *arguments: Any) -> tuple[Outcome, float]:
    """What the job returns, and the peak in megabytes of a process that does nothing else."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_watched, job, *arguments).result()


def _watched(job: Callable[..., Outcome], *arguments: Any) -> tuple[Outcome, float]:
    done, readings = threading.Event(), [megabytes()]

    def watch() -> None:
        while not done.wait(0.01):
            readings.append(megabytes())

    threading.Thread(target=watch, daemon=True).start()
    outcome = job(*arguments)
    done.set()
    return outcome, max(readings)


def megabytes(process: int | str = "self") -> float:
    """0 for a process that has ended."""
    found = re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{process}/status").read_text())
    return int(found[0]) / 1024 if found else 0
