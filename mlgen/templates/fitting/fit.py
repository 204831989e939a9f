"""One call that fits any kind of model."""

from typing import Any, overload

from mlgen.core.images.patches import PatchesLike
from mlgen.templates.backgrounds.interface import Background
from mlgen.templates.backgrounds.photographic import Natural
from mlgen.templates.fitting.em import EM
from mlgen.templates.fitting.options import FitOptions
from mlgen.templates.fitting.report import FitReport
from mlgen.templates.models.mixture import TemplateMixture
from mlgen.templates.models.principal import PrincipalTemplates


@overload
def fit(
    model: TemplateMixture,
    patches: PatchesLike,
    background: Background | None = ...,
    **options: Any,
) -> FitReport: ...
@overload
def fit(
    model: PrincipalTemplates,
    patches: PatchesLike,
    background: Background | None = ...,
    **options: Any,
) -> None: ...
def fit(
    model: TemplateMixture | PrincipalTemplates,
    patches: PatchesLike,
    background: Background | None = None,
    **options: Any,
) -> FitReport | None:
    """Fit ``model`` to ``patches``, in place. The model stays on its own device.

    A mixture is fitted by EM, and gets a report. Principal templates have a closed form.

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
    return EM(model, patches, background, chosen).finish()
