"""Time one EM iteration at the size of the nose study, beside its floor and beside OpenCV.

scripts/run python scripts/benchmark.py [--device cuda] [--json FILE]
"""

import argparse
import json
import math
import statistics
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from skimage import data
from timing import Job, hardware, seconds

import mlgen
from mlgen.devices import full_precision

N_TEMPLATES = 16
TEMPLATE_SIZE = (15, 18)


def make_patches(count: int) -> list[np.ndarray]:
    """Windows of a photograph, from 16x18 to 30x33 as in the paper."""
    rng, photograph = np.random.default_rng(0), data.camera().astype(np.float32)
    patches = []
    for _ in range(count):
        height = int(rng.integers(16, 31))
        width = height + int(rng.integers(2, 4))
        top, left = rng.integers(0, 480, 2)
        patches.append(photograph[top : top + height, left : left + width])
    return patches


def products(n_windows: int, n_filters: int, length: int, device: torch.device) -> Job:
    """Filters by windows, then weights by windows, in the block size that is fastest here."""

    def in_blocks(block: int) -> Job:
        filters = torch.randn(n_filters, length, device=device)
        windows = torch.randn(length, block, device=device)
        scores, pull = windows.new_empty(n_filters, block), torch.zeros_like(filters)

        def job() -> None:
            with full_precision(device):
                for done in range(0, n_windows, block):
                    width = min(block, n_windows - done)
                    out = scores if width == block else None
                    weights = torch.mm(filters, windows[:, :width], out=out)
                    pull.addmm_(weights, windows[:, :width].T)

        return job

    jobs = [in_blocks(min(block, n_windows)) for block in (1024, 4096, 16384, n_windows)]
    return min(jobs, key=lambda job: min(seconds(job, device) for _ in range(3)))


def opencv_loop(model: mlgen.TemplateMixture, patches: list[np.ndarray]) -> Job:
    """The correlations alone, at the same places: no posterior and no update.

    OpenCV cannot overhang, so its patches are padded, before the clock starts.
    """
    patches = [np.pad(patch, model.poses.overhang, mode="edge") for patch in patches]
    filters = []
    for canvases, support in zip(
        model.warps(model.templates.detach()), model.warps.support, strict=True
    ):
        box = np.ix_(support.any(1).numpy(), support.any(0).numpy())
        mask = support.float().numpy()[box]
        filters += [(canvas[0].float().numpy()[box], mask) for canvas in canvases]

    def job() -> None:
        for patch in patches:
            for template, mask in filters:
                if mask.shape[0] <= patch.shape[0] and mask.shape[1] <= patch.shape[1]:
                    cv2.matchTemplate(patch, template, cv2.TM_CCOEFF_NORMED, mask=mask)

    return job


def measure(device_name: str, count: int, repeats: int) -> dict[str, Any]:
    patches = make_patches(count)
    model = mlgen.TemplateMixture(N_TEMPLATES, TEMPLATE_SIZE, mlgen.Poses.nose())
    options = mlgen.FitOptions(max_iter=repeats + 2, tol=0, device=device_name)
    em = mlgen.EM(model, patches, mlgen.backgrounds.IID(), options)
    layout, iterations = em.layout, iter(em)
    next(iterations)  # the start, and a warm-up
    device, n_filters = layout.device, N_TEMPLATES * len(model.poses.warps)

    # The windows that the patches have, without those that batching adds.
    n_windows = sum(
        math.prod(layout.n_places(group.size)) * len(group.indices) for group in em.patches.groups
    )
    # The least arithmetic: each warp's own pixels, at only the places where it may sit.
    least = sum(
        int(support.sum())
        * math.prod(
            max(0, a - b + 2 * model.poses.overhang + 1)
            for a, b in zip(patch.shape, box, strict=True)
        )
        for support, box in zip(model.warps.support, model.warps.boxes, strict=True)
        for patch in patches
    )
    pixels = math.prod(TEMPLATE_SIZE)
    jobs = {
        "iteration": lambda: next(iterations),
        "products": products(n_windows, n_filters, math.prod(model.warps.canvas), device),
        "unpadded_products": products(
            least // (pixels * len(model.poses.warps)), n_filters, pixels, device
        ),
    }
    # Taking turns spreads any drift in the machine's speed over all of them.
    rounds = [{name: seconds(job, device) for name, job in jobs.items()} for _ in range(repeats)]
    times = {name: statistics.median(round_[name] for round_ in rounds) for name in jobs}
    cv2.setNumThreads(torch.get_num_threads())
    times["opencv"] = seconds(opencv_loop(em.snapshot(), patches), torch.device("cpu"))
    ratios = {name: times["iteration"] / value for name, value in times.items()}
    return {"hardware": hardware(device), "patches": count, "seconds": times, "ratios": ratios}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="auto")
    parser.add_argument("--patches", type=int, default=499)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    arguments = parser.parse_args()
    result = measure(arguments.device, arguments.patches, arguments.repeats)
    print(f"{result['hardware']}; torch {torch.__version__}")
    print(f"{result['patches']} patches, {N_TEMPLATES} templates of 15x18, 9 warps, all shifts")
    print(f"{'':<20}{'seconds':>10}{'iteration / this':>20}")
    for name, value in result["seconds"].items():
        print(f"{name:<20}{value:>10.3f}{result['ratios'][name]:>20.3f}")
    if arguments.json:
        arguments.json.write_text(json.dumps(result, indent=2) + "\n")


if __name__ == "__main__":
    main()
