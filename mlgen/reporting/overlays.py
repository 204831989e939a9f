"""Parses drawn over their input."""

from collections.abc import Sequence

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from mlgen.compositions.inference.parses import Parse
from mlgen.compositions.library import CompositionLibrary
from mlgen.compositions.primitives.sources import OwnPoints
from mlgen.compositions.primitives.strokes import draw_primitives, palette
from mlgen.core.images.outliers import bad_pixels
from mlgen.core.images.patches import Patches
from mlgen.reporting.figures import panels

CLUTTER_COLOUR = np.full(3, 0.35)


def overlay(library: CompositionLibrary, image: Tensor, parse: Parse, name: str) -> Figure:
    figure, (axis,) = panels(1, 1, (4.0, 4.3))
    _draw(axis, library, image, parse, width=2.2)
    # Escaped, as the font may lack a name's letters and would take dollar signs for formulas.
    name = name.encode("ascii", "backslashreplace").decode()[-50:]
    axis.set_title(f"{name}\n{_caption(parse)}", fontsize=9, parse_math=False)
    return figure


def parse_sheet(library: CompositionLibrary, images: Patches, parses: Sequence[Parse]) -> Figure:
    figure, axes = panels(len(parses), 7, (1.45, 1.6))
    for axis, image, parse in zip(axes, images.unstacked(), parses, strict=True):
        _draw(axis, library, image, parse, width=1.3)
        axis.set_title(_caption(parse), fontsize=7, pad=2)
    return figure


def _caption(parse: Parse) -> str:
    if len(parse.trees) != 1:
        return f"{len(parse.trees) or 'no'} trees"
    return f"model {parse.trees[0].root.type}, log ratio {parse.trees[0].log_ratio:.0f}"


def _draw(
    axis: Axes, library: CompositionLibrary, image: Tensor, parse: Parse, width: float
) -> None:
    """A colour for each child of a root. Primitives in no tree are thin and grey."""
    primitives, points = library.primitives, parse.points
    if not isinstance(primitives, OwnPoints):
        pixels = image.double().mean(0).numpy()
        axis.imshow(np.ma.masked_where(bad_pixels(pixels), pixels), "gray", alpha=0.4)
    else:
        axis.set_aspect("equal", "datalim")
        axis.invert_yaxis()
    draw_primitives(axis, primitives, points[:, :2], points[:, 2], 0.8, CLUTTER_COLOUR, width / 2.5)
    parts = [(tree.root, child) for tree in parse.trees for child in tree.root.children]
    for number, (root, child) in enumerate(parts):
        rows = [[node.x, node.y, node.type] for node in child.walk() if node.layer == 0]
        leaves, colour = torch.tensor(rows, dtype=torch.float64), palette(number)
        draw_primitives(axis, primitives, leaves[:, :2], leaves[:, 2], 1.0, colour, width)
        axis.plot([root.x, child.x], [root.y, child.y], ":", color=colour, linewidth=width / 2)
    axis.set_axis_off()
