"""The order in which EM fits things."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mlgen.templates.fitting.classes.seeding import graph_start
from mlgen.templates.fitting.registration import Registrar
from mlgen.templates.fitting.start import patch_start, random_start
from mlgen.templates.scoring.chunks import Chunks
from mlgen.templates.scoring.parameters import PRIORS

Start = Callable[[Chunks, Callable[[Chunks], Registrar], torch.Generator], Tensor]


@dataclass(frozen=True)
class Stage:
    """A run of EM with the background deviations fixed.

    Attributes:
        held: the parameters that the stage leaves as they are.
        sigmas: turns the templates' measured deviations into those to use; None keeps 1/sqrt(n).
        max_rounds: the stage is repeated, measuring anew, until the deviations settle.
        features_only: maximize the likelihood of the correlations, not of the data.
        exact: let each deviation follow its template, from the background's shrunk moment.
        reseeds: the stage is repeated with new templates for those that emptied or merged.
    """

    name: str
    held: tuple[str, ...] = ()
    sigmas: Callable[[Tensor], Tensor] | None = None
    max_rounds: int = 1
    features_only: bool = False
    exact: bool = False
    reseeds: bool = False


def _pooled(sigmas: Tensor) -> Tensor:
    return sigmas.square().mean().sqrt().repeat(len(sigmas))


# Against independent pixels any window looks like a template, which would empty the null.
IID_STAGE = Stage("iid", held=("null",))
SEEDING_STAGE = replace(IID_STAGE, reseeds=True, max_rounds=3)
HELD_STAGE = replace(IID_STAGE, held=("templates", "null"))
# Equal spreads give a patch to the nearest subspace, which follows the start's classes best.
ANCHORED_STAGE = replace(IID_STAGE, held=("templates", "spreads", "null"))
SHARED_STAGE = Stage("shared_sigma", sigmas=_pooled, max_rounds=10)
FINAL_STAGE = Stage("own_sigma", held=("templates",), sigmas=torch.clone)
# Under a smooth background, free weights and priors drift to a few templates and poses.
RATES_STAGE = replace(FINAL_STAGE, held=("templates", "weights", *PRIORS))
EXACT_STAGE = Stage("exact_sigma", exact=True)


@dataclass(frozen=True)
class Schedule:
    """A start and its stages. The i.i.d. background needs only the first stage."""

    start: Start
    stages: tuple[Stage, ...]


def _from_graph(anchored: bool) -> Start:
    return lambda chunks, _, generator: graph_start(chunks, generator, anchored)


SCHEDULES = {
    # Under a smooth background the shared stage merges the templates, so the default skips it.
    "distinct": Schedule(patch_start, (SEEDING_STAGE, RATES_STAGE)),
    "exact": Schedule(patch_start, (SEEDING_STAGE, EXACT_STAGE)),
    "iid": Schedule(patch_start, (IID_STAGE,)),
    "paper": Schedule(random_start, (IID_STAGE, SHARED_STAGE, FINAL_STAGE)),
    "fixed": Schedule(patch_start, (HELD_STAGE, RATES_STAGE)),
    "graph": Schedule(_from_graph(anchored=False), (SEEDING_STAGE, RATES_STAGE)),
    # Left free, EM would trade the graph's classes for ones that one subspace each fits better.
    "anchored": Schedule(_from_graph(anchored=True), (ANCHORED_STAGE, RATES_STAGE)),
    "features": Schedule(patch_start, (Stage("features", features_only=True),)),
}
