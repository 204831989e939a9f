"""Figures made of titled grids of small images."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from PIL import Image, ImageDraw
from torch import Tensor

from mlgen.core.images.pictures import GAP, GRID_PIXELS, image_grid
from mlgen.templates.models.mixture import TemplateMixture

MAX_TILES, TITLE_PIXELS = 64, 30


@dataclass(frozen=True)
class Section:
    title: str
    images: Tensor | Sequence[Tensor]  # (C, h, w) each; sizes may differ
    captions: Sequence[str] = ()
    columns: int = 8


def template_section(model: TemplateMixture, title: str = "Templates") -> Section:
    rows = zip(model.rates.tolist(), model.weights.tolist(), strict=True)
    return Section(title, model.pictures, [f"rate {r:.1f}\nweight {w:.2f}" for r, w in rows])


def gallery(sections: Sequence[Section]) -> Image.Image:
    blank = Image.new("RGB", (1, 1), "white")
    grids = [
        image_grid(s.images[:MAX_TILES], s.captions, s.columns) if len(s.images) else blank
        for s in sections
    ]
    tops = list(accumulate((grid.height + TITLE_PIXELS for grid in grids), initial=0))
    draw = ImageDraw.Draw(page := Image.new("RGB", (GRID_PIXELS, tops[-1]), "white"))
    for section, grid, top in zip(sections, grids, tops, strict=False):
        draw.text((GAP, top + 2 * GAP), section.title, "black", font_size=16)
        page.paste(grid, (0, top + TITLE_PIXELS))
    return page
