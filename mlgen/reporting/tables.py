"""Results as CSV and JSON."""

import csv
import io
import itertools
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlgen.compositions.inference.parses import Tree
from mlgen.core.files import write_atomically
from mlgen.templates.scanning.detections import Detections
from mlgen.templates.scoring.reducers import Matches

SCORE_FIELDS = ("log_ratio", "template", "scale", "rotation", "x", "y")
DETECTION_FIELDS = (*SCORE_FIELDS, "width", "height", "label", "correlation", "mirrored")
CORNER_FIELDS = ("x0", "y0", "x1", "y1")
OBJECT_FIELDS = ("object", "type", "log_ratio", "scale", "rotation", "mirrored", *CORNER_FIELDS)
PART_FIELDS = ("object", "part", "layer", "type", "x", "y")


def header(fields: Sequence[str]) -> bytes:
    return _encoded([["name", *fields]])


def read_log_ratios(path: Path) -> np.ndarray:
    with path.open(encoding="utf-8", newline="") as file:
        return np.fromiter((row[1] for row in itertools.islice(csv.reader(file), 1, None)), float)


def read_columns(path: Path) -> dict[str, Tensor]:
    """The float64 columns of scores.csv, by name."""
    with path.open(encoding="utf-8", newline="") as file:
        names = next(rows := csv.reader(file))[1:]
        table = np.fromiter((row[1:] for row in rows), (float, len(names)))
    return dict(zip(names, torch.from_numpy(table).T, strict=True))


def csv_rows(names: Sequence[str], results: Matches, fields: Sequence[str]) -> bytes:
    columns = (_numbers(getattr(results, field)) for field in fields)
    return _encoded(zip(map(as_text, names), *columns, strict=True))


def detection_rows(name: str, found: Detections) -> bytes:
    columns = {field: _numbers(getattr(found, field)) for field in DETECTION_FIELDS}
    columns["label"] = [as_text(found.labels[kind]) for kind in found.label.tolist()]
    names, corners = [as_text(name)] * len(found), map(_numbers, found.upright.T)
    return _encoded(zip(names, *columns.values(), *corners, strict=True))


def count_rows(name: str, found: Detections) -> bytes:
    counts = zip(found.labels, found.label.bincount(minlength=len(found.labels)), strict=True)
    return _encoded([as_text(name), as_text(label), str(int(n))] for label, n in counts)


def object_rows(name: str, trees: Sequence[Tree]) -> bytes:
    rows = (
        (number, own.root.type, own.log_ratio, own.scale, own.rotation, own.mirrored, *own.box)
        for number, own in enumerate(trees)
    )
    return _encoded([as_text(name), *(f"{value:.8g}" for value in row)] for row in rows)


def part_rows(name: str, trees: Sequence[Tree]) -> bytes:
    """A part's name starts with a letter, or a spreadsheet would take it for a date."""
    return _encoded(
        [
            as_text(name),
            str(number),
            f"p{path}",
            *(f"{v:.10g}" for v in (n.layer, n.type, n.x, n.y)),
        ]
        for number, tree in enumerate(trees)
        for path, n in tree.root.parts()
    )


def _numbers(values: Tensor) -> list[str]:
    return [f"{value:.8g}" for value in values.tolist()]


def _encoded(rows: Iterable[Sequence[str]]) -> bytes:
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue().encode(errors="backslashreplace")


def as_text(cell: str) -> str:
    """Keep a spreadsheet from running a name as a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, (json.dumps(content, indent=2, allow_nan=False) + "\n").encode())
