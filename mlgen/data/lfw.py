"""The Labeled Faces in the Wild crops that ship with scikit-image."""

from dataclasses import dataclass

from torch import Tensor

from mlgen.core.images.patches import Size
from mlgen.core.images.resizing import resize
from mlgen.core.images.storage import as_tensor

N_FACES = 100
N_TRAINING = 75


@dataclass(frozen=True)
class LFW:
    """(n, 1, H, W) patches, 25x25 unless resized."""

    training: Tensor
    held_out: Tensor
    non_faces: Tensor


def load_lfw(size: Size | None = None) -> LFW:
    from skimage import data

    images = as_tensor(data.lfw_subset())[:, None]
    images = resize(images, size) if size else images
    return LFW(images[:N_TRAINING], images[N_TRAINING:N_FACES], images[N_FACES:])
