"""Compositions unrolled into trees, with a node for every use of a shared part."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mlgen.compositions.model.layer import Layer

LEAST_WEIGHT = 0.04  # of the likeliest node of a level; rarer ones are not unrolled
MAX_NODES = 2048  # in one level of a tree; the most probable are kept


@dataclass(frozen=True)
class Level:
    """The M nodes at one depth of each of C trees. Every field starts with (C, M)."""

    weights: Tensor  # the probability that the node is generated; 0 marks padding
    parents: Tensor  # in the level above
    places: Tensor  # which child of its parent it is
    kinds: Tensor  # its composition; for a leaf, its likeliest type
    means: Tensor  # (..., 2) relative to the tree's root
    covariances: Tensor  # (..., 2, 2) about its parent
    types: Tensor  # (..., T) a leaf's distribution over types; empty for other nodes

    def __getitem__(self, index: Tensor | tuple[Tensor, slice]) -> "Level":
        return Level(*(value[index] for value in vars(self).values()))

    def inherited(self, moves: Tensor) -> Tensor:
        """(C, M, 2) the move of each node's parent, from (C, P, 2)."""
        return moves.gather(1, self.parents[..., None].expand(-1, -1, 2))


def unroll(layers: Sequence[Layer]) -> list[Level]:
    """The tree of each composition of the last layer, from the root's children to the leaves.

    Every branch of an OR becomes a node, and a level's nodes are in order of weight.
    """
    size, device = len(layers[-1]), layers[-1].priors.device
    trees = torch.arange(size, device=device)[:, None]
    weights, kinds = layers[-1].priors.new_ones(size, 1), trees
    means, levels = weights.new_zeros(size, 1, 2), []
    for layer in reversed(layers):
        are_leaves = layer is layers[0]
        branches = 1 if are_leaves else int((layer.types > 0).sum(2).max())
        shares, options = layer.types.topk(branches, 2)
        shares = layer.presence[..., None] * (1 if are_leaves else shares)
        below = (weights[..., None, None] * shares[kinds]).flatten(1)
        below = below * (below >= LEAST_WEIGHT * below.amax(1, keepdim=True))
        count = min(MAX_NODES, int((below > 0).sum(1).max()))
        chosen = below.argsort(dim=1, descending=True, stable=True)[:, :count]
        parents, places = chosen // shares[0].numel(), chosen // branches % shares.shape[1]
        child = kinds.gather(1, parents), places
        weights, kinds = below.gather(1, chosen), options[(*child, chosen % branches)]
        means = means[trees, parents] + layer.offsets[child]
        types = layer.types[child] if are_leaves else weights.new_zeros(size, count, 0)
        covariances = layer.covariances[child]
        levels.append(Level(weights, parents, places, kinds, means, covariances, types))
    return levels
