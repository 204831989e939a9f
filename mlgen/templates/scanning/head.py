"""What a detector knows beyond its templates: their classes and poses, and how to draw a box."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mlgen.templates.poses.table import PoseTable
from mlgen.templates.sphere import standardize

SIZE_DOUBT = 4.0  # the power of the prior on a thing's size, which has Student's tails
N_ANGLES = 16  # of a class that may lie at any angle
MOST_CHANGE = 0.7  # in a box's log width or height


class BoxHead(nn.Module):
    """Lengths are in the pixels of a view, in which a typical thing has the diagonal ``size``.

    Attributes:
        classes: (M,) each template's, rising.
        turns: (M, 2) the rotation of what a template shows, and whether it is mirrored.
        shapes: (M, 4) its upright width and height, and those before it is turned.
        regressors: (K, 4, D) from a standardized window to a shift and a log change of the shape.
        intercepts: (M, 4) for the same.
        size_priors: (K, 2) the mean and deviation of a class's log scale.
        ranges: (M, scales) whether a template's class is looked for at each.
        bases: one scale at which the front end runs, and the ratio to the next. With None it runs
            at every scale.
        icons: (K, C + 1, h, w) each class's crop with its opacity, if near copies are wanted.
    """

    classes: Tensor
    turns: Tensor
    shapes: Tensor
    regressors: Tensor
    intercepts: Tensor
    size_priors: Tensor
    ranges: Tensor
    icons: Tensor | None

    def __init__(
        self,
        labels: Sequence[str],
        scales: Sequence[float],
        size: float,
        count: int,
        numbers: int,
        icon: Sequence[int] | None = None,
        bases: Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        self.labels, self.scales, self.size, kinds = list(labels), list(scales), size, len(labels)
        self.arguments = self.labels, self.scales, size, count, numbers, icon, bases
        self.bases = bases
        shapes = {"turns": (count, 2), "shapes": (count, 4), "intercepts": (count, 4)}
        shapes |= {"size_priors": (kinds, 2), "ranges": (count, len(scales))}
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape))
        self.register_buffer("regressors", torch.zeros(kinds, 4, numbers))
        self.register_buffer("icons", torch.zeros(kinds, *icon) if icon else None)
        self.register_buffer("classes", torch.zeros(count, dtype=torch.long))

    def members(self) -> list[slice]:
        """Each class's templates."""
        ends = self.classes.bincount(minlength=len(self.labels)).cumsum(0).tolist()
        return list(map(slice, [0, *ends], ends))

    def base_of(self, scale: float) -> float:
        """The scale whose feature maps are resampled for this one."""
        return base_of(scale, self.bases)

    def table(self) -> PoseTable:
        ones = torch.ones_like(self.ranges[:, :1]).float()
        return PoseTable((self.scales, (0.0,), (False,)), [self.ranges.float(), ones, ones], True)

    def refined(
        self, kind: int, template: Tensor, windows: Tensor, scale: Tensor
    ) -> tuple[Tensor, ...]:
        """For (n, C, h, w) windows: shifts, upright and own sizes, scales, and their log priors."""
        change = standardize(windows).flatten(1) @ self.regressors[kind].float().T
        change, shapes = change + self.intercepts[template].float(), self.shapes[template].float()
        upright = shapes[:, :2] * change[:, 2:].clamp(-MOST_CHANGE, MOST_CHANGE).exp()
        growth = diagonals(upright) / self.size
        # At a quarter turn the upright box is the thing's own, so it keeps the regressed shape.
        angle = self.turns[template, :1].float()
        own = upright.where(angle % 180 == 0, upright.flip(1))
        own = own.where(angle % 90 == 0, shapes[:, 2:] * growth[:, None])
        mean, deviation = self.size_priors[kind].float()
        log_prior = (
            -SIZE_DOUBT * (((scale * growth).log() - mean).div(deviation).square() / 3).log1p()
        )
        return change[:, :2] * self.size, upright, own, scale * growth, log_prior

    def angles(self, members: slice, correlations: Tensor) -> tuple[Tensor, Tensor]:
        """From (m, n) correlations: the best template's rotation, refined, and its mirroring."""
        (angles, mirrored), best = self.turns[members].float().T, correlations.argmax(0)
        apart = (angles[:, None] - angles[best] + 180) % 360 - 180
        alike, step = mirrored[:, None] == mirrored[best], 360 / N_ANGLES
        before, at, after = (
            (correlations * alike * ((apart - k * step).abs() < 1)).amax(0) for k in (-1, 0, 1)
        )
        vertex = 0.5 * (after - before) / (2 * at - before - after).clamp(min=1e-9)
        return angles[best] + step * vertex, mirrored[best]


def base_of(scale: float, bases: Sequence[float] | None) -> float:
    if bases is None:
        return scale
    first, ratio = bases
    base = first * ratio ** round(math.log(scale / first, ratio))
    return scale if math.isclose(scale, base) else base


def diagonals(sizes: Tensor) -> Tensor:
    """The root mean square of (..., 2) sides, which stays the same as an ellipse turns."""
    return sizes.square().mean(-1).sqrt()


def turned(sizes: Tensor, degrees: Tensor | float) -> Tensor:
    """The upright sides of ellipses with these (n, 2) axes, as an annotator would box them."""
    share = torch.as_tensor(degrees, dtype=sizes.dtype).deg2rad().sin().square().view(-1, 1)
    return torch.lerp(sizes.square(), sizes.square().flip(1), share).sqrt()
