"""Parsing at several scales, rotations and mirrorings, and keeping each thing's best."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import torch
from torch import Tensor

from mlgen.compositions.inference.parses import Parse, Tree
from mlgen.core.boxes import areas
from mlgen.core.errors import InputError
from mlgen.core.images.affine import affine_grid, sample
from mlgen.core.images.outliers import mended
from mlgen.core.images.resizing import resize

SCALES_PER_OCTAVE, SCALE_LIMITS, MAX_POSES = 4, (0.25, 4.0), 1024
SAME_THING = 0.4  # of the smaller of two boxes, that the other covers
# A finer view has more primitives, and so more evidence for anything. This power of them is fair.
FAIRNESS = 0.8


@dataclass(frozen=True)
class Pose:
    scale: float = 1.0
    rotation: float = 0.0
    mirrored: bool = False

    def size_of(self, size: Sequence[int]) -> tuple[int, int]:
        """The height and width of a view that holds a whole image."""
        cos, sin = (
            abs(wave(math.radians(self.rotation))) / self.scale for wave in (math.cos, math.sin)
        )
        return max(1, round(cos * size[0] + sin * size[1])), max(
            1, round(sin * size[0] + cos * size[1])
        )

    def view(self, images: Tensor) -> Tensor:
        """(n, C, H, W) images as they look with this pose undone. Their edges are repeated."""
        if self == Pose():
            return images
        size, pixels = images.shape[2:], mended(images)[0].double()
        small = resize(pixels, [max(1, round(side / max(1, self.scale))) for side in size])
        own = (torch.tensor([value], device=images.device) for value in vars(self).values())
        offsets = affine_grid(self.size_of(size), *own).double()
        sides, kept = (offsets.new_tensor(each[::-1]) for each in (size, small.shape[2:]))
        return sample(
            small, (offsets * kept / sides + (kept - 1) / 2).expand(len(images), -1, -1, -1)
        )

    def placed(self, parse: Parse, size: Sequence[int]) -> Parse:
        """A view's parse, in the coordinates of its image of this ``size``."""
        (height, width), angle = self.size_of(size), math.radians(self.rotation)
        cos, sin = self.scale * math.cos(angle), self.scale * math.sin(angle)

        def move(x: float, y: float) -> tuple[float, float]:
            x, y = (x - (width - 1) / 2) * (-1 if self.mirrored else 1), y - (height - 1) / 2
            return (size[1] - 1) / 2 + cos * x + sin * y, (size[0] - 1) / 2 - sin * x + cos * y

        trees = (replace(tree, root=tree.root.moved(move), **vars(self)) for tree in parse.trees)
        x, y, types = parse.points.T
        return Parse(tuple(trees), torch.stack([*move(x, y), types], 1), parse.features)  # type: ignore[list-item]


def poses_of(
    min_scale: float | None = None,
    max_scale: float | None = None,
    rotations: Sequence[float] | None = None,
    mirror: bool | None = None,
) -> list[Pose]:
    """What is left out is not searched."""
    least, most = min_scale or min(1.0, max_scale or 1), max_scale or max(1.0, min_scale or 1)
    if 0 in (min_scale, max_scale) or not SCALE_LIMITS[0] <= least <= most <= SCALE_LIMITS[1]:
        raise InputError(
            f"give {SCALE_LIMITS[0]} <= `min_scale` <= `max_scale` <= {SCALE_LIMITS[1]:g}"
        )
    steps = math.ceil(SCALES_PER_OCTAVE * math.log2(most / least) - 1e-9)
    scales = [least * (most / least) ** (step / max(1, steps)) for step in range(steps + 1)]
    angles = [0.0] if rotations is None else list(dict.fromkeys(map(float, rotations)))
    poses = [Pose(*own) for own in product(scales, angles, (False, True)[: 1 + bool(mirror)])]
    if not 0 < len(poses) <= MAX_POSES or not all(map(math.isfinite, angles)):
        raise InputError(f"`rotations`: give finite angles, for 1 to {MAX_POSES:,} poses in all")
    return poses


def best_of(parses: Sequence[Parse]) -> Parse:
    """Each thing's best tree. The primitives and features are those of the best one's pose."""
    trees = [(tree, parse) for parse in parses for tree in parse.trees]
    if not trees:
        return parses[len(parses) // 2]
    boxes = torch.tensor([tree.box for tree, _ in trees], dtype=torch.float64)
    sides = boxes[:, None, 2:].minimum(boxes[:, 2:]) - boxes[:, None, :2].maximum(boxes[:, :2])
    shared = sides.clamp(min=0).prod(2) / areas(boxes).minimum(areas(boxes)[:, None])
    merits = []
    for (tree, parse), rivals in zip(trees, shared > SAME_THING, strict=True):
        # It is judged against all that its rivals cover, or a part would do as well as the whole.
        low, high, xy = boxes[rivals, :2].amin(0), boxes[rivals, 2:].amax(0), parse.points[:, :2]
        count = int(((xy >= low) & (xy <= high)).all(1).sum())
        merits.append(tree.log_ratio / max(1, count) ** FAIRNESS)
    kept: list[int] = []
    for index in sorted(range(len(trees)), key=lambda row: -merits[row]):
        if not (shared[index, kept] > SAME_THING).any():
            kept.append(index)
    best: list[Tree] = sorted((trees[row][0] for row in kept), key=lambda tree: -tree.log_ratio)
    return replace(next(parse for tree, parse in trees if tree is best[0]), trees=tuple(best))
