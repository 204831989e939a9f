"""What each composition looks like: the mean of the image patches in which it was found."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mlgen.compositions.inference.parses import Parse
from mlgen.compositions.model.layer import Layer
from mlgen.compositions.model.trees import unroll
from mlgen.compositions.primitives.elements import Elements
from mlgen.core.images.affine import affine_grid, sample
from mlgen.core.images.outliers import mended
from mlgen.core.images.ranges import stretch

SIDE = 32  # pixels of a picture
STAND_IN = 0.3  # the weight of an instance that is in no tree


def extent_of(layers: Sequence[Layer]) -> float:
    """The side, in an image's pixels, of the last layer's pictures."""
    leaves = unroll(layers)[-1]
    likely = leaves.weights >= 0.2 * leaves.weights.amax(1, keepdim=True)
    reach = (leaves.means.abs().amax(2) * likely).amax(1).double().quantile(0.75)
    return 2 * float(reach) + 4 * layers[0].scale.spread


def in_trees(parse: Parse) -> Tensor:
    """(n, 5) layer, type, x, y and weight. An instance weighs more the more children it has."""
    nodes = (node for tree in parse.trees for node in tree.root.walk() if node.layer)
    return torch.tensor([[n.layer, n.type, n.x, n.y, len(n.children) ** 2] for n in nodes]).view(
        -1, 5
    )


def in_areas(layers: Sequence[Layer], ladder: Sequence[Elements]) -> list[Tensor]:
    """The same for each row of a ladder, from bottom-up winners, for parts in no tree."""
    parts = []
    for number, (layer, found) in enumerate(zip(layers, ladder[1:], strict=True), 1):
        posteriors, kinds = (found.evidence * layer.priors).max(2, keepdim=True)
        roots = found.roots.gather(2, kinds[..., None].expand(-1, -1, 1, 2))[:, :, 0]
        # Rare compositions seldom win by much, so the ratio counts and not the posterior.
        weights = STAND_IN * (posteriors / layer.priors[kinds] / len(layer)).clamp(max=1) ** 4
        parts.append(torch.cat([torch.full_like(weights, number), kinds, roots, weights], 2))
    return [rows[rows[:, 4] > 0].float() for rows in torch.cat(parts, 1).cpu()]


def mean_patches(
    layers: Sequence[Layer], images: Sequence[Tensor], instances: Sequence[Tensor]
) -> Tensor:
    """(all layers' compositions, C, SIDE, SIDE), from 0 to 1. One that is never found is blank."""
    starts = torch.tensor([0, *map(len, layers)]).cumsum(0)
    zooms = torch.tensor([extent_of(layers[:n]) / SIDE for n in range(1, len(layers) + 1)])
    offsets = affine_grid((SIDE, SIDE), zooms, torch.zeros_like(zooms))
    sums = torch.zeros(int(starts[-1]), len(images[0]), SIDE, SIDE)
    for image, every in zip(images, instances, strict=True):
        pixels = stretch(mended(image[None].cpu())[0].double()).float()
        for rows in every.split(1024) if len(every) else ():
            depth, kind = rows[:, 0].long() - 1, rows[:, 1].long()
            points = offsets[depth] + rows[:, None, None, 2:4]
            patches = sample(pixels, points.flatten(0, 1)[None])[0].unflatten(1, (-1, SIDE))
            sums.index_add_(
                0, starts[depth] + kind, (patches * rows[:, 4, None, None]).transpose(0, 1)
            )
    return stretch(sums).where(sums.flatten(1).any(1)[:, None, None, None], 1)
