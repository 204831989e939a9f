"""Bottom-up matching: every composition's best instance in every area.

Large tensors are (children, members, compositions, areas), so that reductions over the two small
axes run along contiguous memory.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from mlgen.compositions.inference.grouping import Areas
from mlgen.compositions.model.gaussians import determinant, identity, inverse, times
from mlgen.compositions.model.layer import Layer
from mlgen.compositions.primitives.elements import chunk_numbers

ANCHORS = 3
WIDENING = 0.3  # the share of a guessed root's variance that its children allow for
CLUTTER_REACH = 3.0  # in deviations; the clutter's density stays level beyond it
GREEDY_ROUNDS = 4
TINY = 1e-20


@dataclass(frozen=True)
class Instances:
    """C compositions in A areas. Positions are relative to the area's centre."""

    log_ratios: Tensor  # (A, C) against pure clutter, with the root integrated out
    roots: Tensor  # (A, C, 2) the posterior mean
    root_covariances: Tensor  # (A, C, 2, 2)
    members: Tensor  # (A, C, K) the member that each child took, or -1
    votes: Tensor  # (A, C, K, 2) where that member puts the root


@dataclass(frozen=True)
class Pairs:
    """Every child against every member: (K, E, C, A), or shapes that broadcast to it."""

    gains: Tensor  # of matching them, if the root is at their vote
    x: Tensor  # the vote
    y: Tensor

    def at(self, root: Tensor, covariances: Tensor) -> Tensor:
        """The gains about roots (K or 1, C, A, 2), under covariances (K, C, A or 1, 2, 2)."""
        xx, xy, _, yy = inverse(covariances).flatten(-2).movedim(-1, 0).contiguous()[:, :, None]
        x, y = root.movedim(-1, 0).contiguous()[:, :, None]
        dx, dy = self.x - x, self.y - y
        gains = torch.addcmul(self.gains, dx, (dx * (-0.5 * xx)).addcmul_(dy, -xy))
        return gains.addcmul_(dy.square_(), -0.5 * yy)


