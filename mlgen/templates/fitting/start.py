"""Where EM starts: templates cut from the patches, or noise as in the paper."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from mlgen.core.errors import InputError
from mlgen.core.images.patches import Patches
from mlgen.core.images.storage import as_tensor
from mlgen.templates.fitting.classes.seeding import graph_start
from mlgen.templates.fitting.registration import Registrar
from mlgen.templates.poses.placements import Placements
from mlgen.templates.poses.places import Places
from mlgen.templates.poses.warps import Warps
from mlgen.templates.scoring.chunks import Chunks
from mlgen.templates.scoring.frames import Frames
from mlgen.templates.scoring.reducers import unravel
from mlgen.templates.scoring.windows import cut_windows
from mlgen.templates.sphere import standardize

# The start looks at a sample of the patches, and cuts its candidate seeds from a few donors.
SAMPLE_PER_TEMPLATE = 16
MIN_SAMPLE = 256
DONORS_PER_TEMPLATE = 8
MIN_DONORS = 32
CONSENSUS_ROUNDS = 3


def random_start(
    chunks: Chunks, registrar: Callable[[Chunks], Registrar], generator: torch.Generator
) -> Tensor:
    shape = (chunks.n_templates, chunks.places.channels, *chunks.places.warps.size)
    return standardize(torch.randn(shape, generator=generator)).to(chunks.device)


def given_start(start: Tensor, shape: torch.Size) -> Tensor:
    templates = as_tensor(start).double()
    templates = templates[:, None] if templates.ndim == 3 else templates
    if templates.shape != shape or not (standardize(templates).flatten(1).norm(dim=1) > 0).all():
        raise InputError(f"`start` must be {tuple(shape)} finite templates, none of them flat")
    return standardize(templates)


def patch_start(
    chunks: Chunks, registrar: Callable[[Chunks], Registrar], generator: torch.Generator
) -> Tensor:
    """Greedy k-means++ over cuts of the patches; with poses, each seed is then reframed."""
    if isinstance(chunks, Frames):  # the graph's is the only start that they have
        return graph_start(chunks, generator, anchored=False)
    count = chunks.n_templates
    in_sample = _choose(chunks.patches, max(MIN_SAMPLE, SAMPLE_PER_TEMPLATE * count), generator)
    sample = registrar(_with_whole_warps(chunks.of(chunks.patches.select(in_sample))))
    donors = max(MIN_DONORS, DONORS_PER_TEMPLATE * count)
    is_donor = _choose(sample.chunks.patches, donors, generator)
    candidates = _candidates(sample, is_donor)
    owners = is_donor.nonzero()[:, 0].repeat_interleave(candidates.shape[1])
    candidates = candidates.flatten(0, 1)
    merits = sample.register(candidates).merit.cpu()
    return sample.reframe(candidates[choose_seeds(merits, owners, count, generator)])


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


def _with_whole_warps(chunks: Chunks) -> Chunks:
    """Only a template's rim shows that it is framed at the wrong scale, so all of it must count."""
    warps = chunks.places.warps
    if warps.poses.paper_scales or len(warps.poses.scales) == 1:
        return chunks
    whole = Warps.build(warps.size, replace(warps.poses, paper_scales=True)).to(chunks.device)
    return replace(chunks, places=Places(whole, chunks.places.channels, chunks.patches.smallest))


def _choose(patches: Patches, count: int, generator: torch.Generator) -> Tensor:
    return torch.randperm(len(patches), generator=generator) < count


def _candidates(sample: Registrar, is_donor: Tensor) -> Tensor:
    """(donors, kinds, C, h, w) cuts: guesses at where the thing is in each donor."""
    poses, cuts = sample.places.warps.poses, [sample.cuts(_centres(sample.chunks))]
    if poses.shifts or len(poses.warps) > 1:
        # Patches of one kind of thing align to their own mean, which gives seeds a common frame.
        for _ in range(CONSENSUS_ROUNDS):
            cuts[0] = sample.cuts(sample.register(cuts[0].mean(0)).where)
        cuts.append(sample.cuts(_most_contrast(sample.chunks)))
    return torch.cat(cuts, 1)[is_donor.to(sample.chunks.device)]


def _centres(chunks: Chunks) -> Placements:
    size = torch.tensor(chunks.places.warps.size)
    centres = (chunks.patches.sizes() - size) // 2 + (size - 1) / 2
    y, x = centres.to(chunks.device).double().T[..., None]
    return Placements(torch.ones_like(x), zeros := torch.zeros_like(x), x, y, zeros.bool())


def _most_contrast(chunks: Chunks) -> Placements:
    peaks = []
    for chunk in chunks:
        contrast = cut_windows(chunk).variances[:, 0]
        peaks.append(torch.stack(unravel(contrast.flatten(0, 2).argmax(0), contrast.shape[:3]), 1))
    return chunks.places.placements(*chunks.patches.in_order(peaks).T[..., None])
