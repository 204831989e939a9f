"""Section 4.4: small templates for faces of any resolution, and sampling by brute force."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mlgen.core.errors import InputError
from mlgen.core.images.outliers import filled
from mlgen.core.images.patches import Size, format_size
from mlgen.core.seeds import seeded
from mlgen.experiments.study import Findings, Fitted, Study
from mlgen.reporting.galleries import Section, gallery, template_section
from mlgen.templates.backgrounds.photographs import Photographs, levels_of
from mlgen.templates.front_ends.resizing import Downsample
from mlgen.templates.sphere import correlations

N_SAMPLES = 16
MAX_LIBRARY = 200  # photographs that are searched
MAX_COARSE_SIDE = 256  # of a shrunken photograph; larger ones are searched with larger windows


@dataclass
class CoarseFaces(Study):
    library: Photographs
    other_resolutions: list[Tensor]  # the same faces, cut at other sizes

    @torch.no_grad()
    def examine(self, fitted: Fitted) -> Findings:
        model, generator = fitted.mixture, seeded(fitted.options.seed)
        chosen, wanted = model.draw_features(N_SAMPLES, generator)
        # A correlation of 1 is never met, so asking for it finds each template's best window.
        templates = torch.cat([model.templates[chosen], model.templates])
        targets = torch.cat([wanted, wanted.new_ones(len(model.templates))])
        _, shape = model.extractor.for_windows(model.size, model.patch_size)
        windows, reached = search(self.library, templates, targets, shape[1:])
        captions = [f"s = {correlation:.2f}" for correlation in reached.tolist()]
        sections = [
            self.examples(),
            template_section(model),
            Section("Samples by projection", model.sample(N_SAMPLES, fitted.options.seed), (), 16),
            Section("Samples by search of the library", windows[:N_SAMPLES], captions),
            Section("Each template's best window", windows[N_SAMPLES:], captions[N_SAMPLES:]),
        ]
        scores = model(self.patches)
        metrics = {"search_error": float((reached - targets)[:N_SAMPLES].abs().max())}
        lines = []
        for patches in self.other_resolutions:
            size, change = format_size(patches.shape[2:]), (model(patches) - scores).abs().median()
            metrics[f"median_change_at_{size}"] = float(change)
            lines.append(f"At {size}, the faces' log ratios change by a median of {change:.3f}.")
        return Findings("\n".join(lines), metrics, gallery(sections))


def search(
    library: Photographs, templates: Tensor, targets: Tensor, smallest: Size
) -> tuple[list[Tensor], Tensor]:
    """For each template, the window whose coarse version correlates nearest to its target.

    Windows are ``smallest`` or larger, and are returned at that size, with their correlations.
    """
    height, width = templates.shape[2:]
    best = torch.full_like(targets, torch.inf)
    windows = [torch.empty(0)] * len(targets)
    for pixels, (down, across) in _scaled(library, smallest, (height, width)):
        coarse = Downsample((pixels.shape[1] // down, pixels.shape[2] // across))(pixels[None])[0]
        places = coarse[0].unfold(0, height, 1).unfold(1, width, 1)
        values = correlations(templates, places.flatten(0, 1)[:, None])
        errors, nearest = (values - targets[:, None]).abs().min(1)
        for index in (errors < (best - targets).abs()).nonzero()[:, 0].tolist():
            y, x = divmod(int(nearest[index]), places.shape[1])
            window = pixels[:, y * down : (y + height) * down, x * across : (x + width) * across]
            windows[index] = Downsample(smallest)(window[None])[0]
            best[index] = values[index, nearest[index]]
    if best.isinf().any():
        raise InputError(
            f"study.library holds no {format_size(smallest)} window; use larger photographs"
        )
    return windows, best


def _scaled(library: Photographs, smallest: Size, size: Size) -> Iterator[tuple[Tensor, Size]]:
    """Each photograph, cropped for each of a range of whole reductions (down, across)."""
    for index in range(0, len(library), -(-len(library) // MAX_LIBRARY)):
        grey = levels_of(library[index], index).numpy()
        pixels = torch.from_numpy(filled(grey, np.isnan(grey[0])))
        height, width = pixels.shape[1:]
        down, across = (-(-fine // coarse) for fine, coarse in zip(smallest, size, strict=True))
        while height // down >= size[0] and width // across >= size[1]:
            if max(height // down, width // across) <= MAX_COARSE_SIDE:
                yield pixels[:, : height - height % down, : width - width % across], (down, across)
            down, across = -(-4 * down // 3), -(-4 * across // 3)
