"""The parsing of jittered letters, for some number of them and for ten times as many."""

import statistics
from collections import deque
from collections.abc import Iterator

import torch
from torch import Tensor

import mlgen
from benchmarks.timing import Result, Settings, seconds
from mlgen.data.letters import LETTERS, render_letters

IMAGES = 2600


def measure(settings: Settings) -> Iterator[Result]:
    path, device, count = settings.library, settings.device, max(10, settings.patches or IMAGES)
    library = mlgen.compose(render_letters(), device=device) if path is None else mlgen.load(path)
    if not isinstance(library, mlgen.CompositionLibrary):
        raise mlgen.InputError(f"{path} holds no library of compositions")
    alphabets = [render_letters(jitter_seed=seed) for seed in range(-(-count // len(LETTERS)))]
    images = torch.cat(alphabets)[:count]
    library.to(device).parse(alphabets[0])

    def parse(some: Tensor) -> float:
        return seconds(lambda: deque(library.iter_parses(some), maxlen=0), device)

    # Half of the tenths go before the whole and half after, so that drift does not favour one.
    tenths = images.tensor_split(10)
    before, whole, after = list(map(parse, tenths[:5])), parse(images), list(map(parse, tenths[5:]))
    features = seconds(lambda: library(images), device)
    yield Result(
        f"parsing: {count:,} letters of 64x64",
        {"parses": whole, "a tenth of them": statistics.mean(before + after), "features": features},
        {"parses a second": count / whole, "features a second": count / features},
    )
