"""The front ends and the steps before them, under their public names."""

from mlgen.templates.front_ends.colour_gradients import ColourGradients
from mlgen.templates.front_ends.gradients import Gradients
from mlgen.templates.front_ends.pretrained import Pretrained
from mlgen.templates.front_ends.resizing import Downsample, Resize

__all__ = ["ColourGradients", "Downsample", "Gradients", "Pretrained", "Resize"]
