"""Where EM starts: templates cut from the patches, or noise as in the paper."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from mlgen.core.images.patches import Patches
from mlgen.templates.fitting.registration import reframe, register
from mlgen.templates.kernels.choice import Kernel
from mlgen.templates.scoring.chunks import Layout
from mlgen.templates.scoring.reducers import Placements, cut_at, placements, unravel
from mlgen.templates.scoring.windows import cut_windows
from mlgen.templates.sphere import standardize

# The start looks at a sample of the patches, and cuts its candidate seeds from a few donors.
SAMPLE_PER_TEMPLATE = 16
MIN_SAMPLE = 256
DONORS_PER_TEMPLATE = 8
MIN_DONORS = 32
CONSENSUS_ROUNDS = 3


def random_start(layout: Layout, kind: type[Kernel], generator: torch.Generator) -> Tensor:
    shape = (layout.n_templates, layout.channels, *layout.warps.size)
    return standardize(torch.randn(shape, generator=generator)).to(layout.device)


def patch_start(layout: Layout, kind: type[Kernel], generator: torch.Generator) -> Tensor:
    """Greedy k-means++ over cuts of the patches; with poses, each seed is then reframed."""
    count = layout.n_templates
    in_sample = _choose(layout.patches, max(MIN_SAMPLE, SAMPLE_PER_TEMPLATE * count), generator)
    sample = kind(layout.of(layout.patches.select(in_sample)))
    donors = max(MIN_DONORS, DONORS_PER_TEMPLATE * count)
    is_donor = _choose(sample.layout.patches, donors, generator)
    candidates = _candidates(sample, is_donor)
    owners = is_donor.nonzero()[:, 0].repeat_interleave(candidates.shape[1])
    candidates = candidates.flatten(0, 1)
    merits = register(candidates, sample).merit.cpu()
    return reframe(candidates[choose_seeds(merits, owners, count, generator)], sample)


def choose_seeds(
    merits: Tensor, owners: Tensor, count: int, generator: torch.Generator
) -> list[int]:
    """Pick ``count`` of P candidates, each the one that most improves how well patches are fitted.

    Args:
        merits: (N, P) how well each candidate fits each patch.
        owners: (P,) the patch that each candidate was cut from.
    """
    # That a candidate fits its own patch says little, and would favour outliers.
    evidence = 1 - 0.9 * one_hot(owners, len(merits)).T
    fitted = merits.amin(1, keepdim=True)
    unused = torch.ones_like(owners, dtype=torch.bool)
    chosen: list[int] = []
    for _ in range(count):
        gains = ((merits - fitted).clamp(min=0) * evidence).sum(0)
        # The jitter lets restarts differ, yet never prefers a much worse seed.
        gains *= 1 + 0.5 * torch.rand(len(gains), generator=generator)
        chosen.append(int(gains.where(unused, -1).argmax()))
        fitted = torch.maximum(fitted, merits[:, chosen[-1:]])
        unused &= owners != owners[chosen[-1]]
    return chosen


def _choose(patches: Patches, count: int, generator: torch.Generator) -> Tensor:
    return torch.randperm(len(patches), generator=generator) < count


def _candidates(kernel: Kernel, is_donor: Tensor) -> Tensor:
    """(donors, kinds, C, h, w) cuts: guesses at where the thing is in each donor."""
    sample = kernel.layout
    poses, size = sample.warps.poses, sample.warps.size
    cuts = [standardize(cut_at(sample.patches, _centres(sample), size))]
    if poses.shifts or len(poses.warps) > 1:
        # Patches of one kind of thing align to their own mean, which gives seeds a common frame.
        for _ in range(CONSENSUS_ROUNDS):
            where = register(cuts[0].mean(0), kernel).where
            cuts[0] = standardize(cut_at(sample.patches, where, size))
        cuts.append(standardize(cut_at(sample.patches, _most_contrast(sample), size)))
    return torch.cat(cuts, 1)[is_donor.to(sample.device)]


def _centres(layout: Layout) -> Placements:
    size = torch.tensor(layout.warps.size)
    centres = (layout.patches.sizes() - size) // 2 + (size - 1) / 2
    y, x = centres.to(layout.device).double().T[..., None]
    return Placements(torch.ones_like(x), torch.zeros_like(x), x, y)


def _most_contrast(layout: Layout) -> Placements:
    peaks = []
    for chunk in layout.chunks():
        windows = cut_windows(chunk, layout)
        energy = windows.inverse_norms.pow(-2).where(windows.inverse_norms > 0, 0)
        contrast = (energy / windows.counts).where(windows.allowed, -1)[:, 0]
        peaks.append(unravel(contrast.flatten(0, 2).argmax(0), contrast.shape[:3]))
    warp, down, across = layout.patches.in_order(peaks).T[..., None]
    return placements(warp, down, across, layout)
