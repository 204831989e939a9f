"""Learning the top layer by top-down repair, once all layers are built.

Bottom-up, a top composition is judged on parts that one random grouping happened to cut. Here it
is judged as a whole tree against the primitives, which is also how a parse picks it.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from mlgen.compositions.inference.bottom_up import ascend, with_clutter
from mlgen.compositions.inference.climbing import propose
from mlgen.compositions.inference.grouping import Areas, areas_of, divide, squared_distances
from mlgen.compositions.inference.matching import TINY
from mlgen.compositions.inference.top_down import Repair, repair, sum_upwards
from mlgen.compositions.learning import growth
from mlgen.compositions.learning.em import AXIS_RANGE, BRANCH_SHARE, PRESENCE_RANGE, tidied
from mlgen.compositions.learning.growth import CLUSTER_RADIUS, Leftovers
from mlgen.compositions.learning.search import (
    PROBATION,
    LearnOptions,
    Search,
    description_lengths,
    pruned,
)
from mlgen.compositions.model.gaussians import clip_axes, outer
from mlgen.compositions.model.layer import Layer
from mlgen.compositions.model.trees import Level, unroll
from mlgen.compositions.primitives.draws import Draws
from mlgen.compositions.primitives.elements import MAX_POINTS, Elements

GROUPINGS = 4
TIGHTEST = 0.25  # in slacks
SEEDS = 8  # an iteration
CHARGE_FACTOR = 7.0  # these log ratios count every primitive, and are not tempered


def refine(
    layers: Sequence[Layer],
    search: Search,
    points: Elements,
    below: Elements,
    options: LearnOptions,
    draws: Draws,
) -> tuple[Layer, Search]:
    """One iteration on some images' primitives, and on ``GROUPINGS`` rows of instances for each."""
    top, levels = layers[-1], unroll(layers)
    rungs = [ascend(top, own, draws.permutations(len(own), own.width)) for own in below.batches()]
    found = Elements.join(rungs)
    proposals = propose(top, found, GROUPINGS)
    regions = found[::GROUPINGS]
    areas = areas_of(points, divide(points, regions), MAX_POINTS)
    # From another copy, so that a seed is not judged on the very primitives that it copies.
    parts = areas_of(below[1::GROUPINGS], divide(below[1::GROUPINGS], regions))

    trees = proposals.trees
    fits = repair(layers, levels, areas, trees, proposals.starts)
    log_ratios = fits.log_ratios.new_full((len(areas), len(top)), -torch.inf)
    joint = with_clutter(log_ratios.scatter(1, trees, fits.log_ratios), top)
    posterior = joint.softmax(1)[:, :-1]
    weights = posterior.gather(1, trees)
    clutter = areas.counts - (weights * fits.explained.sum(2)).sum(1)
    search = search.after(joint, clutter, areas)

    priors = (posterior.sum(0) + 0.5) / (len(areas) + 0.5 * len(top) + 1)
    top = _m_step(top, levels, fits, trees, weights).changed(priors=priors)
    exploring = search.in_stage < options.repair_iterations - PROBATION
    if exploring:
        roots = fits.roots[torch.arange(len(areas), device=trees.device), weights.argmax(1)]
        top = growth.with_new_children(top, _leftovers(top, parts, posterior, roots))
    if search.in_stage >= options.repair_iterations and len(levels) > 1:
        top = _tightened(top, levels[0], fits, trees, weights)
    top = tidied(top)
    charges = CHARGE_FACTOR * options.charge * description_lengths(top, len(areas))
    # The last, larger batches are no more lenient.
    charges *= max(1, 2 * len(areas) / options.areas)
    top, search = pruned(top, search, joint, charges, options, options.novelty)
    if search.in_stage >= options.repair_iterations:
        return top, search.entering("done")
    if not exploring:
        return top, search
    rows = _best_seeds(layers, parts, areas, joint)
    return growth.with_seeds(top, parts[rows]), search.with_newborn(len(rows))


