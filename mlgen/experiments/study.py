"""What every study has: patches to train on, and findings about the trained model."""

from dataclasses import dataclass, field, replace
from typing import Any

from matplotlib.figure import Figure
from PIL import Image

from mlgen.core.errors import InputError
from mlgen.core.images.patches import Patches
from mlgen.reporting.galleries import Section
from mlgen.templates.backgrounds.simple import Background
from mlgen.templates.fitting.em import EM
from mlgen.templates.fitting.options import FitOptions
from mlgen.templates.models.mixture import TemplateMixture
from mlgen.templates.models.template_model import TemplateModel

# The three that the paper compares, in its order of merit from worst to best.
PAPER_BACKGROUNDS = ("iid", "grf", "natural")


@dataclass(frozen=True)
class Fitted:
    """A trained model, and what it takes to train another like it."""

    model: TemplateModel
    options: FitOptions
    background: Background
    backgrounds: dict[str, Background]  # every kind, with the run's settings

    @property
    def mixture(self) -> TemplateMixture:
        if not isinstance(self.model, TemplateMixture):
            raise InputError("this experiment needs a mixture; use model=correlation")
        return self.model

    def refit(self, patches: Patches, background: Background, **changes: Any) -> TemplateMixture:
        """A new mixture of the same shape, with ``changes`` to the options."""
        model = self.mixture.untrained(len(self.model.templates))
        EM(model, patches, background, replace(self.options, **changes)).finish()
        return model


@dataclass(frozen=True)
class Findings:
    summary: str = ""
    metrics: dict[str, Any] = field(default_factory=dict)
    figure: Figure | Image.Image | None = None


@dataclass
class Study:
    """Patches, with nothing to measure beyond the fit. Each study adds its own ``examine``."""

    patches: Patches

    def examine(self, fitted: Fitted) -> Findings:
        return Findings()

    def examples(self, count: int = 16) -> Section:
        """Training patches from across the set."""
        shown = self.patches.some(count).unstacked()
        title = f"Training patches ({len(shown)} of {len(self.patches):,})"
        return Section(title, shown, columns=16)
