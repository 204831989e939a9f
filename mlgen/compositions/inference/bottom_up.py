"""One step up the hierarchy: a layer's areas become the elements of the next."""

import torch
from torch import Tensor

from mlgen.compositions.inference.grouping import areas_of, group
from mlgen.compositions.inference.matching import match
from mlgen.compositions.model.layer import Layer
from mlgen.compositions.primitives.elements import Elements, spread_out

# Likelihood ratios are raised to this power on the way up. A random grouping cuts parts at odd
# places, so the type that wins an area is often not the one that its parent expects.
TEMPER = 0.5
LEAST_LOG_EVIDENCE = -25.0


def ascend(layer: Layer, elements: Elements, ranks: Tensor) -> Elements:
    grouping = group(elements, layer.scale.radius, ranks)
    instances = match(layer, areas_of(elements, grouping))
    tempered = TEMPER * instances.log_ratios
    total = with_clutter(tempered, layer).logsumexp(1, keepdim=True)
    evidence = (tempered - total).clamp(min=LEAST_LOG_EVIDENCE).exp()
    evidence, roots = (spread_out(v, grouping.present) for v in (evidence, instances.roots))
    roots = roots + grouping.centres[:, :, None]
    return Elements(grouping.present, grouping.centres, evidence, roots)


def with_clutter(log_ratios: Tensor, layer: Layer) -> Tensor:
    """(A, C + 1) the log numerators of eq. 10, with the clutter pattern last."""
    return torch.nn.functional.pad(log_ratios, (0, 1)) + layer.log_priors
