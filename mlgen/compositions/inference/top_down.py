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
from mlgen.compositions.model.gaussians import determinant, identity, inverse, product, times
from mlgen.compositions.model.layer import Layer
from mlgen.compositions.model.trees import Level
from mlgen.compositions.primitives.elements import chunk_numbers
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
    densities: Tensor  # (B, M, E) each leaf's part of the intensity at each primitive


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
    layers: Sequence[Layer], levels: Sequence[Level], areas: Areas, starts: Tensor
) -> Fit:
    """One tree to each of B areas."""
    leaves = levels[-1]
    x, y = areas.places.unbind(2)
    powers = torch.stack([torch.ones_like(x), x, y, x * x, x * y, y * y], 1)
    fits = (leaves.weights[..., None] * leaves.types) @ areas.evidence.mT
    # Pure clutter: as many primitives as there are, evenly over a disc of the hierarchy's spread.
    found, mass = areas.counts[:, None].clamp(min=1), leaves.weights.sum(1, keepdim=True)
    clutter = found / (4 * math.pi * sum(layer.scale.spread**2 for layer in layers))
    share = (1 - mass / found).clamp(min=LEAST_CLUTTER)  # as in eq. 12

    moves, cost = [starts[:, None].expand_as(leaves.means)], starts.new_zeros(())
    blurs = _blurs(layers)
    for step, blur in enumerate((*blurs, 0.0)):
        precisions = inverse(leaves.covariances + blur**2 * identity(x))
        densities = _densities(leaves.means + moves[-1], precisions, powers).mul_(fits)
        intensity = densities.sum(1) + share * clutter
        moments = densities @ (powers[:, :3] / intensity[:, None]).mT
        if step < len(blurs):
            pull = times(precisions, moments[..., 1:] - moments[..., :1] * leaves.means)
            information = moments[..., :1, None] * precisions
            moves, cost = move_nodes(levels, information, pull, layers[-1].scale.root_spread)

    gain = ((intensity / clutter).log() * areas.present).sum(1)
    counts = sum_upwards(moments[..., 0], levels)
    root, *moves = moves
    log_ratios = gain - (mass - (1 - share) * found)[:, 0] - cost
    moves, explained = [move - root for move in moves], 1 - share * clutter / intensity
    return Fit(log_ratios, root[:, 0], moves, counts, explained, densities)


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


def _densities(means: Tensor, precisions: Tensor, powers: Tensor) -> Tensor:
    """(B, M, E) Gaussian densities, as one product with the powers of the positions."""
    pull = times(precisions, means)
    constant = 0.5 * (determinant(precisions).log() - (pull * means).sum(-1)) - math.log(math.tau)
    xx, xy, _, yy = precisions.flatten(-2).unbind(-1)
    terms = torch.stack([constant, *pull.unbind(-1), -0.5 * xx, -xy, -0.5 * yy], -1)
    return (terms @ powers).clamp_(min=-50).exp_()  # the floor avoids slow denormal numbers


def move_nodes(
    levels: Sequence[Level], information: Tensor, pull: Tensor, root_spread: float
) -> tuple[list[Tensor], Tensor]:
    """Posterior mean moves of the root and of each level, given the leaves' Gaussian messages.

    A leaf moves with its parent: its own scatter is in its density. Also returns the (B,) cost of
    the moves under the prior, with the Occam factor of integrating them out.
    """
    eye = identity(pull)
    covariances = [(root_spread**2 * eye).expand(len(pull), 1, 2, 2)]
    covariances += [level.covariances for level in levels[:-1]]
    messages = []
    for level, covariance in zip(reversed(levels), reversed(covariances), strict=True):
        information = sum_into(information, level.parents, covariance.shape[1])
        pull = sum_into(pull, level.parents, covariance.shape[1])
        damping = inverse(eye + product(information, covariance))
        information, pull = product(damping, information), times(damping, pull)
        messages.append((information, pull, damping))

    moves, inherited, cost = [], torch.zeros_like(pull), pull.new_zeros(len(pull))
    for level, covariance, (information, pull, damping) in zip(
        levels, covariances, reversed(messages), strict=True
    ):
        force = pull - times(information, inherited)
        own = times(covariance, force)
        cost = cost + 0.5 * ((force * own).sum(2) - determinant(damping).log()).sum(1)
        moves.append(inherited + own)
        inherited = moves[-1].gather(1, level.parents[..., None].expand(-1, -1, 2))
    return [*moves, inherited], cost
