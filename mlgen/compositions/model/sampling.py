"""Drawing primitives from a hierarchy, from the top down."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mlgen.compositions.model.gaussians import times
from mlgen.compositions.model.layer import Layer
from mlgen.compositions.primitives.draws import Draws


def sample_points(layers: Sequence[Layer], n: int, clutter: bool, draws: Draws) -> list[Tensor]:
    """``n`` tables with rows of x, y and type. Each has its root at (0, 0)."""

    def choose(weights: Tensor) -> Tensor:
        return (weights.log() + draws.gumbel(*weights.shape)).argmax(-1)

    samples = torch.arange(n, device=draws.device)
    kinds, xy = choose(layers[-1].priors.expand(n, -1)), layers[-1].offsets.new_zeros(n, 2)
    for depth, layer in reversed(list(enumerate(layers))):
        presence = layer.presence[kinds]
        parent, place = choose(torch.stack([1 - presence, presence], -1)).nonzero().T
        child = kinds[parent], place
        scatter = torch.linalg.cholesky(layer.covariances[child])
        offsets = layer.offsets[child] + times(scatter, draws.normal(len(parent), 2).to(xy))
        types = layer.types[child]
        if clutter:
            extra = torch.repeat_interleave(draws.poisson(layer.clutter_rates[kinds]))
            anything = layers[depth - 1].priors if depth else types.new_ones(types.shape[1])
            parent = torch.cat([parent, extra])
            offsets = torch.cat([offsets, layer.scale.spread * draws.normal(len(extra), 2).to(xy)])
            types = torch.cat([types, anything.expand(len(extra), -1)])
        samples, kinds, xy = samples[parent], choose(types), xy[parent] + offsets
    rows = torch.cat([xy, kinds[:, None]], 1)[samples.argsort(stable=True)]
    return list(rows.split(torch.bincount(samples, minlength=n).tolist()))
