"""One annotation file as sheets of boxes. globox knows each format's coordinates."""

import json
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import yaml
from globox import BoundingBox, BoxFormat

from mlgen.core.boxes import DEFAULT_LABEL
from mlgen.core.errors import InputError
from mlgen.data.spreadsheets import NoTableError, number, read_table

CORNERS = ("x0", "y0", "x1", "y1")
ALIASES = dict.fromkeys(("image", "file", "filename", "file_name"), "name") | {"class": "label"}
ALIASES |= dict(zip(("xmin", "ymin", "xmax", "ymax"), CORNERS, strict=True))
ALIASES |= dict(zip(("x_min", "y_min", "x_max", "y_max"), CORNERS, strict=True))
CLASS_FILES = ("classes.txt", "obj.names", "data.yaml", "dataset.yaml")


class Sheet(NamedTuple):
    """One image's boxes."""

    name: str
    size: tuple[int, int] | None  # height and width
    boxes: list[BoundingBox]
    is_sidecar: bool = False  # the file is for this image alone, and is usually named after it


def from_json(path: Path) -> list[Sheet]:
    content = json.loads(path.read_bytes())
    if "shapes" in content:
        boxes = [_of_labelme(s) for s in content["shapes"] if len(s["points"]) > 1]
        size = _size(content.get("imageHeight"), content.get("imageWidth"))
        return [Sheet(content["imagePath"], size, boxes, True)]
    if "images" not in content or "annotations" not in content:
        raise NoTableError(f"{path} is neither COCO nor LabelMe; export it as one of those")
    labels = {each["id"]: str(each["name"]) for each in content["categories"]}
    sheets = {
        each["id"]: Sheet(each["file_name"], _size(each.get("height"), each.get("width")), [])
        for each in content["images"]
    }
    for each in content["annotations"]:
        if not each.get("iscrowd"):
            box = _box(labels[each["category_id"]], each["bbox"], BoxFormat.LTWH)
            sheets[each["image_id"]].boxes.append(box)
    return list(sheets.values())


def _of_labelme(shape: dict[str, Any]) -> BoundingBox:
    if shape.get("shape_type") == "circle":  # its centre, and a point on it
        sides = [2 * math.dist(*shape["points"])] * 2
        return _box(str(shape["label"]), [*shape["points"][0], *sides], BoxFormat.XYWH)
    return BoundingBox.from_labelme(shape)


def from_xml(path: Path) -> list[Sheet]:
    root = ElementTree.parse(path).getroot()
    if root.tag == "annotation":
        size = _size(root.findtext("size/height"), root.findtext("size/width"))
        boxes = list(map(BoundingBox.from_xml, root.iter("object")))
        return [Sheet((root.findtext("filename") or path.name).strip(), size, boxes, True)]
    if root.tag != "annotations" or root.find("image") is None:
        raise NoTableError(f"{path} is neither Pascal VOC nor CVAT for images; export one of those")
    return [
        Sheet(
            image.attrib["name"],
            _size(image.get("height"), image.get("width")),
            [_of_cvat(shape) for shape in image if shape.tag in ("box", "polygon")],
        )
        for image in root.iter("image")
    ]


def _of_cvat(shape: ElementTree.Element) -> BoundingBox:
    if shape.tag == "polygon":
        points = [list(map(float, pair.split(","))) for pair in shape.attrib["points"].split(";")]
        return BoundingBox.from_labelme({"label": shape.get("label"), "points": points})
    box, angle = BoundingBox.from_cvat(shape), math.radians(float(shape.get("rotation", 0)))
    (x, y, width, height), cos, sin = box.xywh, abs(math.cos(angle)), abs(math.sin(angle))
    sides = width * cos + height * sin, width * sin + height * cos
    return _box(box.label, [x, y, *sides], BoxFormat.XYWH) if angle else box


def from_csv(path: Path) -> list[Sheet]:
    """A row without corners names an image that has no box."""
    sheets: dict[str, Sheet] = {}
    for source, row in read_table(path, ("name", *CORNERS), ["label"], ALIASES):
        name, label = _unguarded(row["name"]), _unguarded(row.get("label", DEFAULT_LABEL))
        corners = [number(row[key], f"{source}: {key}") for key in CORNERS]
        sheet = sheets.setdefault(name, Sheet(name, None, []))
        if len(given := [value for value in corners if value is not None]) == 0:
            continue
        if len(given) < 4 or not name or not label:
            raise InputError(f"{source} has an empty cell; complete or remove the line")
        if given[2] < given[0] or given[3] < given[1]:
            raise InputError(f"{source} ends before it begins; give corners, not width and height")
        sheet.boxes.append(_box(label, given, BoxFormat.LTRB))
    return list(sheets.values())


def _unguarded(cell: str) -> str:
    """Without the apostrophe that keeps a spreadsheet from running it."""
    return cell[1:] if cell.startswith(("'=", "'+", "'-", "'@")) else cell


def yolo_rows(path: Path) -> list[list[float]]:
    lines = [line.split() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
    if lines and (len(lines[0]) < 5 or not lines[0][0].replace(".", "").isdigit()):
        raise NoTableError(f"{path} is not YOLO's: each line is a class number, x, y, w and h")
    return [list(map(float, line)) for line in lines]


def of_yolo(row: list[float], size: tuple[int, int], labels: Sequence[str]) -> BoundingBox:
    """A box, perhaps with a confidence after it, or a polygon."""
    kind, values = int(row[0]), row[1:5] if len(row) <= 6 else row[1:]
    if max(values) > 1.5:
        raise ValueError("YOLO's numbers are shares of the image, not pixels")
    if labels and not 0 <= kind < len(labels):
        raise ValueError(f"there is no name for class {kind}")
    label, scaled = (
        labels[kind] if labels else str(kind),
        [value * size[1 - index % 2] for index, value in enumerate(values)],
    )
    if len(values) <= 4:
        return _box(label, scaled, BoxFormat.XYWH)
    points = list(zip(scaled[::2], scaled[1::2], strict=True))
    return BoundingBox.from_labelme({"label": label, "points": points})


def yolo_labels(folder: Path) -> list[str]:
    """From the nearest list of classes. Without one, classes keep their numbers."""
    places = [folder, *folder.absolute().parents[:2]]
    for path in (place / name for place in places for name in CLASS_FILES):
        if path.is_file() and path.suffix == ".yaml":
            names = yaml.safe_load(path.read_bytes())["names"]
            return [str(names[index]) for index in range(len(names))]
        if path.is_file():
            return [line.strip() for line in path.read_text("utf-8-sig").strip().splitlines()]
    return []


def _box(label: str, numbers: Iterable[Any], form: BoxFormat) -> BoundingBox:
    coords: Any = tuple(map(float, numbers))
    return BoundingBox.create(label=label, coords=coords, box_format=form)


def _size(height: Any, width: Any) -> tuple[int, int] | None:
    """Some tools write 0 where they do not know."""
    size = round(float(height or 0)), round(float(width or 0))
    return size if min(size) > 0 else None
