"""What the benchmarks share: their settings, the clock and the form of a result."""

import platform
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch

Job = Callable[[], object]
# Seconds. A shorter job is run twice, as the threads of the job before it spin on for a while.
LONG_JOB = 2


@dataclass(frozen=True)
class Settings:
    device: torch.device
    repeats: int
    patches: int | None  # instead of each workload's own number
    library: Path | None
    detector: Path | None


@dataclass(frozen=True)
class Result:
    """Times that were taken side by side. The first is the one that the others are compared to."""

    title: str
    seconds: dict[str, float]
    figures: dict[str, float] = field(default_factory=dict)

    @property
    def ratios(self) -> dict[str, float]:
        first, *others = self.seconds
        return {name: self.seconds[first] / self.seconds[name] for name in others}


@dataclass(frozen=True)
class SelfTimed:
    """A job of which only a part counts. It returns that part's seconds."""

    run: Callable[[], float]

    def __call__(self) -> float:
        return self.run()


def seconds(job: Job, device: torch.device) -> float:
    start = time.perf_counter()
    job()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - start


def in_turns(jobs: dict[str, Job], settings: Settings) -> dict[str, float]:
    """Median times. Taking turns spreads any drift in the machine's speed over all the jobs."""

    def undisturbed(job: Job) -> float:
        if isinstance(job, SelfTimed):
            return job()
        first = seconds(job, settings.device)
        return first if first > LONG_JOB else seconds(job, settings.device)

    rounds = [list(map(undisturbed, jobs.values())) for _ in range(settings.repeats)]
    return dict(zip(jobs, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    vectors = torch.backends.cpu.get_cpu_capability()
    name = names[0] if names else platform.processor()
    return f"{name} ({vectors}), {torch.get_num_threads()} threads"
