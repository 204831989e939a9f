"""A run that learns a detector. It takes seconds, so one that is resumed starts again."""

import hashlib
from dataclasses import asdict
from typing import Any

from mlgen.checkpoints.models import save
from mlgen.cli.build import build_boxes, build_detector, build_options, build_source
from mlgen.cli.plug_ins import build_backgrounds
from mlgen.cli.runs.run import Run
from mlgen.cli.schema import TrainConfig
from mlgen.cli.studies.templates import setup_of
from mlgen.core.boxes import Boxes
from mlgen.core.errors import InputError
from mlgen.data.folders import ImageFolder
from mlgen.data.patch_files import fingerprint
from mlgen.experiments.study import Findings, Fitted
from mlgen.reporting.figures import save_picture
from mlgen.reporting.mistakes import publish_evaluation
from mlgen.templates.fitting.detectors.learner import DetectorFit
from mlgen.templates.fitting.options import FitOptions


def learns_detector(config: TrainConfig) -> bool:
    """A schedule asks for plain EM on crops instead."""
    return config.model.name == "detector" and config.fit.schedule is None


def train_detector(this: Run) -> dict[str, Any]:
    config: TrainConfig = this.config
    setup, model = setup_of(config), build_detector(config)
    background, backgrounds = build_backgrounds(config.background, setup.photographs)
    options = build_options(FitOptions, config.fit, config)
    study = None if config.data.path else setup.study()
    images, boxes = (study.patches, None) if study else _images(config)
    described = boxes and [boxes.names, boxes.labels, boxes.corners.tolist()]
    state = this.state(
        {
            "data": images.fingerprint()
            if isinstance(images, ImageFolder)
            else fingerprint(images),
            "background": setup.background_fingerprint(),
            "boxed": hashlib.sha256(ascii(described).encode()).hexdigest(),
        }
    )
    report = DetectorFit(model, images, background, options, boxes, config.data.labels).finish()
    model.metadata["data_size"] = config.data.size  # for ``score`` to resize in the same way
    metrics: dict[str, Any] = {"classes": {k: asdict(v) for k, v in report.classes.items()}}
    with this.open(0) as board:
        state.save(model, [], this.folder)
        save(model, this.folder / "model.pt")
        save_picture(picture := model.picture(), this.folder / "templates.png")
        board.picture("final/templates", picture)
        board.text("report", str(report))
        print(report)
        if report.evaluation is not None:
            metrics |= publish_evaluation(report.evaluation, this.folder, board)
        fitted = Fitted(model, options, background, backgrounds)
        this.publish(study.examine(fitted) if study else Findings(), metrics, board)
    return metrics


def _images(config: TrainConfig) -> tuple[Any, Boxes | None]:
    data = config.data
    source = build_source(data, None if data.colour else 1, whole=True)
    if (boxes := build_boxes(data)) is not None:
        if data.size is not None or config.model.size is not None:
            raise InputError("boxes give their own sizes; leave data.size and model.size out")
        print(f"Learning from {len(boxes)} boxes in {len(set(boxes.names))} images.", flush=True)
    elif config.model.size is not None:
        raise InputError("a detector takes its size from its examples; leave model.size out")
    return source.folder if source.folder and data.size is None else source.read_all(), boxes
