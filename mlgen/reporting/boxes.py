"""Detections drawn over their image."""

import torch
from PIL import Image
from torch import Tensor
from torchvision.utils import draw_bounding_boxes

from mlgen.core.images.patches import resample
from mlgen.templates.scanning.detections import Detections

MAX_SIDE = 2048
MAX_BOXES = 500


def boxes_picture(image: Tensor, found: Detections) -> Image.Image:
    """``image`` is from ``as_image``. Each box is labelled with its log ratio."""
    zoom, found = min(1.0, MAX_SIDE / max(image.shape)), found[:MAX_BOXES]
    size = [max(1, round(side * zoom)) for side in image.shape]
    grey = resample(image.nan_to_num(0).clamp(0, 1)[None, None], size)[0]
    picture = (255 * grey).round().to(torch.uint8).repeat(3, 1, 1)
    if len(found):
        corners = (zoom * (found.corners + 0.5) - 0.5).flatten(1)
        labels = [f"{score:.0f}" for score in found.log_ratio.tolist()]
        picture = draw_bounding_boxes(picture, corners, labels, "lime", width=1 + max(size) // 600)
    return Image.fromarray(picture.permute(1, 2, 0).numpy())
