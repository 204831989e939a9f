"""The background models, under their public names."""

from mlgen.templates.backgrounds.photographic import Clutter, Natural
from mlgen.templates.backgrounds.simple import GRF, IID, Background, BackgroundSample, Recorded

__all__ = ["GRF", "IID", "Background", "BackgroundSample", "Clutter", "Natural", "Recorded"]
