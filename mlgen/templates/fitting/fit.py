"""One call that fits any kind of model."""

from typing import Any, cast

from mlgen.core.images.patches import PatchesLike
from mlgen.templates.backgrounds.photographic import Natural
from mlgen.templates.backgrounds.simple import Background
from mlgen.templates.fitting.em import EM
from mlgen.templates.fitting.options import FitOptions
from mlgen.templates.models.mixture import TemplateMixture
from mlgen.templates.models.principal import PrincipalTemplates
from mlgen.templates.models.template_model import TemplateModel


def fit(
    model: TemplateModel, patches: PatchesLike, background: Background | None = None, **options: Any
) -> Any:
    """Fit ``model`` to ``patches``, in place. The model stays on its own device.

    A mixture is fitted by EM, and gets a ``FitReport``. Principal templates need neither.

    Args:
        patches: a tensor or array, or a list, ``Dataset`` or ``DataLoader``, which is read once.
        background: from ``mlgen.backgrounds``; left out, ``Natural()``, or for a detector
            ``Clutter()``.
        **options: the fields of ``FitOptions``, such as ``seed``, ``max_iter`` and ``n_init``.
    """
    chosen = FitOptions(**options)
    if isinstance(model, PrincipalTemplates):
        model.fit_(patches, background or Natural(), chosen.seed, chosen.device)
        return None
    return EM(cast(TemplateMixture, model), patches, background, chosen).finish()
