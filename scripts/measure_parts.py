"""What a parse is good for. docs/composition-studies.md has the results.

scripts/run python scripts/measure_parts.py letters LIBRARY ...
scripts/run python scripts/measure_parts.py landmarks FACES [--seeds 0 1 2]
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import RidgeCV

import mlgen
from mlgen.compositions.inference.parses import Parse
from mlgen.data.faces.face import POINTS, Face
from mlgen.data.faces.sets import read_faces
from mlgen.data.letters import render_letters

SEARCH = {"min_scale": 0.7, "max_scale": 1.4, "rotations": (-30, -15, 0, 15, 30)}
ALPHABETS, PAGE = 4, 96
SIDE, PUPILS, SIZES, SHIFT, CROPS = 96, 24, (0.85, 1.18), 8, 8


def letters(library: mlgen.CompositionLibrary, font: str, seed: int) -> float:
    """The share of scaled and tilted letters whose features are nearest to their clean selves'."""
    random, pages = np.random.default_rng(seed), []
    for large in render_letters(font, 256).repeat(ALPHABETS, 1, 1).numpy():
        side, page = round(64 * 0.7 * 2 ** random.random()), Image.new("L", (PAGE, PAGE), 255)
        turned = Image.fromarray(large).rotate(
            random.uniform(-30, 30), Image.Resampling.BICUBIC, fillcolor=255
        )
        page.paste(turned.resize((side, side)), ((PAGE - side) // 2,) * 2)
        pages.append(page)
    nearest = torch.cdist(library(pages, **SEARCH), library(render_letters(font))).argmin(1)
    return float((nearest == torch.arange(len(pages)) % 26).double().mean())


def landmarks(faces: list[Face], seed: int) -> tuple[float, float]:
    """Mean errors on unseen people, in pupil distances: from the parts, and from the box alone."""
    random = np.random.default_rng(seed)
    people = random.permutation(sorted({face.person or face.image.name for face in faces}))
    unseen = set(people[: len(people) // 4])
    crops = [
        [
            _crop(face, random)
            for face in faces
            if ((face.person or face.image.name) in unseen) == is_test
            for _ in range(CROPS)
        ]
        for is_test in (False, True)
    ]
    library = mlgen.compose([image for image, _ in crops[0]], seed=seed)
    parses = [library.parse([image for image, _ in own]) for own in crops]
    truth = [np.stack([points for _, points in own]) for own in crops]
    errors = []
    for with_parts in (True, False):
        table, guesses = DictVectorizer(sparse=False), []
        for axis in (0, 1):
            known, asked = (
                [_positions(parse, axis, with_parts) for parse in own] for own in parses
            )
            ridge = RidgeCV(np.logspace(0, 6, 13)).fit(
                table.fit_transform(known), truth[0][..., axis]
            )
            guesses.append(ridge.predict(table.transform(asked)))
        distances = np.linalg.norm(np.stack(guesses, 2) - truth[1], axis=2).mean(1)
        errors.append(np.mean(distances / np.linalg.norm(truth[1][:, 0] - truth[1][:, 1], axis=1)))
    return errors[0], errors[1]


def _crop(face: Face, random: np.random.Generator) -> tuple[Image.Image, np.ndarray]:
    points = np.array([face.points[name] for name in POINTS])
    zoom = PUPILS * random.uniform(*SIZES) / np.linalg.norm(points[0] - points[1])
    corner = points.mean(0) - (SIDE / 2 + random.uniform(-SHIFT, SHIFT, 2)) / zoom
    left, top = corner = corner.round().astype(int)
    side = round(SIDE / zoom)
    crop = Image.open(face.image).convert("L").crop((left, top, left + side, top + side))
    return crop.resize((SIDE, SIDE)), (points - corner + 0.5) * SIDE / side - 0.5


def _positions(parse: Parse, axis: int, with_parts: bool) -> dict[str, float]:
    """The box, and each part's offset from where the root would put it; 0 if it is missing."""
    if not parse.trees:
        return dict.fromkeys(("left", "top", "right", "bottom"), 10 * SIDE / 2)
    tree = parse.trees[0]
    # Ten times larger, so that the ridge's penalty spares them.
    row = dict(zip(("left", "top", "right", "bottom"), 10 * np.array(tree.box), strict=True))
    if with_parts:
        root, by_type = (tree.root.x, tree.root.y)[axis], defaultdict(list)
        row |= {"root": 10 * root, f"model {tree.root.type}": 10}
        for path, node in tree.root.parts():
            row[path] = (node.x, node.y)[axis] - root
            by_type[f"{node.layer} {node.type}"].append(row[path])
        row |= {name: float(np.mean(own)) for name, own in by_type.items()}
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("study", choices=("letters", "landmarks"))
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--font", default="DejaVuSans")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    given = parser.parse_args()
    if given.study == "letters":
        for seed, path in enumerate(given.paths):
            print(f"{path}: {letters(mlgen.load(path), given.font, seed):.3f}", flush=True)  # type: ignore[arg-type]
        return
    for seed in given.seeds:
        parts, box = landmarks(read_faces(given.paths[0], POINTS).faces, seed)
        print(f"seed {seed}: {parts:.1%} from the parts, {box:.1%} from the box", flush=True)


if __name__ == "__main__":
    main()
