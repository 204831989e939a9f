"""The sizes of the EM workloads. Their patches are windows of the bundled photographs."""

from dataclasses import dataclass, replace

import numpy as np
import torch

import mlgen
from benchmarks.timing import Settings
from mlgen.core.images.patches import Patches, Size, format_size
from mlgen.core.seeds import seeded
from mlgen.data.windows import random_windows
from mlgen.templates.backgrounds.photographs import bundled_photographs


@dataclass(frozen=True)
class Workload:
    count: int
    patch_sizes: list[Size]
    n_templates: int
    size: Size
    poses: mlgen.Poses
    variance: bool = False  # where the background has photographs to measure it on

    def patches(self, seed: int = 0) -> Patches:
        photographs, generator = bundled_photographs(), seeded(seed)
        shares = np.bincount(np.arange(self.count) % len(self.patch_sizes)).tolist()

        def draw(size: Size, count: int) -> torch.Tensor:
            """Flat windows are drawn again, as a fit would leave them out."""
            windows = random_windows(photographs, size, count + count // 50 + 9, generator).patches
            usable = (~Patches.of_stack(windows).flat()).nonzero()[:, 0]
            return windows[usable[torch.randperm(len(usable), generator=generator)[:count]]]

        return Patches.collect(map(draw, self.patch_sizes, shares))

    def model(self, variance: bool = False) -> mlgen.TemplateMixture:
        return mlgen.TemplateMixture(self.n_templates, self.size, self.poses, variance=variance)

    def __str__(self) -> str:
        sizes = dict.fromkeys(map(format_size, (self.patch_sizes[0], self.patch_sizes[-1])))
        return (
            f"{self.count:,} patches of {' to '.join(sizes)}, "
            f"{self.n_templates} templates of {format_size(self.size)}"
        )


NOSE_SIZES = [(height, height + more) for height in range(16, 31) for more in (2, 3)]
WORKLOADS = {
    "eyes": Workload(40_000, [(30, 40)], 8, (30, 40), mlgen.Poses()),
    "noses": Workload(499, NOSE_SIZES, 16, (15, 18), mlgen.Poses.nose()),
    "natural": Workload(12_753, [(15, 15)], 16, (10, 10), mlgen.Poses(shifts=True), True),
    # Its 9 warps have 25.3 shifts on average.
    "large": Workload(
        100_000, [(18, 18)], 64, (13, 13), mlgen.Poses((0.9, 1, 1.1), (-8, 0, 8), shifts=True)
    ),
}
LARGE_ON_A_GPU = 1_000_000


def sized(name: str, settings: Settings) -> Workload:
    workload, on_gpu = WORKLOADS[name], settings.device.type == "cuda"
    count = LARGE_ON_A_GPU if name == "large" and on_gpu else workload.count
    return replace(workload, count=settings.patches or count)
