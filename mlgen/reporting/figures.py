"""Pictures of a mixture. None of them touches pyplot's global state."""

import math
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from mlgen.core.files import write_atomically
from mlgen.core.images.pictures import encoded
from mlgen.templates.backgrounds.simple import BackgroundSample
from mlgen.templates.poses.table import Poses
from mlgen.templates.scoring.densities import background_log_density, feature_log_density
from mlgen.templates.scoring.parameters import Parameters
from mlgen.templates.scoring.reducers import Matches
from mlgen.templates.sphere import correlations

MAX_PANELS = 16


def save_picture(picture: Image.Image | Figure, path: Path) -> None:
    write_atomically(path, encoded(picture))


def panels(count: int, columns: int, size: tuple[float, float]) -> tuple[Figure, list[Axes]]:
    """A figure with ``count`` axes, each ``size`` (width, height) in inches."""
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    figure = Figure((columns * size[0], rows * size[1]), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def densities_figure(
    parameters: Parameters, matches: Matches, background: BackgroundSample
) -> Figure:
    """For the heaviest templates, measured correlations beside the densities fitted to them."""
    shown = parameters.weights.argsort(descending=True, stable=True)[:MAX_PANELS].sort().values
    figure, axes = panels(len(shown), 4, (3.0, 2.2))
    on_background = correlations(parameters.templates[shown], background.patches)
    s, bins = torch.linspace(-1, 1, 401), np.linspace(-1, 1, 41).tolist()
    for axis, m, measured in zip(axes, shown.tolist(), on_background, strict=True):
        won = matches.correlation[matches.template == m].cpu().clamp(-1, 1)
        hist = partial(axis.hist, bins=bins, density=True, histtype="stepfilled")
        hist(measured.numpy(), color="0.75", label="background patches")
        if len(won):
            hist(won.numpy(), color="C1", alpha=0.5, label="its patches")
        null = background_log_density(s, parameters.sigmas[m]).exp()
        feature = feature_log_density(s, parameters.rates[m]).exp()
        axis.plot(s.numpy(), null.numpy(), "k", label="background density")
        axis.plot(s.numpy(), feature.numpy(), "C3", label="feature density")
        axis.set_title(f"template {m}: best for {len(won)}", fontsize=10)
    pairs = (zip(*axis.get_legend_handles_labels(), strict=True) for axis in axes)
    labelled = {label: handle for handle, label in chain(*pairs)}
    figure.legend(labelled.values(), labelled, loc="outside upper center", ncols=min(4, len(axes)))
    figure.supxlabel("correlation", fontsize=10)
    return figure


def pose_priors_figure(parameters: Parameters, poses: Poses) -> Figure:
    figure, axes = panels(len(parameters.priors), 3, (3.6, 3.6))
    names, every = ("scale", "rotation (degrees)", "mirrored"), parameters.priors.values()
    for axis, name, values, priors in zip(axes, names, poses.axes, every, strict=False):
        image = axis.imshow(priors.numpy(), vmin=0, vmax=1, aspect="auto", interpolation="none")
        ticks = range(0, len(values), math.ceil(len(values) / 7))
        axis.set_xticks(ticks, [f"{values[tick]:g}" for tick in ticks])
        axis.set_yticks(range(0, len(priors), math.ceil(len(priors) / 16)))
        axis.set(xlabel=name, ylabel="template")
    figure.colorbar(image, ax=axes, label="prior")
    return figure
