"""Found boxes as files that an annotation tool opens."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from xml.etree import ElementTree

from globox import Annotation, AnnotationSet, BoundingBox

from mlgen.core.boxes import Boxes
from mlgen.core.errors import InputError
from mlgen.core.files import write_atomically

# Where each is written, and the ending of the files in that folder.
FORMATS = {"coco": "coco.json", "voc": "voc", "yolo": "yolo", "labelme": "labelme"}
ENDINGS = {"voc": ".xml", "yolo": ".txt", "labelme": ".json"}
HALF_SURE = 50  # the log ratio that has a confidence of 0.75


def check_format(form: str, names: Sequence[str]) -> None:
    if form not in FORMATS:
        raise InputError(f"`format={form}`: choose from {', '.join(FORMATS)}")
    stems = Counter(PurePosixPath(name).with_suffix("") for name in names)
    stems[PurePosixPath("classes")] += form == "yolo"
    if form in ENDINGS and (commonest := stems.most_common(1)[0])[1] > 1:
        raise InputError(
            f"`format={form}` would write two files named {commonest[0]}; use coco, or rename one"
        )


def write_boxes(
    boxes: Boxes, log_ratios: Sequence[float], labels: Sequence[str], form: str, folder: Path
) -> None:
    """Every image's size must be known."""
    sheets = {name: Annotation(name, size and size[::-1]) for name, size in boxes.images.items()}
    rows = zip(boxes.names, boxes.labels, boxes.corners.tolist(), log_ratios, strict=True)
    for name, label, corners, ratio in rows:
        # COCO's score lies between 0 and 1. This one keeps the order of the log ratios.
        score = 0.5 + math.atan(ratio / HALF_SURE) / math.pi if form == "coco" else None
        sheets[name].add(BoundingBox.create(label=label, coords=corners, confidence=score))
    for path, content in _files(list(sheets.values()), labels, form):
        write_atomically(folder / FORMATS[form] / path, content)


def _files(
    sheets: list[Annotation], labels: Sequence[str], form: str
) -> Iterator[tuple[Path, bytes]]:
    if form == "coco":  # COCO's tools take the number 0 for "none"
        content = AnnotationSet(sheets).to_coco(
            label_to_id={label: n for n, label in enumerate(labels, 1)},
            imageid_to_id={sheet.image_id: n for n, sheet in enumerate(sheets, 1)},
        )
        for annotation in content["annotations"]:
            annotation["id"] += 1
        yield Path(), json.dumps(content).encode()
        return
    if form == "yolo":
        yield Path("classes.txt"), "".join(f"{label}\n" for label in labels).encode()
    for sheet in sheets:
        if form == "yolo":
            text = sheet.to_yolo_darknet(label_to_id={label: n for n, label in enumerate(labels)})
        elif form == "voc":
            text = ElementTree.tostring(sheet.to_xml(), "unicode")
        else:  # LabelMe looks for the image from the file's own folder
            own = {"imagePath": Path(sheet.image_id).name, "version": "5.0.0", "flags": {}}
            text = json.dumps(sheet.to_labelme() | own)
        name = Path(sheet.image_id).with_suffix(ENDINGS[form])
        yield name, text.encode(errors="backslashreplace")
