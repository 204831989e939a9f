"""The one exception that mlgen raises for bad input."""


class InputError(ValueError):
    """A file, array or argument cannot be used. The message names it, and the remedy.

    Python's arguments stand in backticks, where the command line finds and translates them.
    """


def first_line(error: BaseException) -> str:
    """Another library's complaint, cut down to fit inside a one-line message."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__
