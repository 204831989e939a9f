"""A table of landmarks: one row for each photograph."""

import csv
import io
import math
import re
from pathlib import Path

from mlgen.core.errors import InputError
from mlgen.data.faces.face import EYES, POINTS, Face

COORDINATES = [f"{point}_{axis}" for point in POINTS for axis in "xy"]
REQUIRED = ["image", *COORDINATES[: 2 * len(EYES)]]
ABSENT = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-"}
Row = tuple[int, list[str]]  # its line, and its cells


def read_landmarks_csv(path: Path) -> list[Face]:
    try:
        header, rows = _table(path.read_text(encoding="utf-8-sig"), path)
    except (UnicodeDecodeError, csv.Error):
        raise InputError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from None
    faces: dict[Path, Face] = {}
    for line, cells in rows:
        source = f"{path}, line {line}"
        if len(cells) < len(header) or any(cells[len(header) :]):
            raise InputError(
                f"{source} has {len(cells)} cells, but the header has {len(header)}; "
                "complete or remove the line, and quote cells that hold the separator"
            )
        face = _face(dict(zip(header, cells, strict=False)), path.parent, source)
        if face.image in faces:
            raise InputError(f"{source} lists {face.image.name} a second time; remove one row")
        faces[face.image] = face
    if not faces:
        raise InputError(f"{path} has no rows under its header; add one for each photograph")
    return sorted(faces.values(), key=lambda face: face.image)


def _table(text: str, path: Path) -> tuple[list[str], list[Row]]:
    """The header and the rows under it. The separator is the one that splits a header out."""
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        for index, (line, cells) in enumerate(rows):
            header = _column_names(cells)
            if len({"image", *COORDINATES} & set(header)) > 1:
                _check_header(header, f"{path}, line {line}")
                below = rows[index + 1 :]
                return header, [r for r in below if any(r[1]) and _column_names(r[1]) != header]
    raise InputError(f"{path} has no header row; it needs the columns {', '.join(REQUIRED)}")


def _column_names(cells: list[str]) -> list[str]:
    names = [re.sub(r"[\W_]+", "_", cell).strip("_").lower() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _check_header(header: list[str], source: str) -> None:
    for name in ("image", "subject", *COORDINATES):
        if header.count(name) > 1:
            raise InputError(f"{source} has the column {name} twice; remove one")
        if name in REQUIRED and name not in header:
            raise InputError(f"{source} has no column {name}; add it")


def _face(row: dict[str, str], folder: Path, source: str) -> Face:
    image = folder / row["image"].replace("\\", "/")
    if not image.is_file():
        raise InputError(
            f"{source}: the image {row['image']!r} is not in {folder}; add it, or remove the line"
        )
    points = {}
    for point in POINTS:
        x, y = (_number(row.get(f"{point}_{a}", ""), f"{source}: {point}_{a}") for a in "xy")
        if x is not None and y is not None:
            points[point] = (x, y)
    subject = row.get("subject", "").casefold()
    # Spreadsheets turn 01 into 1 or 1.0, and one person must not become two.
    whole = re.fullmatch(r"0*(\d+)(?:[.,]0+)?", subject)
    person = None if subject in ABSENT else whole[1] if whole else subject
    return Face(image, person, points, source)


def _number(cell: str, source: str) -> float | None:
    if cell.lower() in ABSENT:
        return None
    if re.fullmatch(r"[1-9]\d?,\d{3}", cell):
        raise InputError(
            f"{source} is {cell}, whose comma could mark thousands; use a decimal point"
        )
    try:
        number = float(cell.replace(",", "."))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise InputError(f"{source} is {cell!r}; give a number of pixels, such as 1274.5")
    return number
