"""Pictures of a library: one composition's tree, and samples."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Ellipse
from torch import Tensor

from mlgen.compositions.library import CompositionLibrary
from mlgen.compositions.model.sheets import sheet
from mlgen.compositions.model.trees import unroll
from mlgen.compositions.primitives.strokes import draw_primitives, palette


def samples_figure(library: CompositionLibrary, samples: Sequence[Tensor]) -> Figure:
    drawings = [(rows[:, :2], rows[:, 2], torch.ones(len(rows))) for rows in samples]
    columns = max(6, math.isqrt(len(samples)))
    return sheet(library.layers, library.primitives, [("Samples", drawings, columns)])


def tree_figure(library: CompositionLibrary, composition: int | None = None) -> Figure:
    """One branch of a top composition, down to layer 1; by default that with the most primitives.

    An ellipse is two deviations of a child's position, and is darker where the child is likelier.
    """
    depth = len(library.layers)
    if composition is None:
        composition = int(unroll(library.layers)[-1].weights.sum(1).argmax())
    figure = Figure((max(6.0, 3.4 * depth), 4.1), layout="constrained")
    for column, number in enumerate(range(depth, 0, -1)):
        axis = figure.add_subplot(1, depth, column + 1)
        axis.set_title(f"layer {number}, composition {composition}", fontsize=10)
        composition = _draw_composition(axis, library, number, composition)
    figure.supxlabel("The outlined child is opened in the next panel.", fontsize=9)
    return figure


def _draw_composition(axis: Axes, library: CompositionLibrary, number: int, index: int) -> int:
    """Returns the type of the child that was marked."""
    layer, levels = library.layers[number - 1], unroll(library.layers[:number])
    leaves, ancestors = levels[-1], torch.arange(levels[-1].weights.shape[1])
    for level in levels[:0:-1]:
        ancestors = level.parents[index, ancestors]
    places = levels[0].places[index, ancestors]
    opened = int(torch.bincount(places, leaves.weights[index].float()).argmax())

    for place in range(int(layer.n_children[index])):
        x, y = layer.offsets[index, place].tolist()
        variances, axes = np.linalg.eigh(layer.covariances[index, place].numpy())
        presence, marked = float(layer.presence[index, place]), place == opened and number > 1
        narrow, wide = 4 * np.sqrt(variances)
        ellipse = Ellipse((x, y), narrow, wide, angle=math.degrees(math.atan2(*axes[::-1, 0])))
        ellipse.set(facecolor=(0, 0, 0, 0.35 * presence), edgecolor="k" if marked else "none")
        axis.add_patch(ellipse)
        axis.plot([0, x], [0, y], color="0.4", linewidth=0.7)
        types = " or ".join(map(str, layer.types[index, place].nonzero()[:, 0].tolist()))
        box = {"facecolor": "white", "alpha": 0.7, "pad": 1, "linewidth": 0}
        label = f"{types}: {presence:.2f}"
        axis.annotate(label, (x, y), (4, 4), textcoords="offset points", fontsize=7, bbox=box)
    drawing = leaves.means[index], leaves.kinds[index], leaves.weights[index]
    draw_primitives(axis, library.primitives, *drawing, palette(places), width=2)
    axis.plot(0, 0, "k+")
    axis.set_aspect("equal", "datalim")
    axis.autoscale_view()
    axis.invert_yaxis()
    axis.tick_params(labelsize=8)
    return int(layer.types[index, opened].argmax())
