"""A mixture in whole images: its scans, its thresholds, and keeping those up to date."""

import copy
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from mlgen.core.boxes import DEFAULT_LABEL, Boxes
from mlgen.core.devices import refuse_mps
from mlgen.core.errors import InputError, check_range
from mlgen.core.guest import as_guest
from mlgen.core.images.forms import Reader
from mlgen.core.images.patches import PatchesLike
from mlgen.core.seeds import Stream, seeded
from mlgen.templates.backgrounds.neutral import neutral_scenes
from mlgen.templates.backgrounds.photographs import Photographs, as_photographs, photographs_for
from mlgen.templates.backgrounds.simple import IID, KEPT_PATCHES, BackgroundSample
from mlgen.templates.models.stored import StoredMixture
from mlgen.templates.scanning.blocks import detect_in
from mlgen.templates.scanning.calibration import (
    Calibration,
    against_false_alarms,
    best_threshold,
    calibrate,
)
from mlgen.templates.scanning.detections import Detections
from mlgen.templates.scanning.evaluation import Evaluation, evaluate
from mlgen.templates.scanning.layers import as_image
from mlgen.templates.scanning.scan import Scan
from mlgen.templates.scanning.scanner import Scanner
from mlgen.templates.sphere import correlations, standardize

FALSE_ALARMS = 0.5  # a megapixel
TYPICAL = 0.75  # this quantile of crops' scores is about a scan's median, as it tries more poses
LEAST_F1 = 0.5  # of a log ratio alone, for it to be the rule
PREVIEW_SIDE = 640


