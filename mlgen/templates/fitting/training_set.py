"""A fit's input, as the templates see it: the patches' maps, and those of a background."""

import copy
from dataclasses import replace

import torch
from torch import Tensor

from mlgen.core.devices import resolve_device
from mlgen.core.errors import InputError
from mlgen.core.images.patches import Patches, PatchesLike
from mlgen.core.seeds import seeded
from mlgen.templates.backgrounds.simple import (
    IID,
    KEPT_PATCHES,
    Background,
    BackgroundSample,
    draw_for_fitting,
)
from mlgen.templates.fitting.options import FitOptions
from mlgen.templates.front_ends.extractor import BATCH
from mlgen.templates.models.mixture import TemplateMixture
from mlgen.templates.poses.table import PoseTable
from mlgen.templates.scoring.chunks import Chunks
from mlgen.templates.scoring.densities import mean_correlation
from mlgen.templates.scoring.frames import Frames
from mlgen.templates.scoring.parameters import Parameters
from mlgen.templates.scoring.reducers import Matches
from mlgen.templates.scoring.score import Score, lowest_correlation, window_log_priors
from mlgen.templates.scoring.viewed import Viewed
from mlgen.templates.sphere import standardize

EMBEDDED_VIEWS = 6000  # that an embedding is learned from


class TrainingSet:
    """Reads and checks everything, so that bad input stops a fit before it starts.

    Attributes:
        model: a copy on the fit's device. Its front end has learned from the background.
        given: the patches that are learned from. Flat ones serve only a variance component.
        chunks: their maps.
        held_out: the maps of ``options.validation``, if there is one.
        background_sample: the maps of background patches.
    """

    @torch.no_grad()
    def __init__(
        self,
        model: TemplateMixture,
        patches: PatchesLike,
        background: Background,
        options: FitOptions,
    ) -> None:
        device = resolve_device(options.device)
        if options.device == "auto" and model.templates.is_cuda:
            device = model.templates.device
        every = model.read_for_fitting(patches)
        self.model = model = copy.deepcopy(model).to(device)
        self.given = self._without(every, self._flat(every))
        model.patch_size, model.calibration = self.given.smallest, None
        model.held_out, model.fitted = [], None
        self.background_sample = self._fit_background(background, options.seed)

        if (maps := model.maps_of(self.given)) is not self.given:
            flat = self._flat(maps)
            self.given, maps = self._without(self.given, flat), self._without(maps, flat)
        self.n_flat = len(every) - len(self.given)
        self.chunks = model.chunks_of(maps, options.chunk_size, options.memory)
        if len(maps) < model.rank:
            raise InputError(f"`rank={model.rank}` needs at least as many patches; lower it")
        if isinstance(self.chunks, Viewed) and model.embedding is not None:
            some = maps.some(EMBEDDED_VIEWS // len(model.poses.warps) + len(model.embedding.gains))
            rows = [
                self.chunks.features(batch.to(device))[0].flatten(0, 1) for batch in some.batches()
            ]
            model.embedding.fit_(torch.cat(rows), seeded(options.seed))
        if isinstance(self.chunks, Frames):
            self.chunks = self.chunks.prepared()
        gains = self.given.saved_sizes().double() / self.given.sizes()
        cells = model.extractor.cell_sizes(self.given) * gains
        tall, wide = cells.median(0).values.tolist()
        model.box_size = model.size[0] * tall, model.size[1] * wide

        self.held_out: Chunks | None = None
        if options.validation is not None:
            (held := model.read(options.validation)).check_finite()
            if not len(held := self._without(held, held.flat()) if len(held) else held):
                raise InputError("`validation` has no patch that is not flat; give it more")
            self.held_out = model.pipeline(held, options.chunk_size, options.memory)[2]

    def install(self, parameters: Parameters, model: TemplateMixture) -> TemplateMixture:
        """Give ``model`` these parameters, and all that was learned beside them."""
        self.model.set_parameters(parameters)
        self.model.describe_(self.given, self.chunks)
        model.load_state_dict(self.model.state_dict())
        model.background = self.model.background
        return model

    def _fit_background(self, background: Background, seed: int) -> BackgroundSample:
        model = self.model
        extractor, shape = model.extractor.for_windows(model.size, model.patch_size)
        if model.embedding is not None and not isinstance(background, IID):
            raise InputError("clusters are compared with each other; leave `background` out")
        if type(background) is IID and not hasattr(model.front_end, "fit_background_"):
            sample = background.sample(KEPT_PATCHES, shape, seeded(seed))  # only to be shown
        else:
            sample = draw_for_fitting(background, shape, seeded(seed))
        if model.null is not None and sample.variances is None:
            raise InputError(
                f"`variance` needs photographs to measure variances on, and the {background.name} "
                "`background` has none; use natural or clutter"
            )
        model.background = background.portable(sample)
        extractor.fit_(sample.patches)
        maps = [standardize(extractor(batch)) for batch in sample.patches.split(BATCH)]
        return replace(sample, patches=torch.cat(maps))

    def _flat(self, patches: Patches) -> Tensor:
        flat, wanted = patches.flat(), len(self.model.templates)
        if not (left := int((~flat).sum())):
            raise InputError("every patch is flat, so there is nothing to learn; check `patches`")
        if left < wanted:
            raise InputError(
                f"`n_templates={wanted}`, but there are only {left} "
                f"patches{' that are not flat' if flat.any() else ''}; lower it, or add patches"
            )
        return flat

    def _without(self, patches: Patches, flat: Tensor) -> Patches:
        return patches.select(~flat) if flat.any() and self.model.null is None else patches


@torch.no_grad()
def left_out(model: TemplateMixture, best: Matches, n_patches: int) -> tuple[Tensor, Tensor]:
    """Patches' log ratios in a scan and their correlations, had each been left out of the fit.

    A template is about the sum of its patches, so no further fit is needed to take one out.
    """
    parameters = model.get_parameters().map(lambda value: value.cpu())
    own, s = best.template.cpu(), best.correlation.cpu().double()
    own, s = own[own >= 0], s[own >= 0]
    length = (n_patches * parameters.weights * mean_correlation(parameters.rates.double()))[own]
    without = (length * s - 1) / (length**2 - 2 * length * s + 1).clamp(min=1e-6).sqrt()
    ones = torch.ones(len(parameters.rates), 1)
    score = Score.of(
        parameters, PoseTable(((1,), (0,), (False,)), [ones] * 3), lowest_correlation(True)
    )
    count = torch.tensor(float(parameters.templates[0].numel()))
    grid = without.clamp(0, 1).minimum(s).float().expand(1, len(ones), 1, 1, -1)
    terms = score(grid, count, window_log_priors(count, torch.ones(())))[0]
    return terms[0, own, 0, 0, torch.arange(len(own))], grid[0, 0, 0, 0]
