"""New children and new compositions, where the data is poorly modelled."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from mlgen.compositions.inference.grouping import Areas, squared_distances
from mlgen.compositions.inference.matching import TINY
from mlgen.compositions.learning.em import Explanation, tidied
from mlgen.compositions.model.gaussians import identity
from mlgen.compositions.model.layer import MAX_CHILDREN, Layer

SEED_PRESENCE = 0.8
CLUSTER_SHARE = 0.25  # of a composition's areas, for clutter to become a child
CLUSTER_RADIUS = 2.0  # in slacks
MAX_LEFTOVERS = 3000  # that are compared with each other


@dataclass(frozen=True)
class Leftovers:
    """The members of A areas that the likeliest composition there leaves as clutter."""

    areas: Areas
    posterior: Tensor  # (A, C)
    roots: Tensor  # (A, 2) of the likeliest composition
    free: Tensor  # (A, E)

    @classmethod
    def of(cls, explanation: Explanation) -> "Leftovers":
        areas, instances = explanation.areas, explanation.instances
        posterior = explanation.posterior[:, :-1]
        best = torch.arange(len(areas), device=posterior.device), posterior.argmax(1)
        numbers = torch.arange(areas.present.shape[1], device=posterior.device)
        free = areas.present & (instances.members[best][..., None] != numbers).all(1)
        return cls(areas, posterior, instances.roots[best], free)


def with_new_children(layer: Layer, leftovers: Leftovers) -> Layer:
    """Give a composition one more child where its areas' clutter forms a cluster."""
    areas, (weights, winner) = leftovers.areas, leftovers.posterior.max(1)
    free = leftovers.free & (weights > 0.3)[:, None]
    counted = free.sum(1).cumsum(0) <= MAX_LEFTOVERS
    area, member = (free & counted[:, None]).nonzero().T
    if not len(area):
        return layer
    owner, evidence = winner[area], areas.evidence[area, member]
    kinds = evidence.argmax(1)
    roots = areas.roots[area, member].expand(-1, evidence.shape[1], -1)
    places = roots[torch.arange(len(area), device=area.device), kinds]
    places = places - leftovers.roots[area]

    radius = CLUSTER_RADIUS * layer.scale.slack
    near = squared_distances(places[None], places[None])[0] < radius**2
    agrees = (evidence[:, kinds].T > 1) & near & (owner[:, None] == owner)
    support = agrees * weights[area]
    mass = support.sum(1)
    largest, best = (one_hot(owner, len(layer)) * mass[:, None]).max(0)
    share = largest / leftovers.posterior[counted].sum(0).clamp(min=TINY)
    grows = (share >= CLUSTER_SHARE) & (largest > 2.5) & (layer.n_children < MAX_CHILDREN)

    grown = layer.changed(**{name: value.clone() for name, value in layer.named_buffers()})
    new, best = (grows.nonzero()[:, 0], layer.n_children[grows]), best[grows]
    grown.presence[new] = share[grows].clamp(max=SEED_PRESENCE)
    grown.types[new] = one_hot(kinds[best], evidence.shape[1]).to(share)
    grown.offsets[new] = support[best] @ places / mass[best, None]
    grown.covariances[new] = layer.scale.slack**2 * identity(share)
    return grown


def with_seeds(layer: Layer, areas: Areas) -> Layer:
    """Add a copy of each area as a composition."""
    evidence, device = areas.evidence[:, :MAX_CHILDREN], areas.evidence.device
    n, width, n_types = evidence.shape
    present = areas.present[:, :width]
    types = one_hot(evidence.argmax(2), n_types).to(evidence) * present[..., None]
    seeds = Layer.blank(layer.scale, n, n_types, device)
    seeds.presence[:, :width] = SEED_PRESENCE * present
    seeds.types[:, :width] = types
    seeds.offsets[:, :width] = (types[..., None] * areas.roots[:, :width]).sum(2)
    share = 1 / (len(layer) + n + 1)
    seeds.priors += share
    return layer.changed(priors=layer.priors * (1 - n * share)).extended(tidied(seeds))
