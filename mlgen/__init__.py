"""Readable generative models of what things look like, from a few images and no labels."""

from mlgen import backgrounds
from mlgen.checkpoints import load, save
from mlgen.compositions.learner import Learner, compose
from mlgen.compositions.library import CompositionLibrary
from mlgen.compositions.primitives import GaborEdges, GradientEdgels, OwnPoints
from mlgen.compositions.search import LearnOptions
from mlgen.data.folders import ImageFolder
from mlgen.data.sources import read_patches
from mlgen.detected import TemplateDetections
from mlgen.errors import InputError
from mlgen.memory import Memory
from mlgen.templates.detector import Detector
from mlgen.templates.em import EM
from mlgen.templates.fitting import fit
from mlgen.templates.front_ends import Downsample
from mlgen.templates.model import TemplateMixture
from mlgen.templates.options import FitOptions
from mlgen.templates.poses import Poses
from mlgen.templates.principal import PrincipalTemplates
from mlgen.templates.scanning.detections import Detections, Scan
from mlgen.templates.scorer import Scorer
from mlgen.templates.selection import choose_n_templates

__all__ = [
    "EM",
    "CompositionLibrary",
    "Detections",
    "Detector",
    "Downsample",
    "FitOptions",
    "GaborEdges",
    "GradientEdgels",
    "ImageFolder",
    "InputError",
    "LearnOptions",
    "Learner",
    "Memory",
    "OwnPoints",
    "Poses",
    "PrincipalTemplates",
    "Scan",
    "Scorer",
    "TemplateDetections",
    "TemplateMixture",
    "backgrounds",
    "choose_n_templates",
    "compose",
    "fit",
    "load",
    "read_patches",
    "save",
]
