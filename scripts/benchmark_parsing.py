"""Time the parsing of jittered letters, for some number of them and for ten times as many.

scripts/run python scripts/benchmark_parsing.py LIBRARY [--device cuda] [--json FILE]
"""

import argparse
import json
import statistics
from collections import deque
from pathlib import Path

import torch
from timing import hardware, peak_megabytes, seconds
from torch import Tensor

import mlgen
from mlgen.data.letters import render_letters
from mlgen.devices import resolve_device


def measure(
    library: mlgen.CompositionLibrary, images: Tensor, device: torch.device, repeats: int
) -> dict[str, float]:
    jobs = {
        "trees": lambda: deque(library.iter_parses(images), maxlen=0),
        "features": lambda: library(images),
    }
    times = {
        name: statistics.median(seconds(job, device) for _ in range(repeats))
        for name, job in jobs.items()
    }
    return {"images": len(images), **times, "peak_megabytes": peak_megabytes()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("library", help="from mlgen compose experiment=letters")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--alphabets", type=int, default=10)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    arguments = parser.parse_args()
    device, library = resolve_device(arguments.device), mlgen.load(arguments.library)
    if not isinstance(library, mlgen.CompositionLibrary):
        parser.error(f"{arguments.library} holds no library of compositions")
    images = torch.cat([render_letters(jitter_seed=n) for n in range(10 * arguments.alphabets)])
    library.to(device).parse(images[:26])
    few, many = (
        measure(library, some, device, arguments.repeats)
        for some in (images[: len(images) // 10], images)
    )
    print(f"{hardware(device)}; torch {torch.__version__}")
    print(f"{'images':>8}{'trees / s':>12}{'features / s':>14}{'peak MB':>10}")
    for row in (few, many):
        count, peak = row["images"], row["peak_megabytes"]
        print(
            f"{count:>8}{count / row['trees']:>12.0f}{count / row['features']:>14.0f}{peak:>10.0f}"
        )
    print(f"Ten times the images took {many['trees'] / few['trees']:.1f} times as long to parse.")
    if arguments.json:
        result = {"hardware": hardware(device), "runs": [few, many]}
        arguments.json.write_text(json.dumps(result, indent=2) + "\n")


if __name__ == "__main__":
    main()
