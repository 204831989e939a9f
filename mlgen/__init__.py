"""Readable generative models of what things look like, from a few images and no labels."""

from mlgen import backgrounds
from mlgen.checkpoints import load, save
from mlgen.data.folders import ImageFolder
from mlgen.data.patch_files import read_patches
from mlgen.errors import InputError
from mlgen.templates.em import EM, FitOptions, fit
from mlgen.templates.model import TemplateMixture
from mlgen.templates.poses import Poses

__all__ = [
    "EM",
    "FitOptions",
    "ImageFolder",
    "InputError",
    "Poses",
    "TemplateMixture",
    "backgrounds",
    "fit",
    "load",
    "read_patches",
    "save",
]
