"""Results as CSV and JSON."""

import csv
import io
import itertools
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mlgen.core.files import write_atomically
from mlgen.templates.scanning.detections import Detections
from mlgen.templates.scoring.reducers import Matches

SCORE_FIELDS = ("log_ratio", "template", "scale", "rotation", "x", "y")
DETECTION_FIELDS = (*SCORE_FIELDS, "width", "height")


def header(fields: Sequence[str]) -> bytes:
    return _encoded([["name", *fields]])


def read_log_ratios(path: Path) -> np.ndarray:
    with path.open(encoding="utf-8", newline="") as file:
        return np.fromiter((row[1] for row in itertools.islice(csv.reader(file), 1, None)), float)


def csv_rows(names: Sequence[str], results: Matches | Detections, fields: Sequence[str]) -> bytes:
    columns = ([f"{n:.8g}" for n in getattr(results, field).tolist()] for field in fields)
    return _encoded(zip(map(as_text, names), *columns, strict=True))


def _encoded(rows: Iterable[Sequence[str]]) -> bytes:
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue().encode(errors="backslashreplace")


def as_text(cell: str) -> str:
    """Keep a spreadsheet from running a name as a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, (json.dumps(content, indent=2, allow_nan=False) + "\n").encode())
