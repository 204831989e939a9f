"""The E step of top-down repair: the leaves of a tree share out an area's primitives."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from mlgen.compositions.inference.grouping import Areas
from mlgen.compositions.model.gaussians import determinant, identity, inverse, times
from mlgen.compositions.model.trees import Level
from mlgen.core.devices import sum_into

LOWEST_EXPONENT = -50.0  # lower ones lead to slow denormal numbers


class Shares(NamedTuple):
    """For B trees whose M leaves have P parents, in areas of E primitives."""

    information: Tensor  # (B, P, 2, 2) with ``pull``, the Gaussian message to each parent
    pull: Tensor  # (B, P, 2)
    counts: Tensor  # (B, M) the primitives that each leaf takes
    intensity: Tensor  # (B, E) with the clutter's
    likeliest: Tensor  # (B, E) leaf; only in the last step


class Leaves:
    """With the (B, 1) intensity of the ``clutter`` beside them."""

    def __init__(self, level: Level, areas: Areas, clutter: Tensor) -> None:
        self.level, self.clutter, (x, y) = level, clutter, areas.places.unbind(2)
        self.powers = torch.stack([torch.ones_like(x), x, y, x * x, x * y, y * y], 1)
        self.fits = (level.weights[..., None] * level.types) @ areas.evidence.mT

    def shared_out(self, moves: Tensor, blur: float, is_last: bool) -> Shares:
        """With the parents moved by (B, P, 2), and ``blur`` added to the leaves' deviations."""
        level = self.level
        means = level.means + level.inherited(moves)
        precisions = inverse(level.covariances + blur**2 * identity(means))
        densities = _densities(means, precisions, self.powers).mul_(self.fits)
        intensity = densities.sum(1) + self.clutter
        moments = densities @ (self.powers[:, :3] / intensity[:, None]).mT
        pull = times(precisions, moments[..., 1:] - moments[..., :1] * level.means)
        messages = moments[..., :1, None] * precisions, pull
        information, pull = (sum_into(own, level.parents, moves.shape[1]) for own in messages)
        likeliest = densities.argmax(1) if is_last else level.parents[:, :0]
        return Shares(information, pull, moments[..., 0], intensity, likeliest)


class CompiledLeaves(Leaves):
    """The same for float32 on a CPU."""

    def __init__(self, level: Level, areas: Areas, clutter: Tensor) -> None:
        from mlgen.compositions.compiled.leaves import LANES, shared_out

        self.run, self.count = shared_out, level.weights.shape[1]
        spare = -self.count % LANES
        types = pad(level.weights[..., None] * level.types, (0, 0, 0, spare))
        gaussians = torch.cat([level.means, level.covariances.flatten(2)[..., [0, 1, 3]]], 2).mT
        given = (
            areas.evidence @ types.mT,
            pad(gaussians, (0, spare), "replicate"),
            pad(level.parents, (0, spare)),
        )
        self.given = [
            own.contiguous().numpy()
            for own in (*given, areas.places, areas.present.sum(1), clutter)
        ]

    def shared_out(self, moves: Tensor, blur: float, is_last: bool) -> Shares:
        found = self.run(*self.given, moves.contiguous().numpy(), blur, LOWEST_EXPONENT, is_last)  # type: ignore[call-arg,arg-type]
        shares = Shares(*map(torch.from_numpy, found))
        return shares._replace(counts=shares.counts[:, : self.count])


def _densities(means: Tensor, precisions: Tensor, powers: Tensor) -> Tensor:
    """(B, M, E) Gaussian densities, as one product with the powers of the positions."""
    pull = times(precisions, means)
    constant = 0.5 * (determinant(precisions).log() - (pull * means).sum(-1)) - math.log(math.tau)
    xx, xy, _, yy = precisions.flatten(-2).unbind(-1)
    terms = torch.stack([constant, *pull.unbind(-1), -0.5 * xx, -xy, -0.5 * yy], -1)
    return (terms @ powers).clamp_(min=LOWEST_EXPONENT).exp_()
