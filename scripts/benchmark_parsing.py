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
    library: mlgen.CompositionLibrary, images: Tensor, device: torch.device
) -> dict[str, float]:
    """Half of the tenths go before the whole and half after, so that drift does not favour one."""

    def parse(some: Tensor) -> float:
        return seconds(lambda: deque(library.iter_parses(some), maxlen=0), device)

    tenths = images.chunk(10)
    times, peak = [parse(tenth) for tenth in tenths[:5]], peak_megabytes()
    whole = parse(images)
    times += [parse(tenth) for tenth in tenths[5:]]
    return {
        "images": len(images),
        "parses_per_second": len(images) / whole,
        "features_per_second": len(images) / seconds(lambda: library(images), device),
        "time_over_a_tenth": whole / statistics.mean(times),
        "peak_megabytes_for_a_tenth": peak,
        "peak_megabytes": peak_megabytes(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("library", help="from mlgen compose experiment=letters")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--alphabets", type=int, default=10)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    arguments = parser.parse_args()
    device, library = resolve_device(arguments.device), mlgen.load(arguments.library)
    if not isinstance(library, mlgen.CompositionLibrary):
        parser.error(f"{arguments.library} holds no library of compositions")
    images = torch.cat([render_letters(jitter_seed=n) for n in range(10 * arguments.alphabets)])
    library.to(device).parse(images[:26])
    result = measure(library, images, device)
    print(f"{hardware(device)}; torch {torch.__version__}")
    for name, value in result.items():
        print(f"{name.replace('_', ' '):<28}{value:>10.1f}")
    if arguments.json:
        arguments.json.write_text(
            json.dumps({"hardware": hardware(device), **result}, indent=2) + "\n"
        )


if __name__ == "__main__":
    main()
