"""What every study has: patches to train on, and findings about the trained model."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

from matplotlib.figure import Figure
from torch import Tensor

from mlgen.patches import Patches
from mlgen.templates.backgrounds import Background
from mlgen.templates.em import FitOptions
from mlgen.templates.model import TemplateMixture


@dataclass(frozen=True)
class Fitted:
    model: TemplateMixture
    background: Background
    options: FitOptions


@dataclass(frozen=True)
class Findings:
    summary: str = ""
    metrics: dict[str, Any] = field(default_factory=dict)
    pictures: dict[str, Tensor | Figure] = field(default_factory=dict)  # by file stem


class Study(ABC):
    patches: Patches

    @abstractmethod
    def examine(self, fitted: Fitted) -> Findings: ...


@dataclass
class OwnPatches(Study):
    """A user's patches, with nothing to measure beyond the fit."""

    patches: Patches

    def examine(self, fitted: Fitted) -> Findings:
        return Findings()
