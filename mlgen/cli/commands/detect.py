"""``mlgen detect``"""

from collections.abc import Iterator
from dataclasses import replace

from omegaconf import DictConfig
from torch import Tensor

from mlgen.cli.build import build_source, load_checkpoint
from mlgen.cli.runs.journal import Entry, Journal, Stream
from mlgen.cli.schema import DataConfig, DetectConfig
from mlgen.core.devices import resolve_device
from mlgen.core.errors import check_range
from mlgen.core.images.pictures import encoded
from mlgen.data.folders import ImageFolder
from mlgen.reporting.tables import DETECTION_FIELDS, csv_rows, header
from mlgen.templates.models.mixture import TemplateMixture
from mlgen.templates.scanning.detections import Detections, Preview
from mlgen.templates.scanning.layers import as_image
from mlgen.templates.scanning.scan import Scan

DETECTIONS = "detections.csv"
OVERLAY_SIDE = 2048


def run(hydra_config: DictConfig) -> None:
    journal = Journal("detect", hydra_config, DetectConfig, [DETECTIONS])
    if journal.progress.finished:
        return
    config = journal.config
    scan = Scan(**vars(config.scan))
    check_range("overlays", config.overlays, 0)
    model = load_checkpoint(config.checkpoint, config, TemplateMixture)
    model.to(resolve_device(config.device))
    source = build_source(DataConfig(**vars(config.data)), model.channels, whole=True)
    journal.check(model, source)
    # A folder is read twice: a bad file then stops the command before hours of scanning.
    for index in range(journal.progress.done, len(source.folder or ())):
        source.image(index)
    threshold = journal.once("threshold", lambda: _threshold(model, config, scan))
    scanner = model.scanner()
    columns = [*DETECTION_FIELDS, *["mirrored"] * (len(scan.table(scanner.trained).axes[2]) - 1)]

    def entries() -> Iterator[Entry]:
        for (index,) in journal.blocks(1):
            image = as_image(source.image(index), source.names[index], model.channels)
            found = scanner.detect(image, scan, threshold)[0]
            rows = csv_rows([source.names[index]] * len(found), found, columns)
            shown = {f"{index:05d}.jpg": _jpeg(image, found)} if index < config.overlays else {}
            yield Entry(1, [rows], {"boxes": len(found), "images": bool(found)}, shown)

    journal.write([Stream(lambda _: header(columns))], entries())
    totals = journal.progress.totals
    print(
        f"Boxes above a log ratio of {threshold:.1f}: {totals['boxes']}, "
        f"in {totals['images']} of {len(source)} images."
    )
    print(f"Results: {journal.folder / DETECTIONS}")


def _threshold(model: TemplateMixture, config: DetectConfig, scan: Scan) -> float:
    if config.background.path is not None:
        model.calibrate_(ImageFolder(config.background.path))
    elif model.calibration is None:
        print("Counting false alarms on the bundled photographs, as the model is not calibrated.")
    return model.threshold(config.false_alarms, scan)


def _jpeg(image: Tensor, found: Detections) -> bytes:
    picture = replace(found, preview=Preview.of(image, OVERLAY_SIDE)).picture()
    return encoded(picture, "jpeg", quality=90)
