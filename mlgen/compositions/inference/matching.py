"""Bottom-up matching: every composition's best instance in every area.

Large tensors are (children, members, compositions, areas), so that reductions over the two small
axes run along contiguous memory.
"""

import math
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlgen.compositions.inference.grouping import Areas
from mlgen.compositions.model.gaussians import determinant
from mlgen.compositions.model.layer import Layer, Scale
from mlgen.compositions.primitives.elements import chunk_numbers, is_compiled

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


class Symmetric(NamedTuple):
    """2x2 matrices, with each entry in a tensor of its own."""

    xx: Tensor
    xy: Tensor
    yy: Tensor

    @property
    def determinant(self) -> Tensor:
        return torch.addcmul(self.xx * self.yy, self.xy, self.xy, value=-1)

    def inverse(self) -> "Symmetric":
        scale = self.determinant.reciprocal()
        return Symmetric(self.yy * scale, -self.xy * scale, self.xx * scale)

    def widened(self, variance: float) -> "Symmetric":
        return Symmetric(self.xx + variance, self.xy, self.yy + variance)

    def times(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return torch.addcmul(self.xx * x, self.xy, y), torch.addcmul(self.xy * x, self.yy, y)


@dataclass(frozen=True)
class Pairs:
    """Every child against every member: (K, E, C, A), or shapes that broadcast to it."""

    gains: Tensor  # of matching them, if the root is at their vote
    x: Tensor  # the vote
    y: Tensor
    covariances: Symmetric  # (K, 1, C, A) of the children
    base: Tensor  # (C, A) the log ratio with no child matched

    def at(self, x: Tensor | float, y: Tensor | float, precisions: Symmetric) -> Tensor:
        """The gains about these roots."""
        dx, dy, (xx, xy, yy) = self.x - x, self.y - y, precisions
        gains = torch.addcmul(self.gains, dx, (dx * (-0.5 * xx)).addcmul_(dy, xy, value=-1))
        return gains.addcmul_(dy.square_(), yy, value=-0.5)

    def among(self, chosen: Tensor) -> "Pairs":
        """For the (S, A) compositions of each area."""

        def picked(values: Tensor) -> Tensor:
            values = values.expand(*values.shape[:-1], chosen.shape[1])
            return values.gather(-2, chosen.expand(*values.shape[:-2], -1, -1))

        gains, x, y = map(picked, (self.gains, self.x, self.y))
        return Pairs(gains, x, y, Symmetric(*map(picked, self.covariances)), picked(self.base))


class Assignment(NamedTuple):
    """Each tensor ends in (C, A)."""

    log_ratios: Tensor
    x: Tensor  # the root
    y: Tensor
    xx: Tensor  # its precision
    xy: Tensor
    yy: Tensor
    members: Tensor  # (K, C, A), like the votes
    vote_x: Tensor
    vote_y: Tensor

    def or_else(self, other: "Assignment") -> "Assignment":
        wins = other.log_ratios > self.log_ratios
        return Assignment(*(new.where(wins, old) for old, new in zip(self, other, strict=True)))


def match(layer: Layer, areas: Areas) -> Instances:
    """Children must be packed at the front of each composition, as learning leaves them."""
    used = max(1, int(layer.n_children.max()))
    if is_compiled(areas.places) and not layer.scale.shortlist:
        return _compiled(layer, areas, used)
    step = max(1, chunk_numbers(areas.places.device) // (len(layer) * used * 4))
    # Areas with few members go together, so that little work is spent on padding.
    counts, order = areas.counts.sort(stable=True)
    parts, widths = [], counts.tolist() or [1]
    for start in range(0, len(widths), step):
        counts, *members = vars(areas[order[start : start + step]]).values()
        width = widths[start : start + step][-1]
        parts.append(match_chunk(layer, Areas(counts, *(m[:, :width] for m in members)), used))
    back = order.argsort()
    found = Assignment(
        *(torch.cat(own, -1).movedim(-1, 0)[back] for own in zip(*parts, strict=True))
    )
    xx, xy, yy = Symmetric(found.xx, found.xy, found.yy).inverse()
    covariances = torch.stack([xx, xy, xy, yy], 2).unflatten(2, (2, 2))
    roots, votes = (
        torch.stack([found.x, found.y], 2),
        torch.stack([found.vote_x.mT, found.vote_y.mT], 3),
    )
    return Instances(found.log_ratios, roots, covariances, found.members.mT, votes)


def _compiled(layer: Layer, areas: Areas, used: int) -> Instances:
    from mlgen.compositions.compiled.matching import Children, Members, matched

    def arrays(*values: Tensor) -> Any:
        return (own.contiguous().numpy() for own in values)

    (of_child, of_member, base), scale = _priors(layer, areas), layer.scale
    shares, kinds = layer.types.topk(max(1, int((layer.types > 0).sum(2).max())))
    each = kinds, shares, of_child, layer.offsets, layer.loose_covariances
    widenings = WIDENING * scale.slack**2, WIDENING * scale.root_spread**2
    numbers = scale.root_spread**2, *widenings, TINY
    children = Children._make(
        [*arrays(layer.n_children, *(own[:, :used] for own in each)), *numbers]
    )
    counts = areas.present.sum(1)
    members = Members(
        *arrays(counts.argsort(stable=True), counts, of_member, areas.evidence, areas.roots)
    )
    log_ratios, *rest = map(torch.from_numpy, matched(children, members))
    return Instances(log_ratios + base.T, *rest)


def match_chunk(layer: Layer, areas: Areas, used: int) -> Assignment:
    """With a shortlist, only the compositions that look best at a glance are matched."""
    pairs, scale = _pairs(layer, areas, used), layer.scale
    centred = pairs.at(0, 0, pairs.covariances.widened(WIDENING * scale.root_spread**2).inverse())
    if not scale.shortlist or len(layer) <= scale.shortlist:
        return _assigned(pairs, centred, scale)
    # As if no two children wanted one member, or no two members one child.
    rough = pairs.base + torch.minimum(*(centred.amax(axis).relu_().sum(0) for axis in (0, 1)))
    best, chosen = rough.T.topk(scale.shortlist)
    best, chosen = best.T, chosen.T.contiguous()
    centred = centred.gather(2, chosen.expand(*centred.shape[:2], -1, -1))
    found = _assigned(pairs.among(chosen), centred, scale)
    # The others keep their rough ratios, less what those were too high by.
    rough = (rough - (best - found.log_ratios).mean(0)).minimum(found.log_ratios.amin(0))
    precision = scale.root_spread**-2
    blanks = (0, 0, precision, 0, precision, -1, 0, 0)
    rest = [rough]
    rest += [
        own.new_full((*own.shape[:-2], *rough.shape), n)
        for own, n in zip(found[1:], blanks, strict=True)
    ]
    both = zip(rest, found, strict=True)
    return Assignment(*(whole.scatter_(-2, chosen.expand_as(own), own) for whole, own in both))


def _assigned(pairs: Pairs, centred: Tensor, scale: Scale) -> Assignment:
    """Match greedily about the best anchor and about the area's centre; then improve the better."""
    precisions = pairs.covariances.inverse()

    def matched(gains: Tensor) -> Assignment:
        return _score(pairs, precisions, greedy_pairs(gains), scale.root_spread)

    doubting = pairs.covariances.widened(WIDENING * scale.slack**2).inverse()
    best = matched(_about_best_anchor(pairs, doubting, scale.root_spread)).or_else(matched(centred))
    return best.or_else(matched(_given_others(pairs, precisions, best)))


def _given_others(pairs: Pairs, precisions: Symmetric, found: Assignment) -> Tensor:
    """What each pair would add to the log ratio, if the other children stayed as they are."""
    is_matched, whole = (found.members >= 0)[:, None], Symmetric(found.xx, found.xy, found.yy)
    own = Symmetric(*(entry * is_matched for entry in precisions))
    doubt = Symmetric(*map(torch.sub, whole, own)).inverse()
    pulls = whole.times(found.x, found.y), own.times(found.vote_x[:, None], found.vote_y[:, None])
    wider = Symmetric(*map(torch.add, pairs.covariances, doubt))
    gains = pairs.at(*doubt.times(*map(torch.sub, *pulls)), wider.inverse())
    return gains.sub_((wider.determinant / pairs.covariances.determinant).log_(), alpha=0.5)


def greedy_pairs(gains: Tensor) -> Tensor:
    """(K, ...) the column that each row takes, or -1, from (K, E, ...) gains with K, E <= 16.

    Each round takes the positive pairs that are best in both their row and their column.
    """
    rows, columns = (
        torch.arange(n, dtype=torch.int32, device=gains.device) for n in gains.shape[:2]
    )
    numbers = (16 * rows[:, None] + columns).view(*gains.shape[:2], *[1] * (gains.ndim - 2))
    # A pair's number breaks ties, and can be read back from the largest key.
    keys = gains.clamp(0, 200).mul_(2**15).int()
    keys = torch.addcmul(keys << 8, numbers, keys.sign())
    taken = torch.zeros_like(keys[:, 0])
    for remaining in reversed(range(min(GREEDY_ROUNDS, *gains.shape[:2]))):
        best = keys.amax(1, keepdim=True).maximum(keys.amax(0, keepdim=True))
        wins = (keys - best).add_(1).clamp_(min=0).mul_(keys)
        taken += (won := wins.amax(1))
        if remaining:
            keys *= (1 - won.sign())[:, None]
            keys *= 1 - wins.amax(0).sign()
    return ((taken & 15) + taken.sign() - 1).long()


def _pairs(layer: Layer, areas: Areas, used: int) -> Pairs:
    types = layer.types[:, :used].transpose(0, 1).flatten(0, 1)

    def by_child(values: Tensor) -> Tensor:
        """From (A, E, T)."""
        product = types @ values.permute(2, 1, 0).flatten(1)
        return product.view(used, len(layer), *values.shape[1::-1]).transpose(1, 2)

    fits = by_child(areas.evidence).clamp(min=TINY).contiguous()
    if areas.roots.shape[2] == 1:
        x, y = areas.roots.permute(3, 1, 2, 0).contiguous()
    else:  # the branches of an OR agree on one position, in proportion to their evidence
        x, y = (
            fits.reciprocal().mul_(by_child(areas.evidence * own)) for own in areas.roots.unbind(3)
        )

    (of_child, of_member, base), covariances = _priors(layer, areas), layer.loose_covariances
    gains = fits.log_().add_(of_child.T[:used, None, :, None])
    offsets = layer.offsets[:, :used].permute(2, 1, 0)[:, :, None, :, None]
    xx, xy, _, yy = (
        covariances[:, :used].flatten(2).permute(2, 1, 0).contiguous()[:, :, None, :, None]
    )
    return Pairs(
        gains.add_(of_member.T.contiguous()[:, None]),
        *(x - offsets[0], y - offsets[1]),
        Symmetric(xx, xy, yy),
        base,
    )


def _priors(layer: Layer, areas: Areas) -> tuple[Tensor, Tensor, Tensor]:
    """The (C, K) children's and (A, E) members' parts of a pair's gain, and ``Pairs.base``."""
    variance, rate, rates = layer.scale.spread**2, layer.scale.rate, layer.clutter_rates[:, None]
    distances = (areas.places.square().sum(2) / variance).clamp(max=CLUTTER_REACH**2)
    of_member = (distances / 2 + math.log(variance)).masked_fill(~areas.present, -1e4)
    of_child = (
        layer.presence.logit().clamp(min=-1e4) - 0.5 * determinant(layer.loose_covariances).log()
    )
    absent = (1 - layer.presence).log().sum(1, keepdim=True) + rate - rates
    return of_child - rates.log(), of_member, absent + areas.counts * (rates / rate).log()


def _about_best_anchor(pairs: Pairs, precisions: Symmetric, root_spread: float) -> Tensor:
    """The gains about that one of the likeliest pairs' votes which the others agree with."""
    costs = torch.addcmul(pairs.x.square(), pairs.y, pairs.y).div_(2 * root_spread**2)
    alone, found = (pairs.gains - costs).flatten(0, 1), []
    chosen = alone.movedim(0, 2).contiguous().topk(min(ANCHORS, len(alone))).indices.movedim(2, 0)
    for x, y, cost in zip(
        *(v.flatten(0, 1).gather(0, chosen) for v in (pairs.x, pairs.y, costs)), strict=True
    ):
        found.append(torch.stack([pairs.at(x, y, precisions).amax(1).relu_().sum(0) - cost, x, y]))
    _, x, y = reduce(lambda old, new: new.where(new[0] > old[0], old), found)
    return pairs.at(x, y, precisions)


def _score(pairs: Pairs, precisions: Symmetric, members: Tensor, root_spread: float) -> Assignment:
    """The exact likelihood of the (K, C, A) assignment."""
    matched, taken = (members >= 0).to(pairs.gains)[:, None], members.clamp(min=0)[:, None]
    gains, x, y = (value.gather(1, taken) * matched for value in (pairs.gains, pairs.x, pairs.y))
    pull_x, pull_y = precisions.times(x, y)
    whole = Symmetric(*((entry * matched).sum((0, 1)) for entry in precisions)).widened(
        root_spread**-2
    )
    sum_x, sum_y = pull_x.sum((0, 1)), pull_y.sum((0, 1))
    root_x, root_y = whole.inverse().times(sum_x, sum_y)
    fit = gains.addcmul_(pull_x, x, value=-0.5).addcmul_(pull_y, y, value=-0.5).sum((0, 1))
    fit += 0.5 * (sum_x * root_x + sum_y * root_y - (whole.determinant * root_spread**4).log())
    return Assignment(fit + pairs.base, root_x, root_y, *whole, members, x[:, 0], y[:, 0])
