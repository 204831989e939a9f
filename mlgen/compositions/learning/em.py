"""EM for one layer: the posterior over its compositions, and the M step."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from mlgen.compositions.inference.bottom_up import with_clutter
from mlgen.compositions.inference.grouping import Areas
from mlgen.compositions.inference.matching import TINY, Instances, match
from mlgen.compositions.model.gaussians import clip_axes, identity
from mlgen.compositions.model.layer import MAX_CHILDREN, Layer
from mlgen.core.devices import sum_into

PRESENCE_RANGE = (0.02, 0.95)
DROP_BELOW = 0.15  # a child's presence
BRANCH_SHARE = 0.2  # of a child's matches, for a type to be one of its branches
PRIOR_AREAS = 3.0  # the weight of the prior on covariances
AXIS_RANGE = (0.5, 2.0)  # in slacks


@dataclass(frozen=True)
class Explanation:
    """The E step: how a layer explains A areas."""

    areas: Areas
    instances: Instances
    joint: Tensor  # (A, C + 1) log prior and likelihood ratio, with the clutter pattern last

    @property
    def posterior(self) -> Tensor:
        return self.joint.softmax(1)

    @property
    def clutter_counts(self) -> Tensor:
        """(A,) the expected number of elements that no child takes."""
        matched = (self.instances.members >= 0).sum(2)
        return self.areas.counts - (self.posterior[:, :-1] * matched).sum(1)


def explain(layer: Layer, areas: Areas) -> Explanation:
    instances = match(layer, areas)
    return Explanation(areas, instances, with_clutter(instances.log_ratios, layer))


def m_step(layer: Layer, explanation: Explanation, branches: int) -> Layer:
    instances, slack = explanation.instances, layer.scale.slack
    posterior = explanation.posterior[:, :-1]
    unused = MAX_CHILDREN - instances.members.shape[2]
    members = pad(instances.members, (0, unused), value=-1)
    weights = posterior[..., None] * (members >= 0)
    totals, counts = posterior.sum(0), weights.sum(0)

    errors = pad(instances.votes, (0, 0, 0, unused)).sub_(instances.roots[:, :, None])
    errors, by_child = errors.movedim(0, 3).contiguous(), weights.movedim(0, 2).contiguous()
    shifts = (errors * by_child[:, :, None]).sum(3) / (counts[..., None] + 0.01)
    errors -= shifts[..., None]
    of_roots = by_child @ instances.root_covariances.flatten(2).transpose(0, 1)
    scatter = (errors * by_child[:, :, None]) @ errors.mT + of_roots.unflatten(2, (2, 2))
    scatter += PRIOR_AREAS * slack**2 * identity(shifts)
    covariances = scatter / (counts + PRIOR_AREAS)[..., None, None]

    presence = ((counts + 1) / (totals[:, None] + 2)).clamp(*PRESENCE_RANGE)
    return layer.changed(
        presence=presence * (layer.presence > 0),
        types=_choose_types(layer, explanation.areas, members, weights, branches),
        offsets=layer.offsets + shifts,
        covariances=clip_axes(covariances, *(slack * bound for bound in AXIS_RANGE)),
        priors=(totals + 0.1) / (len(posterior) + 0.1 * len(layer) + 1),
    )


def _choose_types(
    layer: Layer, areas: Areas, members: Tensor, weights: Tensor, branches: int
) -> Tensor:
    """Each child's likeliest type, and others that take a good share of its matches from it."""
    area, composition, child = (weights > 0.01).nonzero().T
    evidence = areas.evidence[area, members[area, composition, child]].clamp(min=1e-3)
    weight, place = weights[area, composition, child, None], composition * MAX_CHILDREN + child
    n_types = evidence.shape[1]

    def summed(values: Tensor) -> Tensor:
        return sum_into((values * weight)[None], place[None], layer.presence.numel())[0]

    first = one_hot(summed(evidence.log()).argmax(1), n_types).to(weight)
    types = first
    for _ in range(branches - 1):
        fits = (types[place] * evidence).sum(1, keepdim=True)
        gain, best = summed((0.65 + 0.35 * evidence / fits).log()).max(1)
        # A branch has to earn its two numbers.
        types = types + 0.5 * one_hot(best, n_types) * (gain > 3.0)[:, None]
        for _ in range(3):
            shares = types[place] * evidence
            types = summed(shares / shares.sum(1, keepdim=True))
            types = types / types.sum(1, keepdim=True).clamp(min=TINY)
        types = types * (types >= BRANCH_SHARE) + first * TINY
        types = types / types.sum(1, keepdim=True)
    seen = (summed(torch.ones_like(weight)) > 0.1).view(-1, MAX_CHILDREN, 1)
    return torch.where(seen, (types * (types > 1e-6)).view_as(layer.types), layer.types)


def tidied(layer: Layer) -> Layer:
    """Drop rare children, keeping two; put the rest first; move each root to their centroid."""
    order = layer.presence.argsort(dim=1, descending=True, stable=True)
    rows = torch.arange(len(layer), device=order.device)[:, None]
    presence, offsets = layer.presence[rows, order], layer.offsets[rows, order]
    places = torch.arange(MAX_CHILDREN, device=order.device)
    presence = presence * ((presence >= DROP_BELOW) | (places < 2))
    weights = presence[..., None]
    centroids = (weights * offsets).sum(1, keepdim=True) / weights.sum(1, keepdim=True)
    return layer.changed(
        presence=presence,
        types=layer.types[rows, order] * (weights > 0),
        offsets=(offsets - centroids) * (weights > 0),
        covariances=layer.covariances[rows, order],
    )
