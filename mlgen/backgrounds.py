"""The background models, under their public names."""

from mlgen.templates.backgrounds.interface import Background, BackgroundSample, Recorded
from mlgen.templates.backgrounds.noise import GRF, IID
from mlgen.templates.backgrounds.photographic import Clutter, Natural

__all__ = ["GRF", "IID", "Background", "BackgroundSample", "Clutter", "Natural", "Recorded"]
