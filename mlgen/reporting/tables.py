"""Results as CSV and JSON."""

import csv
import io
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mlgen.data.patch_files import PatchFiles
from mlgen.files import write_atomically
from mlgen.templates.inference import Matches
from mlgen.templates.scanning.detections import Detections

ROWS_AT_ONCE = 4096


def write_scores(path: Path, files: PatchFiles, matches: Matches) -> None:
    x, y = files.in_original_pixels(matches.x.cpu(), matches.y.cpu())
    columns = {
        "log_ratio": matches.log_ratio,
        "template": matches.template,
        "scale": matches.scale,
        "rotation": matches.rotation,
        "x": x,
        "y": y,
    }
    _write_csv(path, files.names, columns)


def write_detections(path: Path, names: Sequence[str], found: Sequence[Detections]) -> None:
    fields = ("log_ratio", "template", "scale", "rotation", "x", "y", "width", "height")
    columns = {field: torch.cat([getattr(each, field) for each in found]) for field in fields}
    rows = [name for name, each in zip(names, found, strict=True) for _ in range(len(each))]
    _write_csv(path, rows, columns)


def _write_csv(path: Path, names: Sequence[str], columns: dict[str, Tensor]) -> None:
    def encoded(rows: Iterable[list[str]]) -> bytes:
        csv.writer(text := io.StringIO()).writerows(rows)
        return text.getvalue().encode(errors="backslashreplace")

    def rows_from(start: int) -> Iterator[list[str]]:
        values = (column[start : start + ROWS_AT_ONCE].tolist() for column in columns.values())
        for index, numbers in enumerate(zip(*values, strict=True), start):
            yield [as_text(names[index]), *(f"{number:.8g}" for number in numbers)]

    parts = map(rows_from, range(0, len(names), ROWS_AT_ONCE))
    write_atomically(path, map(encoded, itertools.chain([[["name", *columns]]], parts)))


def as_text(cell: str) -> str:
    """Keep a spreadsheet from running a name as a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, (json.dumps(content, indent=2, allow_nan=False) + "\n").encode())
