"""Choosing the number of templates by held-out likelihood."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mlgen.core.errors import InputError
from mlgen.core.guest import as_guest
from mlgen.core.images.patches import PatchesLike
from mlgen.templates.backgrounds.interface import Background, DrawnOnce
from mlgen.templates.fitting.em import EM
from mlgen.templates.fitting.options import FitOptions
from mlgen.templates.models.mixture import TemplateMixture
from mlgen.templates.models.sampling import seeded

MAX_TEMPLATES = 16
MAX_PATCHES = 1500
FOLDS = 3
PATIENCE = 3  # counts in a row that are no better
STANDARD_ERRORS = 2.0
STREAM = 2**31 + 2  # that no fit draws from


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
    # Against a smooth background, further templates gain by their luck with sigma alone.
    options = options or FitOptions()
    options = replace(options, start=None, schedule="iid", batch_size=None, distributed=False)
    patches = model.read(patches)
    patches.check_finite()
    if len(patches) and model.null is None:
        patches = patches.select(~patches.flat())
    if len(patches) < FOLDS:
        raise InputError(f"model.n_templates=auto needs {FOLDS} patches or more; give a number")
    order = torch.randperm(len(patches), generator=seeded(options.seed, STREAM))
    used, shared = order < MAX_PATCHES, DrawnOnce(background or model.default_background())
    folds = [used & (order % FOLDS == fold) for fold in range(FOLDS)]

    def held_out(count: int) -> Iterator[Tensor]:
        for held in folds:
            trial = model.untrained(count)
            em = EM(trial, patches.select(used & ~held), shared, options)
            em.finish(calibrate=False)
            with torch.no_grad():
                trial.to(em.layout.device)
                yield trial(patches.select(held), options.chunk_size, options.memory).double()

    best, scores = 1, {}
    for count in range(1, min(MAX_TEMPLATES, int((used & ~folds[0]).sum())) + 1):
        scores[count] = torch.cat(list(held_out(count)))
        gains = scores[count] - scores[best]
        if gains.mean() > STANDARD_ERRORS * gains.std() / len(gains) ** 0.5:
            best = count
        if count >= best + PATIENCE:
            break
    return Choice(best, {count: float(values.mean()) for count, values in scores.items()})
