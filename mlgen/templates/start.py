"""Where EM starts: templates cut from the patches, or noise as in the paper."""

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from mlgen.patches import Patches
from mlgen.templates.correlation import correlate, cut_windows, pose_templates
from mlgen.templates.inference import Placements, cut_at, placements, unravel
from mlgen.templates.layout import Layout
from mlgen.templates.poses import Poses
from mlgen.templates.sphere import standardize

# The start looks at this many patches a template, and at MIN_SAMPLE if that is more.
SAMPLE_PER_TEMPLATE = 16
MIN_SAMPLE = 256
CANDIDATES_PER_TEMPLATE = 8
MIN_CANDIDATES = 32
MAX_REFRAMINGS = 12
# The squared correlation that a template will give up to bring its patches' poses from the edge
# of the pose set to its middle.
CENTRING = 0.01


def random_start(layout: Layout, generator: torch.Generator) -> Tensor:
    shape = (layout.n_templates, layout.channels, *layout.warps.size)
    return standardize(torch.randn(shape, generator=generator)).to(layout.device)


def patch_start(layout: Layout, generator: torch.Generator) -> Tensor:
    """Greedy k-means++ over cuts of the patches; with poses, each seed is then reframed."""
    count = layout.n_templates
    sample = _subset(layout.patches, max(MIN_SAMPLE, SAMPLE_PER_TEMPLATE * count), generator)[0]
    donors, is_donor = _subset(
        sample, max(MIN_CANDIDATES, CANDIDATES_PER_TEMPLATE * count), generator
    )
    candidates = _candidates(donors, layout)
    fits = _best_fits(candidates.flatten(0, 1), sample, layout).correlation.square().cpu()
    owners = is_donor.nonzero()[:, 0].repeat_interleave(candidates.shape[1])
    templates = candidates.flatten(0, 1)[choose_seeds(fits, owners, count, generator)]

    moves = _moves(layout.warps.poses).to(layout.device)
    for _ in range(MAX_REFRAMINGS if len(moves) > 1 else 0):
        templates, moved = _reframe(templates, sample, moves, layout)
        if not moved:
            break
    return templates


def choose_seeds(fits: Tensor, owners: Tensor, count: int, generator: torch.Generator) -> list[int]:
    """Pick ``count`` of P candidates, each the one that most improves how well patches are fitted.

    Args:
        fits: (N, P) squared correlations. As in the likelihood, a negative is as good as a match.
        owners: (P,) the patch that each candidate was cut from.
    """
    # That a candidate fits its own patch says little, and would favour outliers.
    evidence = 1 - 0.9 * one_hot(owners, len(fits)).T
    fitted = fits.new_zeros(len(fits), 1)
    unused = torch.ones_like(owners, dtype=torch.bool)
    chosen: list[int] = []
    for _ in range(count):
        gains = ((fits - fitted).clamp(min=0) * evidence).sum(0)
        # The jitter lets restarts differ, yet never prefers a much worse seed.
        gains *= 1 + 0.5 * torch.rand(len(gains), generator=generator)
        chosen.append(int(gains.where(unused, -1).argmax()))
        fitted = torch.maximum(fitted, fits[:, chosen[-1:]])
        unused &= owners != owners[chosen[-1]]
    return chosen


def _subset(patches: Patches, count: int, generator: torch.Generator) -> tuple[Patches, Tensor]:
    keep = torch.randperm(len(patches), generator=generator) < count
    return patches.select(keep), keep


def _candidates(donors: Patches, layout: Layout) -> Tensor:
    """(P, kinds, C, h, w): each donor's centre and, with shifts, its window of most contrast."""
    (height, width), device = layout.warps.size, layout.device
    sizes = donors.sizes()
    corners = (sizes - torch.tensor([height, width])) // 2
    y, x = (corners + torch.tensor([height - 1, width - 1]) / 2).to(device).double().T[..., None]
    centre = Placements(torch.ones_like(x), torch.zeros_like(x), x, y)
    cuts = [cut_at(donors, centre, layout.warps.size)]

    if layout.warps.poses.shifts:
        own = layout.of(donors)
        peaks = []
        for chunk in own.chunks():
            windows = cut_windows(chunk, own)
            energy = windows.inverse_norms.pow(-2).where(windows.inverse_norms > 0, 0)
            contrast = (energy / windows.counts).where(windows.allowed, -1)[:, 0]
            peaks.append(unravel(contrast.flatten(0, 2).argmax(0), contrast.shape[:3]))
        warp, down, across = donors.in_order(peaks).T[..., None]
        cuts.append(cut_at(donors, placements(warp, down, across, own), layout.warps.size))
    return standardize(torch.cat(cuts, 1))


