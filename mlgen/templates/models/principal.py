"""The PCA model of section 4.7: one component, whose feature is several correlations at once."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from mlgen.core.devices import resolve_device, upload
from mlgen.core.errors import InputError, check_range
from mlgen.core.guest import as_guest
from mlgen.core.images.patches import Patches, PatchesLike, format_size
from mlgen.core.images.ranges import stretch_losslessly
from mlgen.core.images.storage import batches
from mlgen.core.memory import Memory
from mlgen.core.seeds import seeded
from mlgen.templates.backgrounds.simple import Background, draw_for_fitting
from mlgen.templates.models.copula import N_KNOTS, GaussianCopula
from mlgen.templates.models.sampling import draw_backgrounds, project
from mlgen.templates.models.template_model import TemplateModel, require_size
from mlgen.templates.scoring.reducers import Matches
from mlgen.templates.sphere import correlations, principal_axes, standardize

CHUNK_SIZE = 4096
BYTES_PER_NUMBER = 40  # five float64 copies
MAX_PIXELS = 256 * 256
# The densities are fitted to at most this many patches, from across the set.
DENSITY_PATCHES = 2**12
MOST_EXACT, EXACT_NUMBERS, SPARE = 4096, 2**25, 40


class PrincipalTemplates(TemplateModel):
    """Principal components as templates, with a Gaussian copula over their correlations.

    Args:
        n_templates: the number of components.
        size: the (height, width) of the templates, and of the patches.
        channels: C.
        one_sided: False gives the paper's score, under which negatives can score high.

    Attributes:
        feature_density: of the correlations of the category's patches.
        background_density: of the correlations of background patches.
    """

    def __init__(
        self, n_templates: int, size: Sequence[int], channels: int = 1, one_sided: bool = True
    ) -> None:
        super().__init__(n_templates, size, channels, channels, one_sided)
        if not n_templates + 2 < math.prod(self.size) * channels <= MAX_PIXELS:
            raise InputError(
                f"{n_templates} principal templates of {format_size(size)} need from "
                f"{n_templates + 3} to {MAX_PIXELS:,} pixels; change `size` or `n_templates`"
            )
        self.feature_density = GaussianCopula(n_templates)
        self.background_density = GaussianCopula(n_templates)

    @as_guest
    def forward(
        self, patches: PatchesLike, chunk_size: int | None = None, memory: Memory | None = None
    ) -> Tensor:
        """(N,) ``log p(y) / p0(y)``, differentiable in the patches and the templates."""
        patches = self.read(patches)
        return patches.gather(map(self._log_ratios, self._features(patches, chunk_size, memory)))

    @as_guest
    def features(
        self, patches: PatchesLike, chunk_size: int | None = None, memory: Memory | None = None
    ) -> Tensor:
        """(N, M) float64 correlations with the templates."""
        patches = self.read(patches)
        return patches.gather(self._features(patches, chunk_size, memory))

    @as_guest
    @torch.no_grad()
    def match(
        self, patches: PatchesLike, chunk_size: int | None = None, memory: Memory | None = None
    ) -> Matches:
        """There is one component and one pose, so only ``log_ratio`` says anything."""
        patches = self.read(patches)
        features = self._features(patches, chunk_size, memory)
        pairs = patches.gather(torch.stack([self._log_ratios(s), s[:, 0]], 1) for s in features)
        log_ratio, first = pairs[:, 0].to(self.score_dtype), pairs[:, 1]
        zeros = torch.zeros_like(log_ratio, dtype=torch.float64)
        y, x = (zeros + (side - 1) / 2 for side in self.size)
        return Matches(zeros + 1, zeros, x, y, zeros.bool(), zeros.long(), first, log_ratio)

    def _features(
        self, patches: Patches, chunk_size: int | None, memory: Memory | None
    ) -> Iterator[Tensor]:
        device = self.templates.device
        require_size(patches, self.size)
        check_range("chunk_size", chunk_size, 1)
        if not len(patches):
            yield self.templates.new_zeros(0, len(self.templates), dtype=torch.float64)
            return
        numbers = self.templates[0].numel() + N_KNOTS * len(self.templates)
        fitting = max(1, (memory or Memory()).half(device) // (BYTES_PER_NUMBER * numbers))
        for chunk in batches(patches.groups[0].pixels, min(chunk_size or CHUNK_SIZE, fitting)):
            yield correlations(upload(chunk, device), self.templates)

    def _log_ratios(self, features: Tensor) -> Tensor:
        held, density = features, self.feature_density
        if self.one_sided:
            floor = density.knots[0, 0].clamp(max=0).to(features)
            held = torch.cat([features[:, :1].maximum(floor), features[:, 1:]], 1)
        ratios = density(held) - self.background_density(held)
        if self.one_sided:
            # Below 0 and below the category's own patches, the first correlation's tail takes
            # over. A negative is as unlike the background as the thing is, so that evidence fades.
            decline = (density.log_marginals(features) - density.log_marginals(held))[:, 0]
            ratios = ratios + ratios.clamp(min=0) * decline.expm1() + decline
        return ratios.to(self.score_dtype)

    @as_guest
    @torch.no_grad()
    def sample(self, n: int, seed: int = 0) -> Tensor:
        generator, templates = seeded(seed), self.templates.cpu().double()
        patches = draw_backgrounds(self.background, n, (templates.shape[1], *self.size), generator)
        wanted = self.feature_density.sample(n, generator).cpu()
        # The copula can propose more correlation than a unit vector has to give.
        wanted = wanted / wanted.norm(dim=1, keepdim=True).clamp(min=1)
        return standardize(project(patches, templates[None], wanted)).to(self.templates)

    @as_guest
    @torch.no_grad()
    def fit_(
        self, patches: PatchesLike, background: Background, seed: int, device: str | torch.device
    ) -> None:
        """What ``mlgen.fit`` does with this model."""
        patches, (count, channels) = self.read_for_fitting(patches), self.templates.shape[:2]
        require_size(patches, self.size)
        where = resolve_device(device)
        if len(patches) < count + 2:
            raise _too_few(count)
        patches = patches.select(~patches.flat())
        if not len(patches):
            raise _too_few(count)
        # With the mean patch taken out, no template would hold what the patches share.
        spread, directions = _principal(patches, count, where)
        if (spread > 1e-5).sum() < count:
            raise _too_few(count)
        sample = draw_for_fitting(background, (channels, *self.size), seeded(seed))
        self.templates.copy_(directions.view_as(self.templates))
        every = np.arange(0, len(patches), -(-len(patches) // DENSITY_PATCHES))
        self.feature_density.fit_(self.features(patches.take(every)))
        self.background_density.fit_(self.features(sample.patches))
        self.background = background.portable(sample)

    @classmethod
    def from_config(cls, config: dict[str, Any], front_end: nn.Module | None = None) -> Self:
        return cls(**config)


def _principal(patches: Patches, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The standardized patches' leading singular values, and vectors that point their way.

    Of many patches, a sample gives a few more directions than are wanted. One step of subspace
    iteration over all of them then corrects those.
    """

    def units(some: Patches, dtype: torch.dtype) -> Iterator[Tensor]:
        for batch in some.batches():
            yield standardize(stretch_losslessly(upload(batch, device), dtype)[0]).flatten(1)

    numbers = math.prod(patches.groups[0].pixels.shape[1:])
    some = patches.some(max(4 * (count + SPARE), min(MOST_EXACT, EXACT_NUMBERS // numbers)))
    rows = torch.cat(list(units(some, torch.float64)))
    values, vectors = principal_axes(rows, min(count + SPARE, *rows.shape))
    total = rows.sum(0)
    if len(some) < len(patches):
        basis, product, total = vectors.T.float(), 0 * vectors, 0 * total
        for rows in units(patches, torch.float32):
            product, total = product + ((rows @ basis).T @ rows).double(), total + rows.sum(0)
        # Nystrom's approximation of the second moment, which is exact within the basis.
        small, turns = torch.linalg.eigh(product @ basis.double())
        root = (turns * small.rsqrt().where(small > 1e-7 * small[-1], 0)).T @ product
        _, values, vectors = torch.linalg.svd(root, full_matrices=False)
    return values[:count], vectors[:count] * torch.where(vectors[:count] @ total < 0, -1, 1)[
        :, None
    ]


def _too_few(count: int) -> InputError:
    return InputError(
        f"`n_templates={count}` needs at least {count + 2} different patches that are not "
        "flat; lower it, or add patches"
    )
