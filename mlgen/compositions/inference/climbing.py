"""Algorithm 1 on a batch of images: up through the layers, to candidates for repair."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mlgen.compositions.inference.bottom_up import ascend
from mlgen.compositions.inference.grouping import divide
from mlgen.compositions.inference.matching import TINY
from mlgen.compositions.model.layer import Layer
from mlgen.compositions.primitives.draws import Draws
from mlgen.compositions.primitives.elements import MAX_POINTS, Elements

CANDIDATES = 5


@dataclass(frozen=True)
class Proposals:
    """For each of A top areas, the R compositions that bottom-up inference likes best."""

    trees: Tensor  # (A, R), best first
    starts: Tensor  # (A, R, 2) their roots, relative to the area's centre

    def with_restarts(self, distance: float) -> "Proposals":
        """Where there are few compositions to try, the best is tried from four more places."""
        if self.trees.shape[1] >= CANDIDATES:
            return self
        steps = distance * self.starts.new_tensor([[1, 0], [-1, 0], [0, 1], [0, -1]])
        trees = torch.cat([self.trees, self.trees[:, :1].expand(-1, len(steps))], 1)
        return Proposals(trees, torch.cat([self.starts, self.starts[:, :1] + steps], 1))


def climb(layers: Sequence[Layer], points: Elements, copies: int, seed: int) -> list[Elements]:
    """The primitives, then each layer's instances. Each copy of an image is grouped its own way."""
    ladder = [points]
    for depth, layer in enumerate(layers):
        draws = Draws(points.present.device, seed, "grouping", depth)
        ranks = draws.permutations(copies, MAX_POINTS)[:, : ladder[-1].width]
        ladder.append(ascend(layer, ladder[-1], ranks.repeat(len(points) // copies, 1)))
    return ladder


def propose(top: Layer, found: Elements, copies: int) -> Proposals:
    """The first copy's top areas divide an image; the other copies add their evidence to them."""
    regions = found[::copies]
    voters = Elements(*(v.unflatten(0, (-1, copies)).flatten(1, 2) for v in vars(found).values()))
    votes = divide(voters, regions).owns.to(found.evidence)
    evidence = (votes @ voters.evidence)[regions.present]
    roots = (votes @ (voters.evidence[..., None] * voters.roots).flatten(2))[regions.present]
    roots = roots.unflatten(1, (-1, 2)) / evidence[..., None].clamp(min=TINY)
    trees = (evidence * top.priors).topk(min(CANDIDATES, len(top)), 1).indices
    starts = roots.gather(1, trees[..., None].expand(-1, -1, 2))
    return Proposals(trees, starts - regions.centres[regions.present][:, None])