def match(layer: Layer, areas: Areas) -> Instances:
    """Children must be packed at the front of each composition, as learning leaves them."""
    used = max(1, int(layer.n_children.max()))
    step = max(1, chunk_numbers(areas.places.device) // (len(layer) * used * 6))
    # Areas with few members go together, so that little work is spent on padding.
    order = areas.counts.argsort(stable=True)
    parts = []
    for rows in order.split(step):
        chunk = areas[rows]
        width = int(chunk.counts.max()) if len(rows) else 1
        counts, *members = vars(chunk).values()
        parts.append(match_chunk(layer, Areas(counts, *(m[:, :width] for m in members)), used))
    columns = zip(*(vars(part).values() for part in parts), strict=True)
    back = order.argsort()
    return Instances(*(torch.cat(column)[back] for column in columns))


def match_chunk(layer: Layer, areas: Areas, used: int) -> Instances:
    """Match greedily about the best anchor and about the area's centre; then improve the better."""
    covariances = layer.covariances[:, :used].transpose(0, 1)[:, :, None]
    pairs, scale = _pairs(layer, areas, used), layer.scale

    def matched(gains: Tensor) -> Instances:
        return _score(layer, areas, pairs, greedy_pairs(gains))

    def widened(doubt: float) -> Tensor:
        return covariances + WIDENING * doubt**2 * identity(covariances)

    anchor = _best_anchor(pairs, widened(scale.slack), scale.root_spread)
    anchored = matched(pairs.at(anchor, widened(scale.slack)))
    centred = matched(pairs.at(torch.zeros_like(anchor), widened(scale.root_spread)))
    best = _better(anchored, centred)
    return _better(best, matched(_given_others(pairs, covariances, best)))


def _given_others(pairs: Pairs, covariances: Tensor, found: Instances) -> Tensor:
    """What each pair would add to the log ratio, if the other children stayed as they are."""
    own = inverse(covariances) * (found.members >= 0).permute(2, 1, 0)[..., None, None]
    information = inverse(found.root_covariances.transpose(0, 1))
    pull = times(information, found.roots.transpose(0, 1))
    doubt = inverse(information - own)
    roots = times(doubt, pull - times(own, found.votes.permute(2, 1, 0, 3)))
    widening = determinant(covariances + doubt) / determinant(covariances)
    return pairs.at(roots, covariances + doubt).sub_(0.5 * widening.log()[:, None])


def _better(first: Instances, second: Instances) -> Instances:
    wins = second.log_ratios > first.log_ratios
    both = zip(vars(first).values(), vars(second).values(), strict=True)
    return Instances(*(b.where(wins[(..., *[None] * (a.ndim - 2))], a) for a, b in both))


def greedy_pairs(gains: Tensor) -> Tensor:
    """(K, ...) the column that each row takes, or -1, from (K, E, ...) gains.

    Each round takes the positive pairs that are best in both their row and their column.
    """
    rows, columns = gains.shape[:2]
    numbers = torch.arange(rows * columns, dtype=torch.int32, device=gains.device)
    numbers = numbers.view(rows, columns, *[1] * (gains.ndim - 2))
    # A pair's number breaks ties, and can be read back from the largest key.
    keys = (gains.clamp(0, 200) * (2**23 // (rows * columns))).int()
    keys = keys * (rows * columns) + numbers * keys.sign()
    taken = torch.full_like(keys[:, 0], -1)
    for remaining in reversed(range(GREEDY_ROUNDS)):
        best, of_column = keys.amax(1), keys.amax(0)
        column = best % columns
        wins = (best > 0) & (of_column.gather(0, column.long()) == best)
        taken = torch.where(wins, column, taken)
        if remaining:
            row = (of_column // columns % rows).long()
            keys *= (~wins).int()[:, None]
            keys *= (best.gather(0, row) != of_column).int()[None]
    return taken.long()


def _pairs(layer: Layer, areas: Areas, used: int) -> Pairs:
    types = layer.types[:, :used].transpose(0, 1)[:, None]
    evidence = areas.evidence.permute(1, 2, 0)
    fits = (types @ evidence.contiguous()).clamp_(min=TINY)
    roots = areas.roots.permute(3, 1, 2, 0)
    if roots.shape[2] == 1:
        x, y = roots.contiguous()
    else:  # the branches of an OR agree on one position, in proportion to their evidence
        x, y = (types @ (evidence * along).contiguous() / fits for along in roots)

    variance = layer.scale.spread**2
    distances = (areas.places.square().sum(2) / variance).clamp(max=CLUTTER_REACH**2)
    of_member = (distances / 2 + math.log(variance)).masked_fill(~areas.present, -1e4)
    of_child = layer.presence.logit().clamp(min=-1e4) - 0.5 * determinant(layer.covariances).log()
    of_child = of_child - layer.clutter_rates.log()[:, None]
    gains = fits.log_().add_(of_child.T[:used, None, :, None])
    offsets = layer.offsets[:, :used].permute(2, 1, 0)[:, :, None, :, None]
    return Pairs(gains.add_(of_member.T.contiguous()[:, None]), x - offsets[0], y - offsets[1])


def _best_anchor(pairs: Pairs, covariances: Tensor, root_spread: float) -> Tensor:
    """(1, C, A, 2): of the likeliest pairs' votes, the one that the others agree with."""
    alone = pairs.gains - (pairs.x.square() + pairs.y.square()) / (2 * root_spread**2)
    chosen = alone.flatten(0, 1).topk(min(ANCHORS, len(alone) * alone.shape[1]), 0).indices
    anchors = torch.stack([v.flatten(0, 1).gather(0, chosen) for v in (pairs.x, pairs.y)], -1)
    gains = (pairs.at(anchor[None], covariances) for anchor in anchors)
    support = torch.stack([each.amax(1).clamp_(min=0).sum(0) for each in gains])
    best = (support - anchors.square().sum(-1) / (2 * root_spread**2)).max(0).indices
    return anchors.gather(0, best[None, ..., None].expand(-1, -1, -1, 2))


def _score(layer: Layer, areas: Areas, pairs: Pairs, members: Tensor) -> Instances:
    """The exact likelihood of the (K, C, A) assignment."""
    matched, taken = (members >= 0).to(pairs.gains), members.clamp(min=0)[:, None]
    gains, x, y = (value.gather(1, taken)[:, 0] * matched for value in vars(pairs).values())
    precisions = inverse(layer.covariances[:, : len(members)])
    xx, xy, _, yy = precisions.flatten(-2).permute(2, 1, 0)[..., None]
    pull_x, pull_y = xx * x + xy * y, xy * x + yy * y
    pull = torch.stack([pull_x.sum(0), pull_y.sum(0)], -1)
    variance = layer.scale.root_spread**2
    information = (matched.permute(1, 2, 0) @ precisions.flatten(-2)).unflatten(-1, (2, 2))
    covariance = inverse(information + identity(pull) / variance)
    root = times(covariance, pull)
    fit = (gains - 0.5 * (pull_x * x + pull_y * y)).sum(0) + 0.5 * (pull * root).sum(-1)
    fit += 0.5 * determinant(covariance / variance).log()

    rate, rates = layer.scale.rate, layer.clutter_rates
    absent = (1 - layer.presence).log().sum(1) + rate - rates
    log_ratios = fit.T + absent + areas.counts[:, None] * (rates / rate).log()
    members, votes = members.permute(2, 1, 0), torch.stack([x, y], -1).permute(2, 1, 0, 3)
    return Instances(log_ratios, root.transpose(0, 1), covariance.transpose(0, 1), members, votes)
