"""Readable generative models of what things look like, from a few images and no labels."""

from mlgen import backgrounds
from mlgen.checkpoints import load, save
from mlgen.data.folders import ImageFolder
from mlgen.data.patch_files import read_patches
from mlgen.errors import InputError
from mlgen.templates.em import EM, FitOptions
from mlgen.templates.fitting import fit
from mlgen.templates.front_ends import Downsample
from mlgen.templates.model import TemplateMixture
from mlgen.templates.poses import Poses
from mlgen.templates.principal import PrincipalTemplates

__all__ = [
    "EM",
    "Downsample",
    "FitOptions",
    "ImageFolder",
    "InputError",
    "Poses",
    "PrincipalTemplates",
    "TemplateMixture",
    "backgrounds",
    "fit",
    "load",
    "read_patches",
    "save",
]