class FindingMixture(StoredMixture):
    @as_guest
    def detect(
        self,
        images: PatchesLike,
        false_alarms: float | None = None,
        *,
        threshold: float | None = None,
        top_k: int | None = None,
        **scan: Any,
    ) -> list[Detections]:
        """Find the thing in whole images, in any form and of any sizes. NaN means missing.

        Args:
            false_alarms: how many boxes to expect in a megapixel of images that lack it.
            threshold: the least log ratio. Without it or ``false_alarms``, training's is taken.
            top_k: the most boxes in an image. Given alone, they may have any log ratio.
            **scan: the fields of ``Scan``, such as ``min_scale`` and ``rotations``.
        """
        poses = Scan(**scan)
        thresholds, scanner = self.thresholds(false_alarms, threshold, top_k, poses), self.scanner()
        scanner.least_correlation = self.least_correlation(false_alarms, threshold, top_k)
        reader = Reader(self.channels)
        each = reader.each_image(folder := reader.adapted(images))
        if hasattr(folder, "large"):
            each = (folder.large(index) or folder[index] for index in range(len(folder)))
        return [
            detect_in(scanner, image, f"image {index}", poses, thresholds, top_k, PREVIEW_SIDE)
            for index, image in enumerate(each)
        ]

    @as_guest
    def score_map(self, image: Any, **scan: Any) -> Tensor:
        """(H, W) the best log ratio of a box that is centred on each pixel; -inf if none fits."""
        return self.scanner().score_map(as_image(image, "the image", self.channels), Scan(**scan))

    @as_guest
    def evaluate(
        self,
        images: Any,
        boxes: Boxes,
        false_alarms: float | None = None,
        *,
        threshold: float | None = None,
        labels: Sequence[str] | None = None,
        **scan: Any,
    ) -> Evaluation:
        """Compare what ``detect`` finds in named images with the true ``boxes``.

        Args:
            labels: for a model that was learned from crops, which of the boxes are its thing.
        """
        poses = Scan(**scan)
        thresholds = self.thresholds(false_alarms, threshold, None, poses)
        images = Reader(self.channels).adapted(as_photographs(images))
        (scanner := self.scanner()).least_correlation = self.least_correlation(
            false_alarms, threshold
        )
        return evaluate(scanner, poses, thresholds, images, boxes, labels)

    @property
    def labels(self) -> list[str]:
        return [DEFAULT_LABEL]

    @as_guest
    def thresholds(
        self,
        false_alarms: float | None = None,
        threshold: float | None = None,
        top_k: int | None = None,
        scan: Scan | None = None,
    ) -> list[float]:
        """For each class, the log ratio that ``detect`` asks for under these arguments."""
        check_range("top_k", top_k, 1)
        if threshold is not None and (false_alarms is not None or math.isnan(threshold)):
            raise InputError("give `threshold` a number, or give `false_alarms`, but not both")
        if false_alarms is not None:
            threshold = self.threshold(false_alarms, scan)
        if threshold is not None or top_k is not None:
            return [-math.inf if threshold is None else threshold] * len(self.labels)
        if defaults := self._calibration().defaults:
            return list(defaults)
        default = self._default_rule()[0] if self.held_out else self.threshold(FALSE_ALARMS, scan)
        return [default] * len(self.labels)

    def least_correlation(self, *overrides: Any) -> float:
        """What a box must have too, if none of the ``overrides`` of the default rule is given."""
        is_default = all(override is None for override in overrides)
        return self._default_rule()[1] if is_default and self.refresh_().held_out else 0.0

    def _default_rule(self) -> tuple[float, float]:
        """The least log ratio and correlation, for a model that EM fitted."""
        held = torch.tensor(self.held_out)
        ranking = against_false_alarms(held, self._calibration().scores)
        if ranking.best_f1() >= LEAST_F1:
            return best_threshold(ranking), 0.0
        # Clutter has log ratios as high as the things', though mostly at lower correlations.
        return float(held.quantile(TYPICAL)), (self.fitted or {}).get("correlation", 0.0)

    def expect_(self, log_ratios: Tensor, correlations: Tensor) -> None:
        """Keep how held-out examples score, for the default rule."""
        self.held_out = log_ratios.tolist()
        self.mark_fitted_()
        if self.fitted and self.held_out:
            self.fitted["correlation"] = float(correlations.quantile(TYPICAL))

    def threshold(self, false_alarms: float = FALSE_ALARMS, scan: Scan | None = None) -> float:
        """The log ratio above which a scan gives ``false_alarms`` boxes a megapixel."""
        if not 0 < false_alarms < math.inf:
            raise InputError(f"`false_alarms={false_alarms}`: give a rate per megapixel, above 0")
        windows = 1e6 * self.scanner().windows_per_pixel(scan or Scan())
        return self._calibration().threshold(false_alarms / windows)

    @as_guest
    def calibrate_(
        self,
        photographs: PatchesLike | Photographs | None = None,
        device: torch.device | None = None,
    ) -> Calibration:
        """Count false alarms on images that lack the thing; left out, on neutral bundled ones."""
        source: Any = (
            neutral_scenes(self.channels)
            if photographs is None
            else photographs_for(photographs, self.channels)
        )
        self.calibration = calibrate(self.scanner(device), source)
        self.fitted = self.fitted or {"signature": self._signature(), "deviations": []}
        return self.calibration

    def _calibration(self) -> Calibration:
        return self.refresh_().calibration or self.calibrate_()

    def scanner(self, device: torch.device | None = None) -> Scanner:
        if self.embedding is not None:
            raise InputError("clusters describe whole patches, and cannot scan; train a detector")
        refuse_mps(device := device or self.refresh_().templates.device)
        model = self if device == self.templates.device else copy.deepcopy(self).to(device)
        parameters = model.get_parameters().map(lambda value: value.detach().float())
        head = getattr(model, "head", None)
        table = head.table() if head else parameters.table(self.poses)
        return Scanner(parameters, table, model.extractor, self.box_size, head)

    def project_(self) -> Self:
        """Put the templates back on the sphere, as after an optimizer's step, and ``refresh_``."""
        if self.directions is not None:
            self.directions.data.copy_(self.get_parameters().orthonormal_bases[:, 1:].detach())
        return super().project_().refresh_()

    @as_guest
    @torch.no_grad()
    def refresh_(self) -> Self:
        """If the templates have changed, measure their deviations anew and drop the calibration."""
        if self.fitted and not np.allclose(self.fitted["signature"], self._signature(), 0, 1e-5):
            before, self.calibration, self.held_out = self.fitted["deviations"], None, []
            after = self.mark_fitted_()
            if before and after:
                changes = self.sigmas.new_tensor(np.divide(after, before)).view(-1, self.rank)
                self.sigmas *= changes[:, 0]
                if self.direction_sigmas is not None:
                    self.direction_sigmas *= changes[:, 1:]
        return self

    @torch.no_grad()
    def mark_fitted_(self) -> list[float]:
        """Returns the deviations on the kept background. Under ``IID`` they never change."""
        deviations = []
        if not isinstance(self.background, IID):
            extractor, shape = self.extractor.for_windows(self.size, self.patch_size)
            patches = self.background.sample(KEPT_PATCHES, shape, seeded(0)).patches
            maps = BackgroundSample(standardize(extractor(patches)))
            deviations = maps.sigmas(self._every_direction().double()).clamp(min=1e-9).tolist()
        self.fitted = {"signature": self._signature(), "deviations": deviations}
        return deviations

    def _every_direction(self) -> Tensor:
        return self.get_parameters().orthonormal_bases.detach().flatten(0, 1)

    def _signature(self) -> list[float]:
        noise = torch.randn(1, *self.templates.shape[1:], generator=seeded(0, Stream.PROBE))
        return (
            correlations(self._every_direction().cpu(), noise)[:, 0]
            .mul(noise.numel() ** 0.5 / 10)
            .tolist()
        )