@dataclass(frozen=True)
class _Fits:
    """The strongest correlation, of either sign, of each of P templates in each patch."""

    correlation: Tensor  # (N, P)
    where: Placements  # (N, P)
    eccentricity: Tensor  # (N, P) squared distance of that pose from the middle of the pose set


def _best_fits(templates: Tensor, patches: Patches, like: Layout) -> _Fits:
    layout = like.of(patches)
    # Batches of the model's own size keep memory at what an E step takes.
    batches = [
        pose_templates(t, layout).to(layout.dtype) for t in templates.split(like.n_templates)
    ]
    values, winners = [], []
    for chunk in layout.chunks():
        windows = cut_windows(chunk, layout)
        found, places = [], []
        for posed in batches:
            correlations = correlate(posed, windows)[0]
            shape = (correlations.shape[0], *correlations.shape[2:4])
            correlations = correlations.permute(4, 1, 0, 2, 3).flatten(2)
            best = correlations.abs().argmax(2)
            found.append(correlations.gather(2, best[..., None])[..., 0])
            places.append(unravel(best, shape))
        values.append(torch.cat(found, 1))
        winners.append(torch.cat(places, 1))
    where = placements(*patches.in_order(winners).unbind(2), layout)
    return _Fits(patches.in_order(values).double(), where, _eccentricity(where, layout))


def _eccentricity(where: Placements, layout: Layout) -> Tensor:
    patches, poses = layout.patches, layout.warps.poses
    heights, widths = patches.sizes().to(layout.device).T[..., None]
    total = torch.zeros_like(where.x)
    for value, low, high in (
        (where.scale, min(poses.scales), max(poses.scales)),
        (where.rotation, min(poses.rotations), max(poses.rotations)),
    ):
        if high > low:
            total += ((2 * value - low - high) / (high - low)) ** 2
    for value, length, axis in ((where.y, heights, layout.rows), (where.x, widths, layout.columns)):
        slack = (length - axis.template).clamp(min=1) + 2 * axis.overhang
        total += ((2 * value - (length - 1)) / slack) ** 2
    return total


def _moves(poses: Poses) -> Tensor:
    """(G, 4) changes of frame as (scale, rotation, x, y): none, then one grid step each way."""
    moves = [(1.0, 0.0, 0.0, 0.0)]
    if poses.shifts:
        moves += [(1, 0, x, y) for x, y in itertools.product((-1, 0, 1), repeat=2) if x or y]
    if len(poses.rotations) > 1:
        step = (max(poses.rotations) - min(poses.rotations)) / (len(poses.rotations) - 1)
        moves += [(1, step, 0, 0), (1, -step, 0, 0)]
    if len(poses.scales) > 1:
        step = (max(poses.scales) / min(poses.scales)) ** (1 / (len(poses.scales) - 1))
        moves += [(step, 0, 0, 0), (1 / step, 0, 0, 0)]
    return torch.tensor(moves, dtype=torch.float64)


def _reframe(
    templates: Tensor, patches: Patches, moves: Tensor, layout: Layout
) -> tuple[Tensor, bool]:
    """Average each template's patches in neighbouring frames, and keep the frame that fits best.

    EM cannot do this: a template that starts a pixel or a rotation off stays there, because
    every patch's pose makes up for it.
    """
    fits = _best_fits(templates, patches, layout)
    choice = fits.correlation.abs().argmax(1, keepdim=True)
    members = one_hot(choice[:, 0], len(templates)).double()
    scale, rotation, x, y = (value.gather(1, choice) for value in vars(fits.where).values())
    cos, sin = (scale * f(rotation * math.pi / 180) for f in (torch.cos, torch.sin))
    zoom, turn, right, down = moves.T
    frames = Placements(
        scale * zoom, rotation + turn, x + cos * right + sin * down, y - sin * right + cos * down
    )
    cuts = standardize(cut_at(patches, frames, layout.warps.size))
    options = standardize(torch.einsum("nm,ngchw->mgchw", members * fits.correlation, cuts))

    after = _best_fits(options.flatten(0, 1), patches, layout)
    merit = after.correlation.square() - CENTRING * after.eccentricity
    best = torch.einsum("nm,nmg->mg", members, merit.unflatten(1, options.shape[:2])).argmax(1)
    reframed = options[torch.arange(len(best), device=best.device), best]
    has_members = (members.sum(0) > 0)[:, None, None, None]
    return reframed.where(has_members, templates), bool(best.any())
