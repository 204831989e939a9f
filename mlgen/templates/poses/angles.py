"""Angles in degrees, which repeat after a full turn."""

from collections.abc import Iterable


def distinct_turns(angles: Iterable[float]) -> tuple[float, ...]:
    """Of angles that are the same turn, as -180 and 180 are, only the first."""
    firsts: dict[float, float] = {}
    for angle in angles:
        firsts.setdefault(round(angle % 360, 9) % 360, float(angle))
    return tuple(firsts.values())
