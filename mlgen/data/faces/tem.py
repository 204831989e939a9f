"""WebMorph and Psychomorph .tem files with 189 points, as in the London set."""

import re
from pathlib import Path

import numpy as np

from mlgen.core.errors import InputError
from mlgen.data.faces.face import Face
from mlgen.data.images import SUFFIXES

N_POINTS = 189
# Each landmark is the mean of these points.
INDICES = {"right_eye": [0], "left_eye": [1], "nose": [54, 60], "mouth": [96, 101]}


def read_tem_files(files: list[Path]) -> list[Face]:
    """One face for each .tem among ``files``. Its image has the same name."""
    images = {file.with_suffix(""): file for file in files if file.suffix.lower() in SUFFIXES}
    faces = []
    for file in files:
        if file.suffix.lower() == ".tem":
            if (image := images.get(file.with_suffix(""))) is None:
                raise InputError(f"{file} has no image of the same name; add it, or remove this")
            numbered = re.match(r"(\d+)_", file.stem)
            person = numbered[1] if numbered else file.stem
            faces.append(Face(image, person, _points(file), str(file)))
    return faces


def _points(file: Path) -> dict[str, tuple[float, float]]:
    try:
        count, *numbers = file.read_text(encoding="utf-8-sig").split()
        points = np.array(numbers[: 2 * N_POINTS], dtype=float).reshape(int(count), 2)
        if len(points) != N_POINTS:
            raise ValueError
    except ValueError:
        raise InputError(
            f"{file} does not start with the count {N_POINTS} and that many x y lines; "
            "export it again, or list the landmarks in a CSV"
        ) from None
    return {name: tuple(points[indices].mean(0).tolist()) for name, indices in INDICES.items()}
