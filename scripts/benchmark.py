"""Time mlgen beside its floors and its peers. docs/performance.md has the method.

scripts/run python scripts/benchmark.py [WORKLOAD ...] [--device cuda] [--json FILE]
"""

import argparse
import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from benchmarks import batches, commands, iterations, jobs, parsing, scaling, scanning
from benchmarks.timing import Result, Settings, hardware
from benchmarks.workloads import WORKLOADS

from mlgen.core.devices import resolve_device
from mlgen.core.errors import InputError
from mlgen.core.files import write_atomically

BENCHMARKS: dict[str, Callable[[Settings], Iterator[Result]]] = {
    **{name: partial(iterations.measure, name) for name in WORKLOADS},
    "scaling": scaling.measure,
    "batches": batches.measure,
    "scanning": scanning.measure,
    "parsing": parsing.measure,
    "jobs": jobs.measure,
    "commands": commands.measure,
    "gigapixel": commands.gigapixel,
}


def table(result: Result) -> str:
    first, ratios = next(iter(result.seconds)), result.ratios
    lines = ["", result.title, f"  {'':<34}{'seconds':>10}{f'{first} / this':>30}"]
    for name, value in result.seconds.items():
        ratio = f"{ratios[name]:>30.3f}" if name in ratios else ""
        lines.append(f"  {name:<34}{value:>10.4f}{ratio}")
    return "\n".join(lines + [f"  {k:<34}{value:>10.4g}" for k, value in result.figures.items()])


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", help=f"left out, all of: {' '.join(BENCHMARKS)}")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--patches", type=count, help="instead of each workload's own number")
    parser.add_argument("--repeats", type=count, default=9)
    parser.add_argument("--library", type=Path, help="to parse with; left out, one is learned")
    parser.add_argument("--detector", type=Path, help="also scan 24 megapixels with it")
    parser.add_argument("--json", type=Path, default=Path("outputs/benchmark.json"))
    given = parser.parse_args()
    if unknown := set(given.workloads) - set(BENCHMARKS):
        parser.error(f"{', '.join(unknown)}: choose from {', '.join(BENCHMARKS)}")
    try:
        device = resolve_device(given.device)
        settings = Settings(device, given.repeats, given.patches, given.library, given.detector)
        report: dict[str, Any] = {"hardware": hardware(device), "torch": torch.__version__}
        print("{hardware}; torch {torch}".format(**report))
        for name in given.workloads or BENCHMARKS:
            for result in BENCHMARKS[name](settings):
                print(table(result), flush=True)
                report.setdefault(name, []).append(vars(result) | {"ratios": result.ratios})
                write_atomically(given.json, (json.dumps(report, indent=2) + "\n").encode())
    except InputError as error:
        parser.error(str(error))
    print(f"\nResults: {given.json}")


if __name__ == "__main__":
    main()
