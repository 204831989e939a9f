"""Figures made of titled rows of small images."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from matplotlib.figure import Figure
from torch import Tensor

from mlgen.core.images.pictures import as_picture
from mlgen.core.images.ranges import stretch
from mlgen.templates.models.mixture import TemplateMixture

WIDTH_INCHES = 9.0
MAX_TILES = 64
GAP = 0.08  # between tiles, as a share of their width
LINE_INCHES = 0.17


@dataclass(frozen=True)
class Section:
    title: str
    images: Tensor | Sequence[Tensor]  # (C, h, w) each; sizes may differ
    captions: Sequence[str] = ()
    columns: int = 8


def template_section(model: TemplateMixture, title: str = "Templates") -> Section:
    rows = zip(model.rates.tolist(), model.weights.tolist(), strict=True)
    captions = [f"rate {rate:.1f}\nweight {weight:.2f}" for rate, weight in rows]
    return Section(title, model.pictures, captions)


def gallery(sections: Sequence[Section]) -> Figure:
    """Each image is stretched from black to white. Within a section they share one scale."""
    heights = [_row_inches(section) * _rows(section) + 2 * LINE_INCHES for section in sections]
    figure, top = Figure((WIDTH_INCHES, sum(heights))), sum(heights)
    for section, height in zip(sections, heights, strict=True):
        axis = figure.add_axes((0, (top - height) / sum(heights), 1, height / sum(heights)))
        axis.set_axis_off()
        axis.text(GAP, 1.4 * LINE_INCHES, section.title, fontsize=11)
        cell, pixel = WIDTH_INCHES / section.columns, _pixel_inches(section)
        for index, image in enumerate(section.images[:MAX_TILES]):
            row, column = divmod(index, section.columns)
            centre, y = (column + 0.5) * cell, 2 * LINE_INCHES + row * _row_inches(section)
            tall, wide = (side * pixel for side in image.shape[1:])
            shown = as_picture(stretch(image.detach().double()))
            extent = (centre - wide / 2, centre + wide / 2, y + tall, y)
            axis.imshow(shown, "gray", extent=extent, interpolation="nearest", aspect="auto")
            if section.captions:
                caption = section.captions[index]
                axis.text(centre, y + tall + 0.04, caption, ha="center", va="top", fontsize=9)
        axis.set(xlim=(0, WIDTH_INCHES), ylim=(height, 0))
        top -= height
    return figure


def _rows(section: Section) -> int:
    return math.ceil(min(len(section.images), MAX_TILES) / section.columns)


def _pixel_inches(section: Section) -> float:
    longest = max(max(image.shape[1:]) for image in section.images[:MAX_TILES])
    return (1 - GAP) * WIDTH_INCHES / section.columns / longest


def _row_inches(section: Section) -> float:
    tallest = max(image.shape[1] for image in section.images[:MAX_TILES])
    lines = section.captions[0].count("\n") + 1 if section.captions else 0
    return tallest * _pixel_inches(section) + GAP + lines * LINE_INCHES
