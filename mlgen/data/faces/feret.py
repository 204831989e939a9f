"""The frontal photographs of a user's own copy of FERET, colour or grey."""

import re
from pathlib import Path

from mlgen.core.errors import InputError
from mlgen.data.faces.face import EYES, Face

FRONTAL = re.compile(r"\d{5}(_\d{6}_)?f[ab]")
POINT = re.compile(
    r"(right_eye|left_eye|nose|mouth)(?:_tip|_center)?_coord(?:inate)?s= *(\d+) +(\d+)"
)


def is_ground_truth(file: Path) -> bool:
    colour = file.suffix == ".txt" and "name_value" in file.parts
    return (colour or file.suffix == ".gnd") and bool(FRONTAL.match(file.name))


def read_feret(files: list[Path]) -> list[Face]:
    truths = list(filter(is_ground_truth, files))
    # The colour release includes the grey one, and reduced copies that the points do not fit.
    truths = [file for file in truths if file.suffix == ".txt"] or truths
    images = {
        file.name.partition(".")[0]: file
        for file in files
        if file.name.endswith((".ppm", ".ppm.bz2", ".tif", ".tif.bz2"))
        and not {"smaller", "thumbnails"} & set(file.parts[-3:])
    }
    faces = []
    for truth in truths:
        if truth.stem not in images:
            raise InputError(f"{truth} has no image of the same name; add it, or remove the file")
        found = POINT.findall(truth.read_text(encoding="latin-1"))
        points = {name: (float(x), float(y)) for name, x, y in found}
        if "right_eye" in points and "left_eye" in points:  # frontal faces are upright
            points |= zip(EYES, sorted(points[eye] for eye in EYES), strict=True)
        faces.append(Face(images[truth.stem], truth.name[:5], points, str(truth)))
    return faces
