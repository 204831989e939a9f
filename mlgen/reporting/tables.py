"""Results as CSV and JSON."""

import csv
import io
import json
from pathlib import Path
from typing import Any

from mlgen.data.patch_files import PatchFiles
from mlgen.files import write_atomically
from mlgen.templates.inference import Matches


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
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["name", *columns])
    for name, *numbers in zip(files.names, *(c.tolist() for c in columns.values()), strict=True):
        writer.writerow([as_text(name), *(f"{number:.8g}" for number in numbers)])
    write_atomically(path, text.getvalue().encode(errors="backslashreplace"))


def as_text(cell: str) -> str:
    """Keep a spreadsheet from running a name as a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, (json.dumps(content, indent=2, allow_nan=False) + "\n").encode())
