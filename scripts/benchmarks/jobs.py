"""Whole jobs from arrays to arrays, each beside its floor or its peer."""

import warnings
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from PIL import Image
from skimage import data
from sklearn.decomposition import PCA
from sklearn.mixture import GaussianMixture
from threadpoolctl import threadpool_limits

import mlgen
from benchmarks.peers import installed
from benchmarks.timing import Job, Result, Settings, in_turns
from benchmarks.workloads import WORKLOADS
from mlgen.backgrounds import IID

MANY, FEW, ITERATIONS = 400_000, 499, 50


def measure(settings: Settings) -> Iterator[Result]:
    count, device = settings.patches or MANY, settings.device
    few = replace(settings, repeats=min(3, settings.repeats))
    some = replace(WORKLOADS["eyes"], count=min(count, 40_000)).patches().stack().byte()
    some = some[some.flatten(1).amax(1) > some.flatten(1).amin(1)]
    patches = some.repeat(-(-count // len(some)), 1, 1, 1)[:count]
    model = mlgen.TemplateMixture(8, (30, 40)).to(device)
    steps = iter(
        mlgen.EM(model, patches, IID(), mlgen.FitOptions(max_iter=2**30, tol=0, device=device))
    )
    next(steps)
    jobs: dict[str, Job] = {
        "match": lambda: model.match(patches),
        "an EM iteration": lambda: next(steps),
    }
    jobs["a tenth of them"] = lambda: model.match(patches[: count // 10])
    yield Result(f"scoring: {count:,} patches of 30x40", in_turns(jobs, few))

    with threadpool_limits(torch.get_num_threads()), warnings.catch_warnings(action="ignore"):
        rows, pca = patches.flatten(1).numpy(), mlgen.PrincipalTemplates(8, (30, 40))
        jobs = {"mlgen": lambda: mlgen.fit(pca, patches, IID(), device=device)}
        jobs["scikit-learn"] = lambda: PCA(8, random_state=0).fit(rows.astype(np.float32))
        yield Result(f"PCA: {count:,} patches of 30x40", in_turns(jobs, replace(few, repeats=1)))

        peer = GaussianMixture(8, covariance_type="spherical", tol=0, max_iter=ITERATIONS)
        jobs = {"mlgen": lambda: mlgen.fit(model, patches[:FEW], IID(), max_iter=ITERATIONS, tol=0)}
        jobs["scikit-learn"] = lambda: peer.fit(rows[:FEW].astype(np.float32))
        yield Result(
            f"a whole fit: {FEW} patches, {ITERATIONS} iterations", in_turns(jobs, settings)
        )

    if installed("cv2"):
        yield from (_icon(side, settings) for side in (32, 64))


def _icon(side: int, settings: Settings) -> Result:
    import cv2

    screen = np.tile(data.coffee(), (3, 4, 1))[:1080, :1920].copy()
    icon = np.array(Image.fromarray(data.astronaut()[:256, 100:356]).resize((side, side)))
    screen[500 : 500 + side, 900 : 900 + side] = icon
    mlgen.fit(model := mlgen.Detector(), [icon], device=settings.device)
    model.to(settings.device)
    cv2.setNumThreads(torch.get_num_threads())
    jobs: dict[str, Job] = {
        "mlgen": lambda: model.detect([screen], min_scale=1, max_scale=1),
        "OpenCV": lambda: cv2.minMaxLoc(cv2.matchTemplate(screen, icon, cv2.TM_CCOEFF_NORMED)),
    }
    found = {"boxes": len(model.detect([screen], min_scale=1, max_scale=1)[0])}
    return Result(f"an icon of {side} px in 1920x1080", in_turns(jobs, settings), found)  # type: ignore[arg-type]
