"""A run's TensorBoard events."""

import json
import textwrap
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from mlgen.reporting.figures import densities_figure, pose_priors_figure
from mlgen.templates.fitting.em import EM, Iteration

EVENT_FILES = "events.out.tfevents.*"
PROJECTOR_FILES = ("00000", "projector_config.pbtxt")
MAX_CURVES = 32  # templates that get curves of their own
MAX_MATCHES = 20_000  # patches in the histograms of correlations


class Board:
    """Writes into ``folder``. Events that an earlier attempt wrote after ``step`` are dropped."""

    def __init__(self, folder: Path, step: int = 0) -> None:
        if step:
            # TensorBoard reads files in order of name, which tells the time only to the second.
            time.sleep(1.01 - time.time() % 1)
        self.writer = SummaryWriter(str(folder), purge_step=step + 1 if step else None)
        self.step = step
        self._pictured: Tensor | None = None

    def record(self, iteration: Iteration, em: EM) -> None:
        self.step, result = iteration.step, iteration.result
        parameters, poses = result.parameters, em.model.poses
        stage = result.stage + (f"_round_{result.round}" if result.round else "")
        restart = f"restart_{result.restart}/" if result.restart else ""
        scalars = {f"log_ratio/{restart}{stage}": result.log_ratios[-1]}
        for name in ("weights", "rates", "sigmas"):
            values = getattr(parameters, name)[:MAX_CURVES].tolist()
            scalars |= {f"{name}/{m:02d}": value for m, value in enumerate(values)}
        for (name, priors), grid in zip(parameters.priors.items(), poses.axes, strict=False):
            if poses.circle and name == "rotation_priors":
                continue
            overall = zip(grid[:MAX_CURVES], (parameters.weights @ priors).tolist(), strict=False)
            scalars |= {f"pose_priors/{name.removesuffix('priors')}{v:g}": p for v, p in overall}
        self.scalars(scalars)

        count = len(result.log_ratios)
        is_new = self._pictured is None or not torch.equal(self._pictured, parameters.templates)
        if is_new and (count <= 10 or count % 10 == 0 or iteration.ends_stage):
            self._pictured = parameters.templates
            self.picture("templates", em.snapshot().picture())

    def record_fit(self, em: EM) -> None:
        """Draw the finished model."""
        model = em.model
        parameters = model.get_parameters().map(lambda value: value.detach().cpu())
        self.picture("final/templates", model.picture())
        if model.embedding is not None:  # clusters have no background patches to compare with
            return
        figure = densities_figure(parameters, em.matches(MAX_MATCHES), em.data.background_sample)
        self.picture("final/correlations", figure)
        if len(model.poses.warps) > 1:
            self.picture("final/pose_priors", pose_priors_figure(parameters, model.poses))

    def scalars(self, values: dict[str, float]) -> None:
        for tag, value in values.items():
            self.writer.add_scalar(tag, value, self.step)

    def picture(self, tag: str, picture: Image.Image | Figure) -> None:
        if isinstance(picture, Figure):
            self.writer.add_figure(tag, picture, self.step, close=False)
        else:
            self.writer.add_image(
                tag, np.array(picture.convert("RGB")).transpose(2, 0, 1), self.step
            )

    def projector(self, rows: Tensor, labels: Sequence[tuple[str, int]], images: Tensor) -> None:
        """Each row has a name, a cluster, and a (C, h, w) image from 0 to 1."""
        images = images if images.shape[1] == 3 else images.mean(1, keepdim=True)
        # The projector's table is split at tabs and line ends.
        plain = [[_encodable(" ".join(name.split())), str(number)] for name, number in labels]
        self.writer.add_embedding(rows, plain, images.float(), 0, "clusters", ["name", "cluster"])

    def text(self, tag: str, text: str) -> None:
        # TensorBoard renders Markdown; an indented block shows every character as it is.
        block = textwrap.indent("\n".join(text.splitlines()), "    ")
        self.writer.add_text(tag, _encodable(block), self.step)

    def hyperparameters(self, settings: dict[str, Any], metrics: dict[str, float]) -> None:
        plain = {key: _plain(value) for key, value in settings.items()}
        self.writer.add_hparams(plain, metrics, run_name=".", global_step=self.step)

    def flush(self) -> None:
        self.writer.flush()

    def close(self) -> None:
        self.writer.close()


def _plain(value: Any) -> str | float:
    if isinstance(value, int | float):
        return value
    return _encodable(value if isinstance(value, str) else json.dumps(value))


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
