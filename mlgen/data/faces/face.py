"""One photograph of a face, with its landmarks."""

from dataclasses import dataclass
from pathlib import Path

# Right and left are the subject's: the right eye is on the image's left.
EYES = ("right_eye", "left_eye")
POINTS = (*EYES, "nose", "mouth")
Point = tuple[float, float]


@dataclass(frozen=True)
class Face:
    image: Path
    person: str | None
    points: dict[str, Point]  # (x, y) in the upright image's pixels; any may be absent
    source: str  # where the landmarks were read, for messages
