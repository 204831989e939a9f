"""Choosing the number of templates by held-out likelihood."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor

from mlgen.core.errors import InputError
from mlgen.core.guest import as_guest
from mlgen.core.images.patches import PatchesLike
from mlgen.core.seeds import Stream, seeded
from mlgen.templates.backgrounds.simple import IID, Background, DrawnOnce
from mlgen.templates.fitting.em import EM
from mlgen.templates.fitting.options import FitOptions
from mlgen.templates.models.mixture import TemplateMixture

MAX_TEMPLATES = 16
MAX_PATCHES = 1500
FOLDS = 3
PATIENCE = 3  # counts in a row that are no better
STANDARD_ERRORS = 2.0
TOLERANCE = 0.1  # of the fits. Held-out means differ by far more


@dataclass(frozen=True)
class Choice:
    n_templates: int
    log_ratios: dict[int, float]  # the held-out mean, for each count that was tried


@as_guest
def choose_n_templates(
    model: TemplateMixture,
    patches: PatchesLike,
    background: Background | None = None,
    options: FitOptions | None = None,
) -> Choice:
    """Cross-validate models like ``model`` with 1, 2, ... templates. ``model`` is not changed.

    A count replaces a smaller one only if it is better by two standard errors, over patches.
    """
    options = options or FitOptions()
    options = replace(options, start=None, schedule="iid", batch_size=None, distributed=False)
    options = replace(options, tol=TOLERANCE if options.tol is None else options.tol)
    patches = model.read_for_fitting(patches)
    if model.null is None:
        patches = patches.select(~patches.flat())
    if len(patches) < FOLDS:
        raise InputError(f"choosing `n_templates` needs {FOLDS} patches or more; give a number")
    order = torch.randperm(len(patches), generator=seeded(options.seed, Stream.FOLDS))
    # The schedule compares with no background, so it serves only a variance or a front end.
    is_needed = model.null is not None or hasattr(model.front_end, "fit_background_")
    shared = DrawnOnce(background or model.default_background()) if is_needed else IID()
    used = order < MAX_PATCHES
    folds = [used & (order % FOLDS == fold) for fold in range(FOLDS)]

    def held_out(count: int) -> Iterator[Tensor]:
        for held in folds:
            own = replace(options, validation=patches.select(held))
            em = EM(model.untrained(count), patches.select(used & ~held), shared, own)
            deque(em, 0)
            yield cast(Tensor, em.held_out(em.history[-1].parameters)).double()

    best, scores = 1, {}
    for count in range(1, min(MAX_TEMPLATES, int((used & ~folds[0]).sum())) + 1):
        scores[count] = torch.cat(list(held_out(count)))
        gains = scores[count] - scores[best]
        if gains.mean() > STANDARD_ERRORS * gains.std() / len(gains) ** 0.5:
            best = count
        if count >= best + PATIENCE:
            break
    return Choice(best, {count: float(values.mean()) for count, values in scores.items()})
