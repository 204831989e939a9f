"""Cutting parts of faces, aligned by the line between the pupils."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mlgen.core.errors import InputError
from mlgen.core.images.affine import affine_grid, sample
from mlgen.core.images.patches import Size
from mlgen.core.images.resizing import resize
from mlgen.core.seeds import seeded_numpy
from mlgen.data.faces.face import EYES, Face
from mlgen.data.images import read_image

MIN_PUPIL_PIXELS = 4


@dataclass(frozen=True)
class Part:
    """A window on a face.

    Attributes:
        points: the landmarks that it is centred on; each gives one patch.
        pupil_distance: in the patch's pixels, which sets the scale.
        drop: how far below the landmark its centre is, in pupil distances.
    """

    points: tuple[str, ...]
    size: Size
    pupil_distance: float
    drop: float = 0.0

    @property
    def needed(self) -> tuple[str, ...]:
        return (*EYES, *(point for point in self.points if point != "between_eyes"))

    def resized(self, size: Size | None) -> "Part":
        """The same width of the face, at another resolution."""
        size = size or self.size
        return replace(self, size=size, pupil_distance=self.pupil_distance * size[1] / self.size[1])


PARTS = {
    "eyes": Part(EYES, (30, 40), 50),
    "mouths": Part(("mouth",), (24, 40), 33),
    "noses": Part(("nose",), (22, 24), 22, drop=0.15),
    "faces": Part(("between_eyes",), (40, 40), 16, drop=0.45),
}


@dataclass(frozen=True)
class Crops:
    patches: Tensor  # (N, 1, H, W)
    faces: list[Face]  # that each was cut from


def cut_parts(faces: list[Face], part: Part) -> Crops:
    """Left eyes are mirrored, so that all eyes are right eyes."""
    patches = []
    for face in faces:
        image = read_face(face, part.needed)
        for point in part.points:
            patch = cut(image, face, point, part)
            patches.append(patch.flip(2) if point == "left_eye" else patch)
    return Crops(torch.stack(patches), [face for face in faces for _ in part.points])


@dataclass(frozen=True)
class PosedNoses:
    patches: list[Tensor]  # (1, H, W), from 16x18 to 30x33
    scales: Tensor  # relative to the middle of their range
    rotations: Tensor  # degrees, counter-clockwise as displayed


def cut_posed_noses(faces: list[Face], count: int, seed: int) -> PosedNoses:
    """As in section 4.3: turned by up to 10 degrees, scaled by 0.3 to 0.5, and loosely cropped."""
    rng, upright = seeded_numpy(seed), PARTS["noses"]
    scales, rotations = rng.uniform(0.3, 0.5, count) / 0.4, rng.uniform(-10, 10, count)
    heights = (upright.size[0] * scales * rng.uniform(0.97, 1.1, count)).round().astype(int)
    widths, shifts = heights + rng.integers(2, 4, count), rng.uniform(-1, 1, (count, 2))
    patches = {}
    for first, face in enumerate(faces[:count]):
        image = read_face(face, upright.needed)
        for i in range(first, count, len(faces)):
            size, distance = (int(heights[i]), int(widths[i])), upright.pupil_distance * scales[i]
            part = replace(upright, size=size, pupil_distance=distance)
            patches[i] = cut(image, face, "nose", part, rotations[i], tuple(shifts[i]))
    ordered = [patches[i] for i in range(count)]
    return PosedNoses(ordered, torch.tensor(scales), torch.tensor(rotations))


def read_face(face: Face, needed: tuple[str, ...]) -> Tensor:
    """The (H, W) photograph, once its landmarks are known to make sense on it."""
    image = read_image(face.image)
    height, width = image.shape
    for name, (x, y) in face.points.items():
        if name in needed and not (0 <= x <= width and 0 <= y <= height):
            raise InputError(
                f"{face.source}: {name} at x={x:g}, y={y:g} is outside {face.image.name}, which is "
                f"{width} wide and {height} high; correct it"
            )
    right, left = (face.points[eye] for eye in EYES)
    if math.dist(right, left) < MIN_PUPIL_PIXELS:
        raise InputError(f"{face.source}: the eyes nearly coincide; give landmarks in pixels")
    if right[0] >= left[0]:
        raise InputError(
            f"{face.source}: right_eye is the subject's right, so it must be on the image's left; "
            "swap the eyes, or turn the photograph upright"
        )
    if not image.isfinite().all():
        raise InputError(f"{face.image} holds NaN or infinity; repair or remove it")
    return image.double()


def cut(
    image: Tensor,
    face: Face,
    point: str,
    part: Part,
    rotation: float = 0.0,
    shift: tuple[float, ...] = (0.0, 0.0),
) -> Tensor:
    """A (1, h, w) patch in which the face is turned by ``rotation``. Edges are repeated."""
    right, left = (image.new_tensor(face.points[eye]) for eye in EYES)
    dx, dy = (left - right).tolist()
    step = math.hypot(dx, dy) / part.pupil_distance
    landmark = image.new_tensor(face.points[point]) if point in face.points else (right + left) / 2
    centre = landmark + part.drop * image.new_tensor([-dy, dx]) + step * image.new_tensor(shift)
    # Reading at least as finely as the photograph and then shrinking keeps aliasing out.
    fine = math.ceil(step)
    angle = -math.degrees(math.atan2(dy, dx)) - rotation
    size = (fine * part.size[0], fine * part.size[1])
    grid = affine_grid(size, image.new_tensor([step / fine]), image.new_tensor([angle]))
    return resize(sample(image[None, None], grid + centre), part.size)[0].float()
