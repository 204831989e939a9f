"""The search for one layer's compositions: growth, spare restarts and the final selection."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from mlgen.compositions.inference.grouping import Areas
from mlgen.compositions.learning.em import explain, m_step, tidied
from mlgen.compositions.learning.growth import Leftovers, with_new_children, with_seeds
from mlgen.compositions.model.layer import Layer
from mlgen.compositions.primitives.draws import Draws
from mlgen.core.errors import check_range

MAX_COMPOSITIONS = 256
SEEDS = 3  # an iteration, while growing
SETTLING_ITERATIONS = 5
PROBATION = 3  # iterations before a new composition can be dropped
CLEAN = {"charge": 0.3, "branches": 2, "areas": 500, "novelty": 0.0}
# Most of a photograph's edges are texture, so a part is in few areas and gains little. With
# alternatives, parts blur into each other.
CLUTTERED = {"charge": 0.005, "branches": 1, "areas": 1200, "novelty": 0.45}


@dataclass(frozen=True)
class LearnOptions:
    """How a library is learned. What is left out follows from whether the images are photographs.

    Args:
        unmodelled: a layer stops growing once at most this share of its elements is clutter.
        max_compositions: in a layer. Growth also stops here.
        spare_iterations: after that, how often a new composition is tried against the old ones.
        charge: the share of its description length that a composition must gain to be kept.
        coverage: the share of the prior that the final selection keeps (eq. 13).
        branches: the most types that one child may take; 1 leaves out OR branches.
        areas: how many are drawn for an iteration.
        repair_iterations: of learning by top-down repair, once the top layer is built.
        novelty: the share of its images' log ratio that must be lost without a top composition.
            Mere variants go, so that like things get one tree, with the same parts.
    """

    seed: int = 0
    unmodelled: float = 0.1
    max_compositions: int = 48
    spare_iterations: int = 30
    charge: Any = None
    coverage: float = 0.98
    branches: Any = None
    areas: Any = None
    repair_iterations: int = 20
    device: str | torch.device = "auto"
    novelty: Any = None

    def __post_init__(self) -> None:
        ranges = {
            "unmodelled": (0, 1),
            "max_compositions": (1, MAX_COMPOSITIONS),
            "spare_iterations": (0, 10_000),
            "charge": (0, 100),
            "coverage": (0.01, 1),
            "branches": (1, 4),
            "areas": (20, 2000),
            "novelty": (0, 1),
            "repair_iterations": (0, 10_000),
        }
        for name, (low, high) in ranges.items():
            check_range(name, getattr(self, name), low, high)

    def completed(self, are_cluttered: bool) -> "LearnOptions":
        usual: Any = CLUTTERED if are_cluttered else CLEAN
        return replace(self, **{k: v for k, v in usual.items() if getattr(self, k) is None})


@dataclass(frozen=True)
class Search:
    """Where the search stands. With the layer, it is enough to continue."""

    stage: str = "grow"  # then "spare", "settle" and "done"; at the top, "repair" before "done"
    iteration: int = 0  # within the layer
    stage_start: int = 0
    born: tuple[int, ...] = ()  # the iteration in which each composition was seeded
    log_ratio: float = 0.0  # the mean over the last iteration's areas
    unmodelled: float = 1.0

    def after(self, joint: Tensor, clutter: Tensor, areas: Areas) -> "Search":
        """One iteration on, with its (A, C + 1) log joint and (A,) counts of clutter."""
        share = float(clutter.sum() / areas.counts.sum())
        log_ratio = float(joint.logsumexp(1).mean())
        return replace(self, iteration=self.iteration + 1, log_ratio=log_ratio, unmodelled=share)

    def with_newborn(self, count: int) -> "Search":
        return replace(self, born=self.born + (self.iteration,) * count)

    def entering(self, stage: str) -> "Search":
        return replace(self, stage=stage, stage_start=self.iteration)

    @property
    def in_stage(self) -> int:
        return self.iteration - self.stage_start


def advance(
    layer: Layer, search: Search, areas: Areas, options: LearnOptions, draws: Draws
) -> tuple[Layer, Search]:
    """One iteration of EM on freshly drawn areas, with the changes of structure that are due."""
    if not len(layer):
        layer = with_seeds(layer, areas[draw_seeds(areas, areas.counts > 0, 1, draws)])
        search = search.with_newborn(1)
    explanation = explain(layer, areas)
    clutter = explanation.clutter_counts
    search = search.after(explanation.joint, clutter, areas)
    layer = m_step(layer, explanation, options.branches)
    if search.stage == "settle":
        if search.in_stage < SETTLING_ITERATIONS:
            return tidied(layer), search
        return final_selection(tidied(layer), options.coverage), search.entering("done")

    layer = tidied(with_new_children(layer, Leftovers.of(explanation)))
    charges = options.charge * description_lengths(layer, len(areas))
    if search.stage == "spare":
        layer, search = pruned(layer, search, explanation.joint, charges, options)
        if search.in_stage >= options.spare_iterations + PROBATION:
            return layer, search.entering("settle")
    elif search.unmodelled <= options.unmodelled or len(layer) >= options.max_compositions:
        search = search.entering("spare")

    if search.stage == "grow":
        count = min(SEEDS, 1 + search.iteration // 3, options.max_compositions - len(layer))
    else:
        count = 2 * int(search.in_stage < options.spare_iterations)
    rows = draw_seeds(areas, (clutter / areas.counts) ** 2, count, draws)
    return with_seeds(layer, areas[rows]), search.with_newborn(len(rows))


def draw_seeds(areas: Areas, need: Tensor, count: int, draws: Draws) -> Tensor:
    """Areas in proportion to their ``need``. One with a single element shows no structure."""
    weights = (need + 1e-4).log() - 30 * (areas.counts < 2)
    return (weights + draws.gumbel(len(areas))).topk(min(count, len(areas))).indices


def description_lengths(layer: Layer, n_areas: int) -> Tensor:
    """(C,) nats that a composition must gain to be kept."""
    return (1 + layer.n_children) * 0.5 * math.log(n_areas + 1)


def pruned(
    layer: Layer,
    search: Search,
    joint: Tensor,
    charges: Tensor,
    options: LearnOptions,
    novelty: float = 0,
) -> tuple[Layer, Search]:
    """Drop the least useful compositions, while they gain less than their charge or are too many.

    Args:
        joint: (A, C + 1) log prior and likelihood ratio, with the clutter pattern last.
    """
    age = search.iteration - torch.tensor(search.born, device=joint.device)
    on_trial, kept = age < PROBATION, torch.ones_like(age, dtype=torch.bool)
    joint = joint.double().clone()
    while (candidates := kept & ~on_trial).sum() > 1:
        worth = (_removal_costs(joint) - charges).masked_fill(~candidates, torch.inf)
        if candidates.sum() <= options.max_compositions:
            own = joint.logsumexp(1) @ joint.softmax(1)[:, :-1]
            worth = worth.masked_fill(worth > novelty * own.relu(), torch.inf)
        least, worst = worth.min(0)
        if least == torch.inf:
            break
        kept[worst], joint[:, worst] = False, -torch.inf
    born = tuple(at for at, keep in zip(search.born, kept.tolist(), strict=True) if keep)
    return _keeping(layer, kept), replace(search, born=born)


def _removal_costs(joint: Tensor) -> Tensor:
    """(C,) the log likelihood lost without each composition, once the others share its prior."""
    posterior = joint.softmax(1)
    losses = -(-posterior).log1p()
    # Where one composition is nearly certain, 1 - posterior would round to zero.
    best = joint.argmax(1, keepdim=True)
    others = joint.scatter(1, best, -torch.inf).logsumexp(1, keepdim=True)
    losses.scatter_(1, best, joint.logsumexp(1, keepdim=True) - others)
    return (losses.sum(0) - posterior.sum(0))[:-1]


def final_selection(layer: Layer, coverage: float) -> Layer:
    """The fewest compositions that hold ``coverage`` of their total prior, likeliest first."""
    priors, order = (layer.priors / layer.priors.sum()).sort(descending=True, stable=True)
    priors = priors.cpu()  # a GPU's running sum is not repeatable
    return _keeping(layer, order[: int((priors.cumsum(0) - priors < coverage).sum())])


def _keeping(layer: Layer, rows: Tensor) -> Layer:
    kept = layer.select(rows)
    return kept.changed(priors=kept.priors * layer.priors.sum() / kept.priors.sum())
