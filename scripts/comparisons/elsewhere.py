"""Windows of faces that are not on a part: the negatives that lie closest to it."""

import math

import numpy as np
import torch
from torch import Tensor

from mlgen.data.faces.face import EYES, Face
from mlgen.data.faces.parts import Crops, Part, cut, read_face

# From the point between the eyes, in pupil distances: from cheek to cheek, and brow to chin.
TOP_LEFT, BOTTOM_RIGHT = (-1.0, -0.8), (1.0, 1.7)
CLEARANCE = 0.35  # from the part's own landmarks


def cut_elsewhere(faces: list[Face], part: Part, per_face: int, seed: int) -> Crops:
    """Windows of the part's size and scale, at random places on each face."""
    random, patches = np.random.default_rng(seed), list[Tensor]()
    for face in faces:
        image = read_face(face, part.needed)
        right, left = (np.array(face.points[eye]) for eye in EYES)
        places = random.uniform(TOP_LEFT, BOTTOM_RIGHT, (20 * per_face, 2))
        own = np.array([face.points[point] for point in part.points]) - (right + left) / 2
        distances = np.linalg.norm(places[:, None] - own / math.dist(right, left), axis=2)
        for place in places[distances.min(1) > CLEARANCE][:per_face] * part.pupil_distance:
            patches.append(cut(image, face, "between_eyes", part, shift=tuple(place)))
    return Crops(torch.stack(patches), [face for face in faces for _ in range(per_face)])
