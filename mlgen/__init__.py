"""Readable generative models of what things look like, from a few images and no labels."""

from mlgen import backgrounds
from mlgen.errors import InputError
from mlgen.templates.em import EM, FitOptions, fit
from mlgen.templates.model import TemplateMixture
from mlgen.templates.poses import Poses

__all__ = ["EM", "FitOptions", "InputError", "Poses", "TemplateMixture", "backgrounds", "fit"]
