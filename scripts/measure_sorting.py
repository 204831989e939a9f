"""Clusters and poses against their truth. docs/sorting.md has the results.

scripts/run python scripts/measure_sorting.py digits|turned|halves|auto|animals|poses|growth DATA

DATA is an .npz of digits with ``images`` and ``labels``; for animals a folder for each class; for
poses an .npy of pictures; and for growth any .npz of ``images``.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from comparisons.matching import accuracy
from scipy import ndimage

import mlgen
from mlgen.backgrounds import IID

CIRCLE, SCALES = mlgen.Poses(circle=True), (0.85, 0.92, 1.0, 1.08, 1.17)


def report(title: str, fitted: Any, tested: Any, labels: np.ndarray, **settings: Any) -> None:
    start = time.perf_counter()
    model = mlgen.cluster(fitted, len(set(labels)), **settings)
    found = accuracy(model.match(tested).cluster.numpy(), labels)
    print(f"{title}: {found:.4f}, in {time.perf_counter() - start:.0f} s", flush=True)


def digits(path: Path) -> None:
    data = np.load(path)
    report("All digits", data["images"], data["images"], data["labels"])


def halves(path: Path) -> None:
    data = np.load(path)
    first, second = np.array_split(np.random.default_rng(0).permutation(len(data["labels"])), 2)
    report("The other half", data["images"][first], data["images"][second], data["labels"][second])


def turned(path: Path) -> None:
    data, random = np.load(path), np.random.default_rng(0)
    rows = random.permutation(len(data["labels"]))[:5000]
    pairs = zip(data["images"][rows], random.uniform(0, 360, len(rows)), strict=True)
    images = np.stack([ndimage.rotate(one, angle, reshape=False, order=1) for one, angle in pairs])
    report("At any angle", images, images, data["labels"][rows], poses=CIRCLE)


def auto(path: Path) -> None:
    """On planted shapes, and on some of the kinds of digit."""
    data = np.load(path)
    images, labels = data["images"], data["labels"]
    for seed in range(10):
        random, count = np.random.default_rng(seed), 3 + seed % 8
        shapes = ndimage.gaussian_filter(random.normal(size=(count, 32, 32)), (0, 2.5, 2.5))
        kinds = random.choice(count, 60 * count, p=random.dirichlet([10] * count))
        planted = [
            _posed(shapes[k], *random.uniform([0.93, -10, -1, -1], [1.07, 10, 1, 1])) for k in kinds
        ]
        noisy = np.stack(planted) + random.normal(0, 0.3 * shapes.std(), (len(kinds), 32, 32))
        some = images[np.isin(labels, random.permutation(10)[:count])]
        some = some[random.permutation(len(some))[: 200 * count]]
        found = [len(mlgen.cluster(own).templates) for own in (noisy, some)]
        print(
            f"{count} clusters: found {found[0]} planted shapes and {found[1]} digits", flush=True
        )


def animals(path: Path) -> None:
    files = mlgen.read_patches(path, colour=True)
    labels = np.unique([name.partition("/")[0] for name in files.names], return_inverse=True)[1]
    report("Gradients", files, files, labels)
    pretrained = mlgen.front_ends.Pretrained(files.groups[0].channels)
    report("Pretrained", files, files, labels, front_end=pretrained)


def poses(path: Path) -> None:
    """One picture at a signal-to-noise ratio of 1, with a template from the noisy ones."""
    picture, random, count = np.load(path)[0], np.random.default_rng(0), 300
    grid = mlgen.Poses(SCALES, (-20, -10, 0, 10, 20), shifts=True)
    for name, own, most, side in (
        ("circle", mlgen.Poses(SCALES, circle=True), 180, 48),
        ("grid", grid, 20, 56),
    ):
        truth = random.uniform([0.88, -most, -2, -2], [1.13, most, 2, 2], (count, 4))
        padded = np.pad(picture, (side - len(picture)) // 2, "edge")
        images = np.stack([_posed(padded, *pose) for pose in truth])
        images += random.normal(0, picture.std(), images.shape)
        mlgen.fit(model := mlgen.TemplateMixture(1, picture.shape, own), images, IID())
        best = model.match(images)
        ratios = best.scale.numpy() / truth[:, 0]
        turns = np.exp(1j * np.radians(best.rotation.numpy() - truth[:, 1]))
        # The template's own centre is off the picture's by some fixed vector, which turns with it.
        moves = (
            (best.x + 1j * best.y).numpy()
            - (side - 1) / 2 * (1 + 1j)
            - truth[:, 2]
            - 1j * truth[:, 3]
        )
        moves /= truth[:, 0] * np.exp(-1j * np.radians(truth[:, 1]))
        errors = abs(np.angle(turns / turns.mean(), deg=True)), abs(moves - moves.mean())
        degrees, pixels, share = map(np.median, (*errors, abs(ratios / np.median(ratios) - 1)))
        print(f"{name}: {degrees:.2f} degrees, {pixels:.2f} px, {share:.1%} in scale", flush=True)


def growth(path: Path) -> None:
    images = np.load(path)["images"]
    for own in (images[:100], images[: len(images) // 10], images):  # the first warms up
        start = time.perf_counter()
        mlgen.cluster(own, 8, CIRCLE if images.dtype.kind == "f" else None)
        print(f"{len(own)} images: {time.perf_counter() - start:.1f} s", flush=True)


def _posed(image: np.ndarray, scale: float, degrees: float, x: float, y: float) -> np.ndarray:
    cos, sin, middle = (
        np.cos(np.radians(degrees)),
        np.sin(np.radians(degrees)),
        (len(image) - 1) / 2,
    )
    matrix = np.array([[cos, sin], [-sin, cos]]) / scale
    return ndimage.affine_transform(
        image, matrix, middle - matrix @ [middle + y, middle + x], mode="nearest"
    )


def main() -> None:
    studies: list[Callable[[Path], None]] = [digits, turned, halves, auto, animals, poses, growth]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("study", choices=[study.__name__ for study in studies])
    parser.add_argument("data", type=Path)
    given = parser.parse_args()
    with torch.no_grad():
        next(study for study in studies if study.__name__ == given.study)(given.data)


if __name__ == "__main__":
    main()
