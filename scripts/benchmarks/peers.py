"""Other libraries on the same data and threads. Those that are not installed are left out."""

import logging
import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from sklearn.mixture import GaussianMixture
from threadpoolctl import threadpool_limits

import mlgen
from benchmarks.timing import Job, SelfTimed, Settings, seconds
from mlgen.core.images.patches import Patches
from mlgen.templates.sphere import standardize

ITERATIONS = 4  # in one turn


def installed(module: str) -> bool:
    if find_spec(module) is None:
        print(f"({module} is left out; pip install '.[benchmark]' adds it)")
    return find_spec(module) is not None


def spherical_mixtures(patches: Patches, count: int, settings: Settings) -> dict[str, Job]:
    """One iteration of each, on float32 patches that were standardized beforehand."""
    rows = standardize(patches.stack().float()).flatten(1)
    fits = {"scikit-learn": _sklearn} | ({"torchgmm": _torchgmm} if installed("torchgmm") else {})
    return {
        name: SelfTimed(partial(_between_iterations, fit, rows, count, settings))
        for name, fit in fits.items()
    }


def _between_iterations(
    fit: Callable[..., None], rows: torch.Tensor, count: int, settings: Settings
) -> float:
    """The median time from one iteration's end to the next, which leaves out all setting up."""
    ends: list[float] = []
    with warnings.catch_warnings(action="ignore"):  # that the fit has not converged
        fit(rows, count, settings, lambda: ends.append(time.perf_counter()))
    return statistics.median(np.diff(ends).tolist())


def _sklearn(rows: torch.Tensor, count: int, settings: Settings, tick: Job) -> None:
    class Timed(GaussianMixture):
        def _m_step(self, *arguments: Any, **options: Any) -> None:
            super()._m_step(*arguments, **options)
            tick()

    options = {"covariance_type": "spherical", "init_params": "random_from_data", "random_state": 0}
    with threadpool_limits(torch.get_num_threads()):
        Timed(count, tol=0, max_iter=ITERATIONS, **options).fit(rows.numpy())


def _torchgmm(rows: torch.Tensor, count: int, settings: Settings, tick: Job) -> None:
    from pytorch_lightning import Callback
    from torchgmm.bayes import GaussianMixture

    class Timed(Callback):
        def on_train_epoch_end(self, _: Any, module: Any) -> None:
            if type(module).__name__ == "GaussianMixtureLightningModule":  # not the start
                seconds(lambda: None, settings.device)
                tick()

    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    trainer = {"accelerator": settings.device.type, "devices": 1, "enable_progress_bar": False}
    trainer |= {"max_epochs": ITERATIONS, "callbacks": [Timed()]}
    GaussianMixture(
        count,
        covariance_type="spherical",
        init_means=rows[:count],
        convergence_tolerance=-torch.inf,
        trainer_params=trainer,
    ).fit(rows.to(settings.device))


def opencv_loop(model: mlgen.TemplateMixture, patches: Patches) -> Job:
    """The correlations alone, at the same places: no posterior and no update.

    OpenCV cannot overhang, so its patches are padded, before the clock starts.
    """
    import cv2

    cv2.setNumThreads(torch.get_num_threads())
    border = model.poses.overhang
    images = [np.pad(patch[0].float().numpy(), border, "edge") for patch in patches.unstacked()]
    filters = []
    for canvases, support in zip(
        model.warps(model.templates.detach()), model.warps.support, strict=True
    ):
        box = np.ix_(support.any(1).numpy(), support.any(0).numpy())
        mask = support.float().numpy()[box]
        filters += [(c[0].float().numpy()[box], None if mask.all() else mask) for c in canvases]

    def job() -> None:
        for image in images:
            for template, mask in filters:
                if template.shape[0] <= image.shape[0] and template.shape[1] <= image.shape[1]:
                    cv2.matchTemplate(image, template, cv2.TM_CCOEFF_NORMED, mask=mask)

    return job
