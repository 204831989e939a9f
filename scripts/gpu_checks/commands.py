"""Every command on a device, against the same command on the CPU.

python -m gpu_checks.commands DEVICE SCRATCH REPORT
"""

import csv
import json
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from skimage import data

import mlgen
from mlgen.cli.main import main as mlgen_main
from mlgen.core.files import write_atomically
from mlgen.data.letters import render_letters


@dataclass(frozen=True)
class Check:
    name: str
    arguments: list[str]
    numbers: Callable[[Path], np.ndarray]  # from a run's folder
    tolerance: float  # for the norm of the difference, as a share of the reference's
    reference: str | None = None  # the device to compare with, if not the CPU


def tensors(folder: Path) -> np.ndarray:
    model = mlgen.load(folder)
    values = list(
        model.buffers() if isinstance(model, mlgen.CompositionLibrary) else model.parameters()
    )
    return np.concatenate([value.detach().flatten().numpy() for value in values])


def columns(name: str, *fields: str) -> Callable[[Path], np.ndarray]:
    def read(folder: Path) -> np.ndarray:
        with (folder / name).open() as file:
            return np.array([[row[f] for f in fields] for row in csv.DictReader(file)], float)

    return read


def array(name: str) -> Callable[[Path], np.ndarray]:
    return lambda folder: np.load(folder / name)


def likelihood(folder: Path) -> np.ndarray:
    """For fits whose start may fall another way by rounding."""
    return np.array([json.loads((folder / "metrics.json").read_bytes())["log_ratio"]])


def explained(folder: Path) -> np.ndarray:
    """The share of the primitives that a library's first layer models."""
    layers = json.loads((folder / "metrics.json").read_bytes())["layers"]
    return np.array([1 - layers[0]["unmodelled"]])


def checks(device: str, scratch: Path) -> Iterator[Check]:
    """Commands that use a model take the reference's, so that only they differ."""
    on_gpu = device != "cpu"
    faces = (255 * data.lfw_subset()[: 100 if on_gpu else 16]).astype(np.uint8)
    scene = data.grass()[: 400 if on_gpu else 60, : 500 if on_gpu else 80] // 4 + 90
    scene[12:37, 20:45] = faces[3]
    np.save(scratch / "faces.npy", faces)
    np.save(scratch / "letters.npy", render_letters()[: 26 if on_gpu else 3])
    Image.fromarray(scene).save(scratch / "scene.png")
    (scratch / "photos").mkdir()
    Image.fromarray(data.camera()[100:260, 150:310]).save(scratch / "photos" / "camera.png")
    patches, letters = (f"data.path={scratch}/{name}.npy" for name in ("faces", "letters"))

    def model(name: str) -> str:
        return f"checkpoint={scratch}/{name}/reference"

    train = ["train", patches, "model.n_templates=2", "fit.max_iter=3", "fit.tol=0"]
    posed = [*train, "poses=nose", "background=grf"]
    yield Check("train", posed, tensors, 1e-3)
    photos = f"background.path={scratch}/photos"
    by_em = ["model=detector", "fit.schedule=exact", "data.colour=false"]
    yield Check("train_detector", [*train, *by_em, photos], tensors, 1e-2)
    if on_gpu:
        yield Check("train_fused", [*posed, "fit.kernel=fused"], tensors, 1e-3)
        yield Check("train_pca", [*train, "model=pca"], tensors, 1e-3)
        yield Check(
            "train_variance", [*train, "poses=shifts", "model.variance=true"], tensors, 1e-3
        )
        yield Check("train_rank", [*train, "model.rank=3", "poses=shifts"], likelihood, 1e-2)
        clusters = ["train", patches, "model=clusters", "model.n_clusters=2"]
        yield Check("train_clusters", clusters, likelihood, 0.1)
        scores = columns("scores.csv", "log_ratio", "cluster")
        yield Check("score_clusters", ["score", model("train_clusters"), patches], scores, 1e-3)
        (scratch / "boxes.csv").write_text("name,x0,y0,x1,y1\nphotos/camera.png,20,20,120,130")
        boxed = [
            "train",
            "model=detector",
            f"data.path={scratch}/photos",
            f"data.boxes={scratch}/boxes.csv",
        ]
        yield Check("train_boxes", boxed, tensors, 0.2)
        finding = ["detect", model("train_boxes"), f"data.path={scratch}/photos", "top_k=1"]
        yield Check(
            "detect_boxes", finding, columns("detections.csv", "log_ratio", "x0", "y1"), 1e-2
        )
    yield Check("train_circle", [*train, "poses=circle"], likelihood, 0.1)
    yield Check("align", ["align", model("train_circle"), patches], array("averages.npy"), 1e-2)
    scores = columns("scores.csv", "log_ratio")
    yield Check("score", ["score", model("train"), patches], scores, 1e-4)
    detect = ["detect", model("train_detector"), f"data.path={scratch}/scene.png"]
    boxes = columns("detections.csv", "log_ratio", "x", "y", "width")
    yield Check("detect", detect, lambda folder: boxes(folder)[:1], 1e-3)
    yield Check("sample", ["sample", model("train")], array("samples.npy"), 1e-4)

    compose = ["compose", letters, "learn.areas=100", "learn.spare_iterations=2"]
    compose += ["learn.repair_iterations=1", "learn.max_compositions=8"]
    # A search that rounding sends another way ends in another library, of like quality.
    yield Check("compose", compose, explained, 0.15)
    if on_gpu:
        yield Check("compose_twice", compose, tensors, 0, reference=device)
    parse = ["parse", model("compose"), letters, "overlays=1"]
    yield Check("parse", parse, array("features.npy"), 0.05)
    if on_gpu:
        yield Check("parse_posed", [*parse, "scan.rotations=[0,20]"], array("features.npy"), 0.2)
        parts = ["compose", patches, "primitives=features", *compose[2:]]
        yield Check("compose_features", parts, explained, 0.15)


def compare(check: Check, device: str, scratch: Path) -> dict[str, Any]:
    seconds, numbers = {}, []
    for role, where in (("reference", check.reference or "cpu"), ("tested", device)):
        folder, start = scratch / check.name / role, time.perf_counter()
        sys.argv = ["mlgen", *check.arguments, f"device={where}", f"hydra.run.dir={folder}"]
        mlgen_main()
        seconds[f"{role}, on {where}"] = round(time.perf_counter() - start, 2)
        numbers.append(check.numbers(folder))
    difference = relative_difference(*numbers)
    passed = difference is not None and difference <= check.tolerance
    return {"passed": passed, "difference": difference, "tolerance": check.tolerance} | seconds


def relative_difference(expected: np.ndarray, found: np.ndarray) -> float | None:
    """None if there is nothing to compare."""
    if expected.shape != found.shape or not expected.any():
        return None
    difference = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    return float(difference) if np.isfinite(difference) else None


def main() -> None:
    device, scratch, path = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
    report = {}
    for check in checks(device, scratch):
        try:
            report[check.name] = compare(check, device, scratch)
        except (Exception, SystemExit):
            report[check.name] = {"passed": False, "error": traceback.format_exc()[-2000:]}
        write_atomically(path, json.dumps(report).encode())
    sys.exit(not all(outcome["passed"] for outcome in report.values()))


if __name__ == "__main__":
    main()
