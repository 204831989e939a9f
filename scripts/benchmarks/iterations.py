"""One EM iteration, beside its bare products, the torch path and the peers."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

import mlgen
from benchmarks import peers
from benchmarks.products import padded_products, unpadded_products
from benchmarks.timing import Job, Result, Settings, in_turns, seconds
from benchmarks.workloads import Workload, sized
from mlgen.backgrounds import GRF, IID, Background, Clutter, Natural
from mlgen.core.images.patches import Patches

# The paper's second stage is the hardest case: its posterior is flat, and its templates move.
CASES: list[tuple[Background, str]] = [
    (IID(), "distinct"),
    (Natural(), "distinct"),
    (GRF(), "paper"),
    (Natural(), "paper"),
    (Clutter(), "paper"),
]
WARM_UP = 3


def measure(name: str, settings: Settings) -> Iterator[Result]:
    workload, device = sized(name, settings), settings.device
    patches = workload.patches()
    options = mlgen.FitOptions(max_iter=WARM_UP, tol=0, device=device)
    first = mlgen.EM(workload.model(), patches, IID(), options)
    first.finish()
    model, chunks = first.model, first.data.chunks

    for background, schedule in CASES if name in ("noses", "natural") else CASES[:1]:
        case = (workload, patches, model.templates.detach(), background, schedule, settings)
        jobs = {
            "iteration": _iteration(*case, "fused"),
            "unpadded products": unpadded_products(chunks),
        }
        if plain := isinstance(background, IID):
            jobs |= {
                "padded products": padded_products(chunks),
                "torch path": _iteration(*case, "torch"),
            }
        if name == "eyes":
            jobs |= peers.spherical_mixtures(patches, workload.n_templates, settings)
        repeats = min(settings.repeats, 3) if name == "large" else settings.repeats
        times = in_turns(jobs, replace(settings, repeats=repeats))
        if plain and name in ("noses", "natural") and peers.installed("cv2"):
            times["OpenCV"] = seconds(peers.opencv_loop(model, patches), torch.device("cpu"))
        under = background.name + ("" if plain else f", schedule {schedule}")
        yield Result(f"{name}: {workload}; background {under}", times)


def _iteration(
    workload: Workload,
    patches: Patches,
    start: Tensor,
    background: Background,
    schedule: str,
    settings: Settings,
    kernel: str,
) -> Job:
    """Each call runs the next iteration of the first stage that uses the background."""
    variance = workload.variance and isinstance(background, Natural | Clutter)
    options = mlgen.FitOptions(
        max_iter=WARM_UP,
        tol=0,
        schedule=schedule,
        device=settings.device,
        start=start,
        kernel=kernel,
    )
    em = mlgen.EM(workload.model(variance), patches, background, options)
    steps = iter(em)
    for _ in range(1 if isinstance(background, IID) else WARM_UP + 1):
        next(steps)
    em.options = replace(options, max_iter=2**30)
    return lambda: next(steps)
