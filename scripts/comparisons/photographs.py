"""Scans of whole photographs, with the default settings."""

import math
from collections.abc import Sequence

import torch

from mlgen.data.faces.face import EYES, Face
from mlgen.data.images import read_image
from mlgen.templates.backgrounds.photographs import Photographs
from mlgen.templates.models.mixture import TemplateMixture

REACH = 0.25  # of the pupil distance; a box that is centred this near is on an eye


def find_eyes(model: TemplateMixture, faces: Sequence[Face]) -> tuple[list[bool], list[int]]:
    """For each photograph: whether its right eye was found, and its boxes on neither eye."""
    found, stray = [], []
    for face, boxes in zip(faces, model.detect(read_image(f.image) for f in faces), strict=True):
        eyes = [face.points[eye] for eye in EYES]
        distances = torch.cdist(torch.stack([boxes.x, boxes.y], 1), boxes.x.new_tensor(eyes))
        on_eye = distances <= REACH * math.dist(*eyes)
        found.append(bool(on_eye[:, 0].any()))
        stray.append(int((~on_eye.any(1)).sum()))
    return found, stray


def false_alarm_rates(
    model: TemplateMixture, photographs: Photographs, asked: Sequence[float]
) -> list[float]:
    """The boxes a megapixel that photographs without the thing give, at each rate asked for."""
    images = [photographs[index] for index in range(len(photographs))]
    scores = torch.cat([found.log_ratio for found in model.detect(images, max(asked))])
    megapixels = sum(image.numel() for image in images) / 1e6
    return [int((scores > model.threshold(rate)).sum()) / megapixels for rate in asked]
