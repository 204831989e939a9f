"""The exceptions that mlgen raises, and checks of arguments."""

import math
from collections.abc import Sequence


class InputError(ValueError):
    """A file, array or argument cannot be used. The message names it, and the remedy.

    Python's arguments stand in backticks, where the command line finds and translates them.
    """


class PeerLostError(ConnectionError):
    """Another process of the job has ended, or cannot be reached."""


def first_line(error: BaseException) -> str:
    """Another library's complaint, cut down to fit inside a one-line message."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__


def check_range(name: str, value: float | None, low: float, high: float = math.inf) -> None:
    """Refuse an argument that is given, and is not a finite number from ``low`` to ``high``."""
    if value is not None and not (low <= value <= high and value < math.inf):
        wanted = f"from {low:g} to {high:,}" if high < math.inf else f"{low:g} or more"
        raise InputError(f"`{name}={value}`: give {wanted}")


def check_size(name: str, size: Sequence[int]) -> tuple[int, int]:
    if not isinstance(size, Sequence) or len(size) != 2 or min(size) < 2:
        raise InputError(f"`{name.format(size)}`: give [height,width], each 2 or more")
    return int(size[0]), int(size[1])
