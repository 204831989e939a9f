"""Mini-batch EM: each iteration moves the parameters part of the way to a random batch's own.

The batch and the step follow from the seed and the history, so a resumed run needs nothing more.
"""

import zlib

import numpy as np
import torch
from torch import Tensor

from mlgen.core.images.patches import Patches
from mlgen.core.images.ranges import IMAGE
from mlgen.core.seeds import seeded_numpy
from mlgen.templates.fitting.report import StageResult
from mlgen.templates.scoring.densities import mean_correlation, solve_rate
from mlgen.templates.scoring.parameters import Parameters
from mlgen.templates.sphere import standardize

# Below 1, so that a template which the first batch lacks keeps some weight.
FIRST_STEP = 0.9
HALF_LIFE = 20  # iterations until the step is half of that


def draw_batch(patches: Patches, count: int, seed: int, so_far: StageResult) -> Patches:
    stage = zlib.crc32(so_far.stage.encode())
    random = seeded_numpy(seed, so_far.restart, stage, so_far.round, len(so_far.log_ratios))
    return patches.take(np.sort(random.choice(len(patches), count, replace=False, shuffle=False)))


def step_size(done: int) -> float:
    return FIRST_STEP / (1 + done / HALF_LIFE)


def blend(old: Parameters, new: Parameters, step: float, may_negate: bool = True) -> Parameters:
    """As if the statistics were averaged: a template moves by its share of the patches."""
    dtype, old, new = old.templates.dtype, old.map(Tensor.double), new.map(Tensor.double)
    weights = torch.lerp(old.weights, new.weights, step)
    steps = step * new.weights / weights
    # Under the published score, the batch may have negated a template, with its rate.
    signs = torch.where(((old.templates * new.templates).sum(IMAGE) < 0) & may_negate, -1, 1)
    means = torch.lerp(mean_correlation(old.rates), signs * mean_correlation(new.rates), steps)
    signed = signs.view(-1, 1, 1, 1) * new.templates
    templates = torch.lerp(old.templates, signed, steps.view(-1, 1, 1, 1))
    null = old.null
    if null is not None and new.null is not None:
        weight = torch.lerp(null[0], new.null[0], step)
        variance = torch.lerp(1 / null[1], 1 / new.null[1], step * new.null[0] / weight)
        null = torch.cat([torch.stack([weight, 1 / variance]), null[2:]])
    templates = standardize(templates) * torch.where(means < 0, -1, 1).view(-1, 1, 1, 1)
    priors = {k: torch.lerp(v, new.priors[k], steps[:, None]) for k, v in old.priors.items()}
    blended = Parameters(
        templates, weights, solve_rate(means.abs()), new.sigmas, **priors, null=null
    )
    return blended.map(lambda value: value.to(dtype))
