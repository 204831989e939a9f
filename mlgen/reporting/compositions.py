"""Pictures of a library: its layers, one composition's tree, and samples."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Ellipse, Rectangle
from torch import Tensor

from mlgen.compositions.library import CompositionLibrary
from mlgen.compositions.model.trees import unroll
from mlgen.compositions.primitives.sources import Edgels
from mlgen.compositions.primitives.strokes import draw_primitives, palette

WIDTH_INCHES = 10.0
TITLE_INCHES = 0.35
Drawing = tuple[Tensor, Tensor, Tensor]  # positions, types and opacities


def library_figure(library: CompositionLibrary, layers: Sequence[int] | None = None) -> Figure:
    """Each composition as its expected primitives, darker where likelier. Layers count from 1."""
    sections = []
    for number in layers or range(1, len(library.layers) + 1):
        leaves = unroll(library.layers[:number])[-1]
        title = f"Layer {number}: {len(leaves.weights)} compositions"
        columns = max(7, 18 - 4 * (number - 1)) if number < len(library.layers) else 8
        # Stretched, as the products of presences fade with depth.
        weights = leaves.weights / leaves.weights.amax(1, keepdim=True)
        sections.append(
            (title, list(zip(leaves.means, leaves.kinds, weights, strict=True)), columns)
        )
    return _sheet(library, sections)


def samples_figure(library: CompositionLibrary, samples: Sequence[Tensor]) -> Figure:
    drawings = [(rows[:, :2], rows[:, 2], torch.ones(len(rows))) for rows in samples]
    return _sheet(library, [("Samples", drawings, max(6, math.isqrt(len(samples))))])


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
    opened = int(
        torch.zeros(layer.presence.shape[1])
        .index_add_(0, places, leaves.weights[index].float())
        .argmax()
    )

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
        axis.annotate(
            f"{types}: {presence:.2f}",
            (x, y),
            (4, 4),
            textcoords="offset points",
            fontsize=7,
            bbox=box,
        )
    drawing = leaves.means[index], leaves.kinds[index], leaves.weights[index]
    draw_primitives(axis, library.primitives, *drawing, palette(places), width=2)
    axis.plot(0, 0, "k+")
    axis.set_aspect("equal", "datalim")
    axis.autoscale_view()
    axis.invert_yaxis()
    axis.tick_params(labelsize=8)
    return int(layer.types[index, opened].argmax())


def _sheet(
    library: CompositionLibrary, sections: Sequence[tuple[str, Sequence[Drawing], int]]
) -> Figure:
    """Numbered cells under titles. The cells of a section share one scale."""
    heights = [
        math.ceil(len(drawings) / columns) * WIDTH_INCHES / columns + TITLE_INCHES
        for _, drawings, columns in sections
    ]
    figure, top = Figure((WIDTH_INCHES, sum(heights))), sum(heights)
    for (title, drawings, columns), height in zip(sections, heights, strict=True):
        figure.text(0.005, (top - 0.25) / sum(heights), title, fontsize=11)
        top -= height
        axis = figure.add_axes((0, top / sum(heights), 1, (height - TITLE_INCHES) / sum(heights)))
        seen = [
            xy[opacity > 0.1] if (opacity > 0.1).any() else torch.zeros(1, 2)
            for xy, _, opacity in drawings
        ]
        sizes = torch.tensor([float((xy.amax(0) - xy.amin(0)).max()) for xy in seen])
        cell = 1.05 * float(sizes.max()) + 2 * library.layers[0].scale.spread
        moved = []
        for index, (xy, types, opacity) in enumerate(drawings):
            corner = cell * torch.tensor(divmod(index, columns)).flip(0)
            middle = (seen[index].amax(0) + seen[index].amin(0)) / 2
            moved.append(
                (
                    (xy - middle + corner + cell / 2)[opacity > 0],
                    types[opacity > 0],
                    opacity[opacity > 0],
                )
            )
            if not isinstance(library.primitives, Edgels):  # dots do not show where a cell ends
                frame = Rectangle(tuple(corner.tolist()), cell, cell, fill=False, edgecolor="0.85")
                axis.add_patch(frame)
            x, y = (corner + 0.03 * cell).tolist()
            axis.text(x, y, str(index), fontsize=6, color="C0", va="top")
        xy, types, opacity = map(torch.cat, zip(*moved, strict=True))
        draw_primitives(axis, library.primitives, xy, types, opacity)
        axis.set(xlim=(0, columns * cell), ylim=(math.ceil(len(drawings) / columns) * cell, 0))
        axis.set_axis_off()
    return figure
