"""Sheets of numbered drawings: each composition as its expected primitives."""

import math
from collections.abc import Sequence

import torch
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor

from mlgen.compositions.model.layer import Layer
from mlgen.compositions.model.trees import unroll
from mlgen.compositions.primitives.sources import Edgels, Primitives
from mlgen.compositions.primitives.strokes import draw_primitives

WIDTH_INCHES = 10.0
TITLE_INCHES = 0.35
Drawing = tuple[Tensor, Tensor, Tensor]  # positions, types and opacities


def layers_figure(
    layers: Sequence[Layer], primitives: Primitives, numbers: Sequence[int] | None
) -> Figure:
    """Each composition as its expected primitives, darker where likelier. Layers count from 1."""
    sections = []
    for number in numbers or range(1, len(layers) + 1):
        leaves = unroll(layers[:number])[-1]
        title = f"Layer {number}: {len(leaves.weights)} compositions"
        columns = max(7, 18 - 4 * (number - 1)) if number < len(layers) else 8
        # Stretched, as the products of presences fade with depth.
        weights = leaves.weights / leaves.weights.amax(1, keepdim=True)
        drawings = list(zip(leaves.means, leaves.kinds, weights, strict=True))
        sections.append((title, drawings, columns))
    return sheet(layers, primitives, sections)


def sheet(
    layers: Sequence[Layer],
    primitives: Primitives,
    sections: Sequence[tuple[str, Sequence[Drawing], int]],
) -> Figure:
    """Numbered cells under titles. The cells of a section share one scale."""
    rows = (math.ceil(len(drawings) / columns) / columns for _, drawings, columns in sections)
    heights = [share * WIDTH_INCHES + TITLE_INCHES for share in rows]
    figure, top = Figure((WIDTH_INCHES, sum(heights))), sum(heights)
    for (title, drawings, columns), height in zip(sections, heights, strict=True):
        figure.text(0.005, (top - 0.25) / sum(heights), title, fontsize=11)
        top -= height
        axis = figure.add_axes((0, top / sum(heights), 1, (height - TITLE_INCHES) / sum(heights)))
        likely = (xy[opacity > 0.1] for xy, _, opacity in drawings)
        seen = [xy if len(xy) else torch.zeros(1, 2) for xy in likely]
        sizes = torch.tensor([float((xy.amax(0) - xy.amin(0)).max()) for xy in seen])
        cell = 1.05 * float(sizes.max()) + 2 * layers[0].scale.spread
        moved = []
        for index, (xy, types, opacity) in enumerate(drawings):
            corner = cell * torch.tensor(divmod(index, columns)).flip(0)
            middle = (seen[index].amax(0) + seen[index].amin(0)) / 2
            drawing = xy - middle + corner + cell / 2, types, opacity
            moved.append([values[opacity > 0] for values in drawing])
            if not isinstance(primitives, Edgels):  # dots do not show where a cell ends
                frame = Rectangle(tuple(corner.tolist()), cell, cell, fill=False, edgecolor="0.85")
                axis.add_patch(frame)
            x, y = (corner + 0.03 * cell).tolist()
            axis.text(x, y, str(index), fontsize=6, color="C0", va="top")
        xy, types, opacity = map(torch.cat, zip(*moved, strict=True))
        draw_primitives(axis, primitives, xy, types, opacity)
        axis.set(xlim=(0, columns * cell), ylim=(math.ceil(len(drawings) / columns) * cell, 0))
        axis.set_axis_off()
    return figure
