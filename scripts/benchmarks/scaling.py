"""The time and memory of a whole fit from a file, for some patches and for ten times as many."""

import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import mlgen
from benchmarks.memory import in_fresh_process
from benchmarks.timing import Result, Settings
from benchmarks.workloads import WORKLOADS, sized

ITERATIONS = 20
TURNS = 3


def measure(settings: Settings) -> Iterator[Result]:
    tenth = sized("eyes", settings)
    with tempfile.TemporaryDirectory() as folder:
        files = {"all": Path(folder, "all.npy"), "a tenth": Path(folder, "tenth.npy")}
        shape = (10, tenth.count, *tenth.size)
        whole = np.lib.format.open_memmap(files["all"], "w+", "f4", (10 * shape[1], *shape[2:]))
        for seed, part in enumerate(whole.reshape(shape)):
            part[:] = tenth.patches(seed).stack()[:, 0]
        whole.flush()
        np.save(files["a tenth"], whole[: tenth.count])
        turns = [
            {name: in_fresh_process(_fit, file, settings.device) for name, file in files.items()}
            for _ in range(min(TURNS, settings.repeats))
        ]
    times, iterations = (
        {name: statistics.median(turn[name][0][kind] for turn in turns) for name in files}
        for kind in range(2)
    )
    peaks = {name: max(turn[name][1] for turn in turns) for name in files}
    yield Result(
        f"scaling: a fit of {ITERATIONS} iterations to {replace(tenth, count=len(whole))}",
        times,
        {f"anonymous MB for {name}": peak for name, peak in peaks.items()}
        | {"ratio of memory": peaks["all"] / peaks["a tenth"]}
        | {"ratio of one iteration's time": iterations["all"] / iterations["a tenth"]},
    )


def _fit(file: Path, device: torch.device) -> tuple[float, float]:
    """Seconds for everything, and for the median iteration."""
    workload, background = WORKLOADS["eyes"], mlgen.backgrounds.IID()
    options = mlgen.FitOptions(max_iter=ITERATIONS, tol=0, device=device)
    # A warm-up, so that imports do not flatter the ratio.
    mlgen.EM(workload.model(), torch.rand(64, *workload.size), background, options).finish()
    start = time.perf_counter()
    em = mlgen.EM(workload.model(), mlgen.read_patches(file), background, options)
    ends = [time.perf_counter() for _ in em]
    em.finish()
    return time.perf_counter() - start, float(np.median(np.diff(ends)))
