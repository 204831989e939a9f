"""The background models, under their public names."""

from mlgen.templates.backgrounds.interface import (
    GRF,
    IID,
    Background,
    BackgroundSample,
    Clutter,
    Natural,
    Recorded,
)

__all__ = ["GRF", "IID", "Background", "BackgroundSample", "Clutter", "Natural", "Recorded"]
