"""A scan with 72 plain filters beside OpenCV, and a 24-megapixel scan's time and memory."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from skimage import data

import mlgen
from benchmarks.memory import in_fresh_process
from benchmarks.peers import installed
from benchmarks.timing import Job, Result, Settings, in_turns, seconds
from mlgen.templates.scanning.layers import as_image


def measure(settings: Settings) -> Iterator[Result]:
    image = np.hstack([data.camera(), data.brick()])[:, :768].astype(np.float32)
    corners = np.random.default_rng(0).integers(100, 400, (72, 2))
    filters = np.stack([image[y : y + 30, x : x + 40] for y, x in corners])
    model = mlgen.TemplateMixture(72, (30, 40))
    model.templates.data = torch.from_numpy(filters)[:, None]
    model.to(settings.device)
    scan = mlgen.Scan(min_scale=1, max_scale=1, rotations=[0])
    # From the pixels to boxes, with the filters' spectra made anew each time.
    jobs: dict[str, Job] = {
        "scan": lambda: model.scanner().detect(as_image(image, "image"), scan, threshold=400)
    }
    if installed("cv2"):
        import cv2

        cv2.setNumThreads(torch.get_num_threads())
        jobs["OpenCV"] = lambda: [
            cv2.matchTemplate(image, f, cv2.TM_CCOEFF_NORMED).max() for f in filters
        ]
    yield Result("scanning: 768x512, 72 filters of 30x40", in_turns(jobs, settings))
    if settings.detector is not None:
        taken, peak = in_fresh_process(_scan_large, settings.detector, settings.device)
        yield Result(
            "scanning: 6000x4000, the default scan", {"scan": taken}, {"anonymous MB": peak}
        )


def _scan_large(checkpoint: Path, device: torch.device) -> float:
    model, image = mlgen.load(checkpoint), np.tile(data.camera(), (8, 12))[:4000, :6000]
    if not isinstance(model, mlgen.TemplateMixture):
        raise mlgen.InputError(f"{checkpoint} holds no mixture of templates")
    return seconds(lambda: model.to(device).detect([image]), device)
