"""The names of the ``mlgen`` package."""

import mlgen.backgrounds as backgrounds
import mlgen.front_ends as front_ends
from mlgen.checkpoints.models import load, save
from mlgen.compositions.learning.learner import Learner, compose
from mlgen.compositions.learning.search import LearnOptions
from mlgen.compositions.library import CompositionLibrary
from mlgen.compositions.primitives.sources import GaborEdges, GradientEdgels, OwnPoints
from mlgen.core.boxes import Boxes
from mlgen.core.errors import InputError
from mlgen.core.memory import Memory
from mlgen.data.boxes.reading import read_boxes
from mlgen.data.folders import ImageFolder
from mlgen.data.sources import read_patches
from mlgen.meeting.detections import TemplateDetections
from mlgen.meeting.features import FeatureParts
from mlgen.templates.fitting.clustering import cluster
from mlgen.templates.fitting.em import EM
from mlgen.templates.fitting.fit import fit
from mlgen.templates.fitting.options import FitOptions
from mlgen.templates.fitting.selection import choose_n_templates
from mlgen.templates.front_ends.resizing import Downsample
from mlgen.templates.models.clusters import Clusters
from mlgen.templates.models.detector import Detector
from mlgen.templates.models.mixture import TemplateMixture
from mlgen.templates.models.principal import PrincipalTemplates
from mlgen.templates.models.scorer import Scorer
from mlgen.templates.poses.table import Poses
from mlgen.templates.scanning.detections import Detections
from mlgen.templates.scanning.scan import Scan

__all__ = [
    "EM",
    "Boxes",
    "Clusters",
    "CompositionLibrary",
    "Detections",
    "Detector",
    "Downsample",
    "FeatureParts",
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
    "cluster",
    "compose",
    "fit",
    "front_ends",
    "load",
    "read_boxes",
    "read_patches",
    "save",
]
