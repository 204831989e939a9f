"""A second look at the pixels within an icon's mask, which no clutter around it can dilute."""

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, grid_sample

from mlgen.templates.scanning.views import View

STEPS, LONGEST_STEP = 8, 2.0  # of the alignment, and in pixels
LEAST, MOST = 0.9, 0.995  # the correlations between which a match gains
GAIN = 20.0  # in log ratio, for each factor of e by which the unexplained variance falls
CHECKED = 16  # of the peaks that are boxed together, best first


def matched(icon: Tensor, view: View, places: Tensor) -> tuple[Tensor, Tensor]:
    """Gauss-Newton from (n, 3) rows of u, v and growth. Returns better ones, and correlations.

    Args:
        icon: (C + 1, h, w) at a view's resolution, with its opacity last.
    """
    colours, inside = icon[:-1], icon[-1] > 0.99
    if inside.sum() < 16:
        return places, places.new_zeros(len(places))
    y, x = (inside.nonzero() + 0.5 - icon.new_tensor(icon.shape[1:]) / 2).T
    down, across = (slope[:, inside] for slope in torch.gradient(colours, dim=(1, 2)))
    own, radius = colours[:, inside], max(icon.shape[1:]) / 2
    basis = [own, across, down, (across * x + down * y) / radius, torch.ones_like(own)]
    solver = torch.linalg.pinv(torch.stack(basis).flatten(1))

    def seen(places: Tensor) -> Tensor:
        u, v, growth = places.T[..., None]
        points = torch.stack(view.to_image(u + growth * x, v + growth * y), 2)
        grid = 2 * points / points.new_tensor(view.size[::-1]) - 1
        return grid_sample(view.pixels[None], grid[None], "bilinear", "border", False)[0].movedim(
            0, 1
        )

    for _ in range(STEPS):
        fit = seen(places).flatten(1) @ solver
        step = (fit[:, 1:4] / fit[:, :1].clamp(min=0.05)).clamp(-LONGEST_STEP, LONGEST_STEP)
        places = places - step * places[:, 2:] / step.new_tensor([1, 1, radius])
    # Both the colours and the pattern must agree: a plain patch of the right colour is no copy.
    found, agreements = seen(places), []
    for axes in ((1, 2), (2,)):
        first, second = ((p - p.mean(axes, keepdim=True)).flatten(1) for p in (found, own[None]))
        agreements.append(cosine_similarity(first, second, eps=0.05))
    return places, torch.minimum(*agreements)


def gain_of(correlations: Tensor) -> Tensor:
    return GAIN * ((1 - LEAST**2) / (1 - correlations.clamp(LEAST, MOST) ** 2)).log()
