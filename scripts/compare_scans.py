"""Time scans of the tasks' test images beside dlib and the trained head, on one thread.

scripts/run python scripts/compare_scans.py TASKS MODELS --dlib PYTHON [--images N]

MODELS is the folder that compare_on_tasks.py was told to --keep.
docs/performance.md has the results.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
import torch
from comparisons.box_peers import Split, train_dlib
from comparisons.trained_head import train_head

import mlgen

DLIB_SCALES = {"min_scale": 0.6, "max_scale": 2.5}  # its larger scales cost it little


def seconds(job: Callable[[], object]) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def ratios(task: Path, models: Path, dlib: Path, count: int) -> dict[str, float]:
    train, pictures = Split(task, "train"), [own for own, _ in islice(Split(task, "test"), count)]
    pictures = pictures[: max(1, 2**21 // (pictures[0].width * pictures[0].height))]
    images, peer, head = (
        list(map(np.array, pictures)),
        train_dlib(dlib, train),
        train_head(train, 1),
    )
    fine, coarse = (
        mlgen.load(models / f"{name}-{task.name}.pt") for name in ("gradients", "pretrained")
    )
    scans: Any = fine.detect, coarse.detect
    assert peer.seconds
    for warm_up in scans:
        warm_up([images[0][:100, :100]])
    head.find(pictures[0].crop((0, 0, 100, 100)))
    poses = len(fine.get_buffer("head.turns").unique(dim=0))
    upright, posed = (sum(peer.seconds(image, n) for image in images) for n in (1, poses))
    return {
        "same poses / dlib": seconds(partial(scans[0], images, **DLIB_SCALES)) / posed,
        "default / dlib": seconds(partial(scans[0], images)) / upright,
        "pretrained / head": seconds(partial(scans[1], images))
        / seconds(lambda: list(map(head.find, pictures))),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", type=Path)
    parser.add_argument("models", type=Path)
    parser.add_argument("--dlib", type=Path, required=True, help="a Python that has dlib")
    parser.add_argument("--images", type=int, default=6, help="of each task, or two megapixels")
    given, rows = parser.parse_args(), []
    torch.set_num_threads(1)
    for task in sorted(path.parent for path in given.tasks.glob("*/train.csv")):
        rows.append(ratios(task, given.models, given.dlib, given.images))
        print(
            f"{task.name:<14}",
            *(f"{name} {value:5.2f}  " for name, value in rows[-1].items()),
            flush=True,
        )
    print(
        f"{'geometric mean':<14}",
        *(f"{name} {geometric_mean(r[name] for r in rows):5.2f}  " for name in rows[0]),
    )


if __name__ == "__main__":
    main()
