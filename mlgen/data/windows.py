"""Randomly placed windows of photographs, as they are."""

import hashlib
from dataclasses import dataclass

import torch
from torch import Tensor

from mlgen.core.errors import InputError
from mlgen.core.images.outliers import in_windows
from mlgen.core.images.patches import Size, format_size
from mlgen.templates.backgrounds.photographs import Photographs, levels_of


@dataclass(frozen=True)
class RandomWindows:
    patches: Tensor  # (N, 1, h, w), in grey levels from 0 to 255
    photographs: Tensor  # (N,) which one each came from


def random_windows(
    photographs: Photographs, size: Size, count: int, generator: torch.Generator
) -> RandomWindows:
    """``count`` windows, shared evenly between the photographs."""
    order = torch.randperm(len(photographs), generator=generator)
    sources = order[torch.arange(count) % len(order)].sort().values
    patches = []
    for index, share in zip(*(v.tolist() for v in sources.unique(return_counts=True)), strict=True):
        pixels = levels_of(photographs[index], index)[0].float()
        name = photographs.paths[index] if hasattr(photographs, "paths") else "a photograph"
        if pixels.shape[0] < size[0] or pixels.shape[1] < size[1]:
            raise InputError(f"{name} is smaller than a patch of {format_size(size)}; remove it")
        windows = pixels.unfold(0, size[0], 1).unfold(1, size[1], 1)
        down, across = (torch.randint(n, (share,), generator=generator) for n in windows.shape[:2])
        if (missing := pixels.isnan()).any():
            if not len(whole := (~in_windows(missing, size)).nonzero()):
                raise InputError(f"{name} has a missing pixel in every patch; remove it")
            down, across = whole[torch.randint(len(whole), (share,), generator=generator)].T
        patches.append(windows[down, across])
    return RandomWindows(torch.cat(patches)[:, None], sources)


def digests(photographs: Photographs) -> set[bytes]:
    """One for each distinct picture, whatever its file is called."""
    pictures = (levels_of(photographs[i], i).round().numpy() for i in range(len(photographs)))
    return {hashlib.sha256(picture.tobytes()).digest() for picture in pictures}
