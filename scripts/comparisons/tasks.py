"""Sets of crops to train on, with held-out crops and the negatives that they compete with."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from skimage import data
from torch import Tensor

from comparisons.elsewhere import cut_elsewhere
from mlgen.data.faces.face import Face
from mlgen.data.faces.parts import Part, cut_parts
from mlgen.data.sources import read_patches

ELSEWHERE_PER_FACE = 30
FEW = 10
DRAWS_OF_FEW = 3


@dataclass(frozen=True)
class Split:
    training: Tensor
    test: Tensor
    others: Tensor  # the hard negatives


Tasks = dict[str, list[Split]]


def halves(faces: list[Face]) -> tuple[list[Face], list[Face]]:
    """The faces of the first half of the people, and of the rest."""
    people = list(dict.fromkeys(face.person for face in faces))
    first = set(people[: len(people) // 2])
    return [f for f in faces if f.person in first], [f for f in faces if f.person not in first]


def face_tasks(imm: list[Face], london: list[Face], part: Part) -> Tasks:
    """Each has the splits that test on the first half of the people, then those on the second."""

    def cut(faces: list[Face]) -> tuple[Tensor, Tensor]:
        others = cut_elsewhere(faces, part, ELSEWHERE_PER_FACE, seed=0)
        return cut_parts(faces, part).patches, others.patches

    of_imm, of_london = ([cut(half) for half in halves(faces)] for faces in (imm, london))
    all_imm, all_london = (torch.cat([own for own, _ in both]) for both in (of_imm, of_london))
    across = [Split(own, *test) for (own, _), test in zip(of_imm[::-1], of_imm, strict=True)]
    random = np.random.default_rng(0)
    few = [
        Split(s.training[random.choice(len(s.training), FEW, replace=False)], s.test, s.others)
        for s in across
        for _ in range(DRAWS_OF_FEW)
    ]
    return {
        "IMM to IMM": across,
        f"{FEW} to IMM": few,
        "London to IMM": [Split(all_london, *test) for test in of_imm],
        "IMM to London": [Split(all_imm, *test) for test in of_london],
    }


def lfw_task() -> Tasks:
    images = torch.from_numpy(data.lfw_subset())[:, None]
    return {"LFW faces": _two_folds(images[:100], images[100:])}


def cats_task(animals: Path) -> Tasks:
    files = read_patches(animals, (64, 64))  # the most that the exact step takes
    cats = torch.tensor([name.startswith("CatHead/") for name in files.names])
    return {"cats": _two_folds(files.stack()[cats], files.stack()[~cats])}


def _two_folds(crops: Tensor, others: Tensor) -> list[Split]:
    first, second = crops.chunk(2)
    return [Split(second, first, others), Split(first, second, others)]
