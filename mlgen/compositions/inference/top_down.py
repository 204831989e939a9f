"""Top-down repair: a whole tree is fitted to the primitives, whatever the grouping was.

The tree is unrolled to its leaves. Their Gaussians add up to the intensity of a Poisson process,
so a leaf is matched softly and no assignment has to be searched for. EM alternates between
sharing out the primitives and moving the nodes, which is exact message passing in a Gaussian tree.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad

from mlgen.compositions.inference.grouping import Areas
from mlgen.compositions.inference.leaves import CompiledLeaves, Leaves
from mlgen.compositions.model.gaussians import (
    by_entry,
    determinant,
    identity,
    inverse,
    product,
    times,
)
from mlgen.compositions.model.layer import Layer
from mlgen.compositions.model.trees import Level
from mlgen.compositions.primitives.elements import chunk_numbers, is_compiled
from mlgen.core.devices import sum_into

BLUR_RATIO = 1.5
MAX_BLURS = 12
LEAST_CLUTTER = 0.15  # the share of the primitives that no leaf is expected to explain


@dataclass(frozen=True)
class Fit:
    """B trees after fitting. The lists run from the root's children down to the leaves."""

    log_ratios: Tensor  # (B,) against pure clutter
    roots: Tensor  # (B, 2)
    moves: list[Tensor]  # (B, M, 2) of each node from its mean about the root
    counts: list[Tensor]  # (B, M) how many primitives lie under each node
    explained: Tensor  # (B, E) the share of each primitive that the leaves take
    leaves: Tensor  # (B, E) the one that takes most of each primitive


@dataclass(frozen=True)
class Repair:
    """R fits in each of A areas: the fields of ``Fit``, for the root's children only."""

    log_ratios: Tensor  # (A, R)
    roots: Tensor  # (A, R, 2)
    moves: Tensor  # (A, R, M, 2)
    counts: Tensor  # (A, R, M)
    explained: Tensor  # (A, R, E)


def repair(
    layers: Sequence[Layer], levels: Sequence[Level], areas: Areas, trees: Tensor, starts: Tensor
) -> Repair:
    """Fit ``trees`` (A, R), from roots at ``starts`` (A, R, 2), to each area's primitives."""
    rows = torch.arange(len(areas), device=trees.device).repeat_interleave(trees.shape[1])
    flat, sizes = trees.flatten(), [(level.weights > 0).sum(1) for level in levels]
    step = max(1, 4 * chunk_numbers(trees.device) // (int(sizes[-1].max()) * areas.places.shape[1]))
    # Trees of like size go together, so that little work is spent on padding.
    order, parts = sizes[-1][flat].argsort(stable=True), []
    for chunk in order.split(step):
        which = flat[chunk]
        widths = [int(size[which].max()) for size in sizes]
        cut = [level[which, :width] for level, width in zip(levels, widths, strict=True)]
        fit = fit_trees(layers, cut, areas[rows[chunk]], starts.flatten(0, 1)[chunk])
        spare = levels[0].weights.shape[1] - widths[0]
        moves, counts = pad(fit.moves[0], (0, 0, 0, spare)), pad(fit.counts[0], (0, spare))
        parts.append((fit.log_ratios, fit.roots, moves, counts, fit.explained))
    back = order.argsort()
    columns = (torch.cat(column)[back] for column in zip(*parts, strict=True))
    return Repair(*(column.unflatten(0, trees.shape) for column in columns))


def fit_trees(
    layers: Sequence[Layer], levels: Sequence[Level], areas: Areas, starts: Tensor, steps: int = 1
) -> Fit:
    """One tree to each of B areas, with so many ``steps`` of EM at each blur."""
    leaves = levels[-1]
    # Pure clutter: as many primitives as there are, evenly over a disc of the hierarchy's spread.
    found, mass = areas.counts[:, None].clamp(min=1), leaves.weights.sum(1, keepdim=True)
    clutter = found / (4 * math.pi * sum(layer.scale.spread**2 for layer in layers))
    share = (1 - mass / found).clamp(min=LEAST_CLUTTER)  # as in eq. 12

    sharing = (CompiledLeaves if is_compiled(starts) else Leaves)(leaves, areas, share * clutter)
    parents = levels[-2].weights.shape[1] if len(levels) > 1 else 1
    moves, cost = [starts[:, None].expand(-1, parents, -1)], starts.new_zeros(())
    for blur in sorted(steps * _blurs(layers), reverse=True):
        shares = sharing.shared_out(moves[-1], blur, False)
        moves, cost = move_nodes(
            levels, shares.information, shares.pull, layers[-1].scale.root_spread
        )
    shares = sharing.shared_out(moves[-1], 0.0, True)

    gain = ((shares.intensity / clutter).log() * areas.present).sum(1)
    root, *moves = *moves, leaves.inherited(moves[-1])
    log_ratios = gain - (mass - (1 - share) * found)[:, 0] - cost
    moves, explained = [move - root for move in moves], 1 - share * clutter / shares.intensity
    return Fit(
        log_ratios,
        root[:, 0],
        moves,
        sum_upwards(shares.counts, levels),
        explained,
        shares.likeliest,
    )


def _blurs(layers: Sequence[Layer]) -> list[float]:
    """Added to the leaves' deviations in turn: first the large parts move, then the small ones."""
    first, last = 0.8 * layers[-1].scale.slack, 0.5 * layers[0].scale.slack
    count = max(3, min(MAX_BLURS, 1 + round(math.log(first / last, BLUR_RATIO))))
    return [first * (last / first) ** (step / (count - 1)) for step in range(count)] + [0.0]


def sum_upwards(of_leaves: Tensor, levels: Sequence[Level]) -> list[Tensor]:
    """For each level, the (B, M) sums over each node's leaves."""
    sums = [of_leaves]
    for above, level in reversed(list(pairwise(levels))):
        sums.insert(0, sum_into(sums[0], level.parents, above.weights.shape[1]))
    return sums


def move_nodes(
    levels: Sequence[Level], information: Tensor, pull: Tensor, root_spread: float
) -> tuple[list[Tensor], Tensor]:
    """Posterior mean moves of the root and of each level but the leaves, which move with theirs.

    The Gaussian messages are those to the leaves' parents. Also returns the (B,) cost of the moves
    under the prior, with the Occam factor of integrating them out.
    """
    eye, inner = identity(pull), levels[:-1]
    covariances = [(root_spread**2 * eye).expand(len(pull), 1, 2, 2)]
    covariances += [by_entry(level.covariances) for level in inner]
    messages: list[tuple[Tensor, ...]] = []
    for depth, covariance in reversed(list(enumerate(covariances))):
        if depth < len(inner):
            information = sum_into(information, inner[depth].parents, covariance.shape[1])
            pull = sum_into(pull, inner[depth].parents, covariance.shape[1])
        information, pull = by_entry(information), by_entry(pull)
        damping = inverse(product(information, covariance).add_(eye))
        information, pull = product(damping, information), times(damping, pull)
        messages.insert(0, (information, pull, damping))

    moves: list[Tensor] = []
    cost = pull.new_zeros(len(pull))
    for depth, (information, pull, damping) in enumerate(messages):
        inherited = (
            by_entry(inner[depth - 1].inherited(moves[-1])) if depth else torch.zeros_like(pull)
        )
        force = pull - times(information, inherited)
        own = times(covariances[depth], force)
        cost = cost + 0.5 * ((force * own).sum(2) - determinant(damping).log()).sum(1)
        moves.append(inherited + own)
    return moves, cost
