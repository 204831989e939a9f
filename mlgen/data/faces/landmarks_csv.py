"""A table of landmarks: one row for each photograph."""

import re
from pathlib import Path

from mlgen.core.errors import InputError
from mlgen.data.faces.face import EYES, POINTS, Face
from mlgen.data.spreadsheets import ABSENT, number, read_table

COORDINATES = [f"{point}_{axis}" for point in POINTS for axis in "xy"]
REQUIRED = ["image", *COORDINATES[: 2 * len(EYES)]]


def read_landmarks_csv(path: Path) -> list[Face]:
    faces: dict[Path, Face] = {}
    for source, row in read_table(path, REQUIRED, ["subject", *COORDINATES], {}):
        face = _face(row, path.parent, source)
        if face.image in faces:
            raise InputError(f"{source} lists {face.image.name} a second time; remove one row")
        faces[face.image] = face
    if not faces:
        raise InputError(f"{path} has no rows under its header; add one for each photograph")
    return sorted(faces.values(), key=lambda face: face.image)


def _face(row: dict[str, str], folder: Path, source: str) -> Face:
    image = folder / row["image"].replace("\\", "/")
    if not image.is_file():
        raise InputError(
            f"{source}: the image {row['image']!r} is not in {folder}; add it, or remove the line"
        )
    points = {}
    for point in POINTS:
        x, y = (number(row.get(f"{point}_{a}", ""), f"{source}: {point}_{a}") for a in "xy")
        if x is not None and y is not None:
            points[point] = (x, y)
    subject = row.get("subject", "").casefold()
    # Spreadsheets turn 01 into 1 or 1.0, and one person must not become two.
    whole = re.fullmatch(r"0*(\d+)(?:[.,]0+)?", subject)
    person = None if subject in ABSENT else whole[1] if whole else subject
    return Face(image, person, points, source)
