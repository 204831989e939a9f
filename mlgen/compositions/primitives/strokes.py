"""Drawing primitives: an edgel is a stroke along its edge, and any other point a dot."""

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from torch import Tensor

from mlgen.compositions.primitives.sources import Edgels, Primitives

BLACK = np.zeros(3)


def palette(numbers: Tensor | int) -> np.ndarray:
    """(..., 3) colours that tell neighbouring numbers apart."""
    return colormaps["tab10"](np.arange(10))[np.asarray(numbers) % 10, :3]


def draw_primitives(
    axis: Axes,
    primitives: Primitives,
    xy: Tensor,
    types: Tensor,
    opacity: Tensor | float = 1.0,
    colours: np.ndarray | None = None,
    width: float = 1.4,
) -> None:
    """Left out, the colours are black for edgels and follow the type for other points."""
    xy, types = xy.cpu(), types.cpu().long()
    if colours is None:
        colours = BLACK if isinstance(primitives, Edgels) else palette(types)
    rgba = np.empty((len(xy), 4))
    rgba[:, :3], rgba[:, 3] = colours, np.clip(np.asarray(opacity), 0, 1)
    if isinstance(primitives, Edgels):
        angles = primitives.angles(xy.device)[types]
        half = torch.stack([-angles.sin(), angles.cos()], 1) * (primitives.spacing or 1) * 0.55
        segments = list(torch.stack([xy - half, xy + half], 1).numpy())
        axis.add_collection(LineCollection(segments, colors=rgba, linewidths=width))
    elif len(xy):
        axis.scatter(xy[:, 0].numpy(), xy[:, 1].numpy(), s=9 * width**2, c=rgba, linewidths=0)
