"""Sheets of numbered drawings: each composition as its expected primitives."""

import math
from collections.abc import Sequence

import torch
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor
from torch.nn.functional import pad

from mlgen.compositions.model.layer import Layer
from mlgen.compositions.model.trees import unroll
from mlgen.compositions.primitives.sources import Edgels, Primitives
from mlgen.compositions.primitives.strokes import draw_primitives

WIDTH_INCHES = 10.0
TITLE_INCHES = 0.35
Drawing = tuple[Tensor, Tensor, Tensor]  # positions, types and opacities


def layers_figure(
    layers: Sequence[Layer],
    primitives: Primitives,
    numbers: Sequence[int] | None,
    means: Tensor | None,
) -> Figure:
    """Each composition as its expected primitives, darker where likelier. Layers count from 1.

    With ``means``, each has the mean of its image patches on its right.
    """
    sections, pictures = [], []
    for number in numbers or range(1, len(layers) + 1):
        leaves = unroll(layers[:number])[-1]
        title = f"Layer {number}: {len(leaves.weights)} compositions"
        columns = max(7, 18 - 4 * (number - 1)) if number < len(layers) else 8
        # Stretched, as the products of presences fade with depth.
        weights = leaves.weights / leaves.weights.amax(1, keepdim=True)
        drawings = list(zip(leaves.means, leaves.kinds, weights, strict=True))
        sections.append((title, drawings, columns if means is None else max(5, 2 * columns // 3)))
        if means is not None:
            pictures.append(means.split([*map(len, layers)])[number - 1])
    return sheet(layers, primitives, sections, pictures)


def sheet(
    layers: Sequence[Layer],
    primitives: Primitives,
    sections: Sequence[tuple[str, Sequence[Drawing], int]],
    pictures: Sequence[Tensor] = (),
) -> Figure:
    """Numbered cells under titles. The cells of a section share one scale."""
    wide = 2 if pictures else 1
    rows = (
        math.ceil(len(drawings) / columns) / (wide * columns) for _, drawings, columns in sections
    )
    heights = [share * WIDTH_INCHES + TITLE_INCHES for share in rows]
    figure, top = Figure((WIDTH_INCHES, sum(heights))), sum(heights)
    for number, (title, drawings, columns) in enumerate(sections):
        height = heights[number]
        figure.text(0.005, (top - 0.25) / sum(heights), title, fontsize=11)
        top -= height
        axis = figure.add_axes((0, top / sum(heights), 1, (height - TITLE_INCHES) / sum(heights)))
        likely = (xy[opacity > 0.1] for xy, _, opacity in drawings)
        seen = [xy if len(xy) else torch.zeros(1, 2) for xy in likely]
        sizes = torch.tensor([float((xy.amax(0) - xy.amin(0)).max()) for xy in seen])
        cell = 1.05 * float(sizes.max()) + 2 * layers[0].scale.spread
        moved = []
        for index, (xy, types, opacity) in enumerate(drawings):
            corner = cell * torch.tensor([wide * (index % columns), index // columns])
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
        right, bottom = wide * columns * cell, math.ceil(len(drawings) / columns) * cell
        if pictures:
            mosaic = _mosaic(pictures[number], columns)
            axis.imshow(mosaic.numpy(), extent=(0, right, bottom, 0), aspect="auto", zorder=0)
        axis.set(xlim=(0, right), ylim=(bottom, 0))
        axis.set_axis_off()
    return figure


def _mosaic(pictures: Tensor, columns: int) -> Tensor:
    """(H, W, 3), with a white cell before each picture."""
    shown = (
        pictures if pictures.shape[1] == 3 else pictures.mean(1, keepdim=True).expand(-1, 3, -1, -1)
    )
    cells = pad(
        shown.float(), (shown.shape[3] + 3, 1, 1, 1, 0, 0, 0, -len(shown) % columns), value=1
    )
    return cells.unflatten(0, (-1, columns)).permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1)
