"""One call that fits any kind of model."""

from collections.abc import Sequence
from typing import Any, cast

from mlgen.core.errors import InputError
from mlgen.core.images.patches import PatchesLike
from mlgen.templates.backgrounds.photographic import Natural
from mlgen.templates.backgrounds.simple import Background
from mlgen.templates.fitting.detectors.learner import DetectorFit
from mlgen.templates.fitting.em import EM
from mlgen.templates.fitting.options import FitOptions
from mlgen.templates.models.detector import Detector
from mlgen.templates.models.mixture import TemplateMixture
from mlgen.templates.models.principal import PrincipalTemplates
from mlgen.templates.models.template_model import TemplateModel


def fit(
    model: TemplateModel,
    patches: PatchesLike,
    background: Background | None = None,
    *,
    boxes: Any = None,
    labels: Sequence[str] | None = None,
    **options: Any,
) -> Any:
    """Fit ``model`` to ``patches``, in place. The model stays on its own device.

    A mixture is fitted by EM, and gets a ``FitReport``. A detector gets a ``DetectorReport``,
    unless a ``schedule`` asks for plain EM on crops. Principal templates get none.

    Args:
        patches: a tensor or array, or a list, ``Dataset`` or ``DataLoader``, which is read once.
        background: from ``mlgen.backgrounds``; left out, ``Natural()``. A detector takes its
            photographs as further images that lack the thing.
        boxes: for a detector, where the things are in ``patches``, which are then whole images.
            They come from ``read_boxes``, or are an (n, 4) table of corners for each image.
        labels: the classes that a detector learns. Of crops, they are the names of subfolders.
        **options: the fields of ``FitOptions``, such as ``seed``, ``max_iter`` and ``n_init``.
    """
    chosen = FitOptions(**options)
    if isinstance(model, Detector) and chosen.schedule is None:
        return DetectorFit(model, patches, background, chosen, boxes, labels).finish()
    if boxes is not None or labels is not None:
        raise InputError("`boxes` and `labels` are for a detector, with no `schedule`")
    if isinstance(model, PrincipalTemplates):
        return model.fit_(patches, background or Natural(), chosen.seed, chosen.device)
    return EM(cast(TemplateMixture, model), patches, background, chosen).finish()
