"""``mlgen detect``"""

import io
from collections.abc import Iterator
from pathlib import Path

from omegaconf import DictConfig
from torch import Tensor
from tqdm import tqdm

from mlgen.cli.build import load_templates, note_passed_over
from mlgen.cli.output import claim, output_folder, refuse_to_overwrite
from mlgen.cli.schema import DetectConfig, ImagesConfig
from mlgen.cli.settings import read_settings, to_config, to_object
from mlgen.data import stacks
from mlgen.data.folders import ImageFolder
from mlgen.data.patch_files import read_patches
from mlgen.devices import resolve_device
from mlgen.errors import InputError
from mlgen.files import write_atomically
from mlgen.reporting.boxes import boxes_picture
from mlgen.reporting.tables import write_detections
from mlgen.templates.model import TemplateMixture
from mlgen.templates.scanning.detections import Scan
from mlgen.templates.scanning.scanner import as_image

DETECTIONS = "detections.csv"
RESULTS = (DETECTIONS, "overlays")


def run(hydra_config: DictConfig) -> None:
    settings, folder = read_settings(hydra_config), output_folder()
    config = to_object(settings, DetectConfig)
    scan = Scan(**vars(config.scan))
    if config.overlays < 0:
        raise InputError(f"overlays={config.overlays}: give 0 or more")
    refuse_to_overwrite(folder, RESULTS)
    model = load_templates(config.checkpoint).to(resolve_device(config.device))
    if not isinstance(model, TemplateMixture):
        raise InputError(
            f"{config.checkpoint} holds a PCA model, which cannot scan; use mlgen score"
        )
    names, images = _images(config.data)
    if config.background.path is not None:
        model.calibrate_(ImageFolder(config.background.path))
    elif model.calibration is None:
        print("Counting false alarms on the bundled photographs, as the model is not calibrated.")
    scanner, threshold = model.scanner(), model.threshold(config.false_alarms, scan)

    found, pictures = [], list[io.BytesIO]()
    for image in tqdm(images, total=len(names), leave=False, disable=None):
        found.append(scanner.detect(image, scan, threshold)[0])
        if len(pictures) < config.overlays:
            pictures.append(io.BytesIO())
            boxes_picture(image, found[-1]).save(pictures[-1], "jpeg", quality=90)
    with claim(folder, RESULTS, to_config(settings, DetectConfig)):
        write_detections(folder / DETECTIONS, names, found)
        for index, picture in enumerate(pictures):
            write_atomically(folder / "overlays" / f"{index:05d}.jpg", picture.getvalue())
    print(
        f"Boxes above a log ratio of {threshold:.1f}: {sum(map(len, found))}, "
        f"in {sum(map(bool, found))} of {len(names)} images."
    )
    print(f"Results: {folder / DETECTIONS}")


def _images(data: ImagesConfig) -> tuple[list[str], Iterator[Tensor]]:
    """A folder is read twice: a bad file then stops the command before hours of scanning."""
    if data.path is None:
        raise InputError("data.path is not set; name an image, a folder of them or a stack")
    if (path := Path(data.path)).suffix.lower() in stacks.SUFFIXES and path.is_file():
        files = read_patches(path, key=data.key)
        return list(files.names), (as_image(image, str(path)) for image in files.unstacked())
    folder = ImageFolder(path)
    note_passed_over(folder.passed_over)

    def read() -> Iterator[Tensor]:
        return (as_image(folder[index], str(file)) for index, file in enumerate(folder.paths))

    for _ in read():
        pass
    return folder.names, read()
