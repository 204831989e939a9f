"""Pooled features: where in an image each composition is found."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from mlgen.compositions.model.layer import Layer
from mlgen.compositions.primitives.elements import Elements

FADE = 0.5  # each layer's norm against the one below, whose posteriors are less noisy
GRID = 4
REACH = 1.3  # of the outer cells from the centroid, in deviations of the primitives along an axis
WIDTH = 0.45  # of a cell's Gaussian window, in steps of the grid


def feature_counts(layers: Sequence[Layer]) -> list[int]:
    """How many features each layer gives. The top layer has one cell."""
    top = layers[-1] if len(layers) > 1 else None
    return [len(layer) * (1 if layer is top else GRID**2) for layer in layers]


def pooled_features(layers: Sequence[Layer], ladder: Sequence[Elements], copies: int) -> Tensor:
    """(n, F), from the primitives and each layer's instances in ``n * copies`` rows."""
    points = ladder[0]
    middles = points.middles()[:, None]
    squares = ((points.centres - middles).square().sum(2) * points.present).sum(1)
    deviations = (squares / (2 * points.present.sum(1)).clamp(min=1)).sqrt()
    deviations = deviations.clamp(min=layers[0].scale.spread)[:, None, None]
    steps = torch.linspace(-REACH, REACH, GRID, device=middles.device)

    blocks = []
    for layer, found, count in zip(layers, ladder[1:], feature_counts(layers), strict=True):
        posteriors = found.evidence * layer.priors
        places = (found.centres - middles) / deviations
        distances = (places[..., None] - steps) / (WIDTH * (steps[1] - steps[0]))
        across, down = (-0.5 * distances.square()).softmax(3).unbind(2)
        cells = (down[..., None] * across[..., None, :]).flatten(2)
        pooled = posteriors.sum(1) if count == len(layer) else (posteriors.mT @ cells).flatten(1)
        blocks.append(normalize(pooled.unflatten(0, (-1, copies)).mean(1).sqrt(), dim=1))
    return torch.cat([block * FADE**depth for depth, block in enumerate(blocks)], 1)
