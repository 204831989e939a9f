"""Telling what kind of face set a folder holds, and reading it."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mlgen.core.errors import InputError
from mlgen.data.faces.face import Face
from mlgen.data.faces.feret import is_ground_truth, read_feret
from mlgen.data.faces.landmarks_csv import read_landmarks_csv
from mlgen.data.faces.tem import read_tem_files
from mlgen.data.folders import walk
from mlgen.data.images import SUFFIXES


class FaceSet(NamedTuple):
    faces: list[Face]
    left_out: list[str]  # photographs that lack landmarks, each with what it lacks


def read_faces(root: Path, needed: Sequence[str]) -> FaceSet:
    """The faces of a landmarks CSV, or of a folder with one, with .tem files or with FERET.

    Every face that is returned has the ``needed`` points.
    """
    if not root.exists():
        raise InputError(f"{root} does not exist; check the path")
    if root.is_file():
        return FaceSet(_require(read_landmarks_csv(root), needed), [])
    files = sorted(walk(root))
    tems = [file for file in files if file.suffix.lower() == ".tem"]
    ferets = list(filter(is_ground_truth, files))
    tables = [file for file in files if file.suffix.lower() in (".csv", ".tsv")]
    named = [file for file in tables if file.stem.lower() == "landmarks"]
    found = tems[:1] + ferets[:1] + named or tables
    if len(found) != 1:
        holds = f"both {found[0]} and {found[1]}" if found else "no landmarks"
        raise InputError(
            f"{root} holds {holds}; name a landmarks CSV, a folder of .tem files or a FERET copy"
        )
    if ferets:
        return _leave_out_incomplete(read_feret(files), needed, root)
    faces = _require(read_tem_files(files) if tems else read_landmarks_csv(found[0]), needed)
    images = {file for file in files if file.suffix.lower() in SUFFIXES}
    unlisted = sorted(images - {face.image for face in faces})
    return FaceSet(faces, [f"{file} has no landmarks" for file in unlisted])


def _lacks(face: Face, needed: Sequence[str]) -> str:
    missing = [point for point in needed if point not in face.points]
    return f"{face.source}: {face.image.name} has no {missing[0]} point" if missing else ""


def _require(faces: list[Face], needed: Sequence[str]) -> list[Face]:
    for face in faces:
        if lack := _lacks(face, needed):
            raise InputError(f"{lack}; give its x and y, or remove the line")
    return faces


def _leave_out_incomplete(faces: list[Face], needed: Sequence[str], root: Path) -> FaceSet:
    """FERET as published lacks points for many photographs."""
    lacks = [_lacks(face, needed) for face in faces]
    if all(lacks):
        raise InputError(f"no photograph in {root} can be used ({lacks[0]}); check the copy")
    complete = [face for face, lack in zip(faces, lacks, strict=True) if not lack]
    return FaceSet(complete, list(filter(None, lacks)))
