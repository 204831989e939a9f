"""Tables as spreadsheets save them, with any separator, titles above, and decimal commas."""

import csv
import io
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from mlgen.core.errors import InputError

ABSENT = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-"}
Row = tuple[int, list[str]]  # its line, and its cells


def read_table(
    path: Path, required: Sequence[str], optional: Sequence[str], aliases: Mapping[str, str]
) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row's place, for messages, and its cells by column."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        header, rows = _table(text, path, required, optional, aliases)
    except (UnicodeDecodeError, csv.Error):
        raise InputError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from None
    for line, cells in rows:
        source = f"{path}, line {line}"
        if len(cells) < len(header) or any(cells[len(header) :]):
            raise InputError(
                f"{source} has {len(cells)} cells, but the header has {len(header)}; "
                "complete or remove the line, and quote cells that hold the separator"
            )
        yield source, dict(zip(header, cells, strict=False))


class NoTableError(InputError):
    """The file lacks the columns, so it may be a table of something else."""


def _table(
    text: str,
    path: Path,
    required: Sequence[str],
    optional: Sequence[str],
    aliases: Mapping[str, str],
) -> tuple[list[str], list[Row]]:
    """The header and the rows under it. The separator is the one that splits a header out."""
    known = [*required, *optional]
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        for index, (line, cells) in enumerate(rows):
            names = _column_names(cells)
            header = [n if aliases.get(n) in names else aliases.get(n, n) for n in names]
            if len(set(known) & set(header)) > 1:
                _check_header(header, known, required, f"{path}, line {line}")
                below = rows[index + 1 :]
                return header, [r for r in below if any(r[1]) and _column_names(r[1]) != names]
    raise NoTableError(f"{path} has no header row; it needs the columns {', '.join(required)}")


def _column_names(cells: list[str]) -> list[str]:
    names = [re.sub(r"[\W_]+", "_", cell).strip("_").lower() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _check_header(
    header: list[str], known: Sequence[str], required: Sequence[str], source: str
) -> None:
    for name in known:
        if header.count(name) > 1:
            raise InputError(f"{source} has the column {name} twice; remove one")
        if name in required and name not in header:
            raise NoTableError(f"{source} has no column {name}; add it")


def number(cell: str, source: str) -> float | None:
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