def _m_step(
    top: Layer, levels: Sequence[Level], fits: Repair, trees: Tensor, weights: Tensor
) -> Layer:
    """Move each child to where it was found, and scale its presence by found over expected."""
    nodes = levels[0]
    owner = torch.nn.functional.one_hot(trees.flatten(), len(top)).T * weights.flatten()
    counts = owner @ fits.counts.flatten(0, 1)
    moves = owner @ (fits.counts[..., None] * fits.moves).flatten(0, 1).flatten(1)
    expected = owner.sum(1, keepdim=True) * sum_upwards(levels[-1].weights, levels)[0]
    places = torch.nn.functional.one_hot(nodes.places, top.presence.shape[1]).mT.to(counts)
    shifts = places @ moves.unflatten(1, (-1, 2)) / (places @ counts[..., None] + 1)

    shares = (nodes.weights * (counts + 1) / (expected + 1))[..., None]
    presence = (places @ shares)[..., 0]
    types = top.types
    if len(levels) > 1:  # a leaf is not unrolled into its branches
        types = places @ (shares * torch.nn.functional.one_hot(nodes.kinds, types.shape[2]))
        types = types * (types >= BRANCH_SHARE * presence[..., None])
        types = types / types.sum(2, keepdim=True).clamp(min=TINY)
    return top.changed(
        presence=presence.clamp(*PRESENCE_RANGE) * (top.presence > 0),
        types=torch.where(presence[..., None] > 0, types, top.types),
        offsets=top.offsets + shifts,
    )


def _tightened(top: Layer, nodes: Level, fits: Repair, trees: Tensor, weights: Tensor) -> Layer:
    """With the scatter that the children had in whole trees.

    Bottom-up, a random grouping scatters them much further. That excess becomes the looseness.
    """
    owner = torch.nn.functional.one_hot(trees.flatten(), len(top)).T * weights.flatten()
    places = torch.nn.functional.one_hot(nodes.places, top.presence.shape[1]).mT.to(owner)
    seen, moves = fits.counts.clamp(max=1).flatten(0, 1)[..., None], fits.moves.flatten(0, 1)
    powers = torch.cat([torch.ones_like(seen), moves, outer(moves).flatten(2)], 2)
    sums = places @ (owner @ (seen * powers).flatten(1)).unflatten(1, powers.shape[1:])
    counts, means, squares = (
        sums[..., :1, None] + 1,
        sums[..., 1:3],
        sums[..., 3:].unflatten(2, (2, 2)),
    )
    scatter = (squares - outer(means) / counts + TIGHTEST**2 * top.covariances) / counts
    tight = clip_axes(scatter, TIGHTEST * top.scale.slack, AXIS_RANGE[1] * top.scale.slack)
    excess = (top.covariances - tight).diagonal(0, 2, 3)[top.presence > 0].mean().clamp(min=0)
    tightened = top.changed(covariances=tight)
    tightened.scale = replace(top.scale, looseness=float(excess))
    return tightened


def _best_seeds(layers: Sequence[Layer], parts: Areas, areas: Areas, joint: Tensor) -> Tensor:
    """The areas whose own copy does best against their winner; at most one for each winner."""
    rows = (parts.counts > 0).nonzero()[:, 0]
    if not len(rows):
        return rows
    parts, top = parts[rows], layers[-1]
    trial = [*layers[:-1], growth.with_seeds(top.select(rows[:0]), parts)]
    own = torch.arange(len(rows), device=rows.device)[:, None]
    starts = parts.places.sum(1, keepdim=True) / parts.present.sum(1)[:, None, None]
    log_ratios = repair(trial, unroll(trial), areas[rows], own, starts).log_ratios
    best, winners = joint[rows].max(1, keepdim=True)
    taken = winners == torch.arange(joint.shape[1], device=rows.device)
    gains, chosen = (log_ratios - best).where(taken, -torch.inf).max(0)
    return rows[chosen[gains.topk(min(SEEDS, int(taken.any(0).sum()))).indices]]


def _leftovers(top: Layer, parts: Areas, posterior: Tensor, roots: Tensor) -> Leftovers:
    """The instances from the layer below that lie near no child of the winning composition."""
    winner = posterior.argmax(1)
    distances = squared_distances(parts.places - roots[:, None], top.offsets[winner])
    near = (distances < (CLUSTER_RADIUS * top.scale.slack) ** 2) & (top.presence[winner, None] > 0)
    return Leftovers(parts, posterior, roots, parts.present & ~near.any(2))
