"""Random numbers. Each use names its own stream, so a resumed run needs no saved generator."""

from enum import IntEnum

import numpy as np
import torch

from mlgen.core.errors import check_range

# A fit draws its background from stream 0, and restart n from stream 1 + n.
Stream = IntEnum("Stream", "WINDOWS CALIBRATION FOLDS VALIDATION PROBE", start=2**31)


def _entropy(seed: int, stream: tuple[int, ...]) -> np.random.SeedSequence:
    check_range("seed", seed, 0)
    return np.random.SeedSequence([seed, *map(int, stream)])


def seeded(seed: int, *stream: int) -> torch.Generator:
    """One of the independent streams that a seed gives, on the CPU."""
    return torch.Generator().manual_seed(int(_entropy(seed, stream).generate_state(1)[0]))


def seeded_numpy(seed: int, *stream: int) -> np.random.Generator:
    return np.random.default_rng(_entropy(seed, stream))
