"""A front end's maps for a scan, which takes short cuts with the built-in ones."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pixel_unshuffle

from mlgen.core.devices import upload
from mlgen.templates.front_ends.colour_gradients import ColourGradients
from mlgen.templates.front_ends.extractor import Extractor
from mlgen.templates.front_ends.pretrained import Pretrained


@dataclass(frozen=True)
class ScanFeatures:
    """For images in whole cells, ``shared`` and any ``own`` maps add up to the extractor's."""

    extractor: Extractor

    @property
    def has_own(self) -> bool:
        """A network's maps may come from another scale, if the gradients beside them do not."""
        return (
            type(self.extractor.front_end) is Pretrained and self.extractor.projection is not None
        )

    def shared(self, images: Tensor) -> Tensor:
        """What nearby scales resample from one pass."""
        front_end, projection = self.extractor.front_end, self.extractor.projection
        if self.has_own:
            return projection(front_end.stage_maps(self._placed(images))).float()
        if type(front_end) is ColourGradients and projection is not None:
            return projection(self._gradients(front_end, images)).float()
        return self.extractor.dense(images).float()

    def own(self, images: Tensor) -> Tensor:
        front_end = self.extractor.front_end
        maps = pixel_unshuffle(self._gradients(front_end.gradients, images), 2)
        return self.extractor.projection(maps, sum(front_end.stages)).float()

    def _gradients(self, front_end: ColourGradients, images: Tensor) -> Tensor:
        images = self._placed(images)
        return (
            front_end.compiled(images)
            if images.is_cpu and images.dtype == torch.float32
            else front_end(images)
        )

    def _placed(self, images: Tensor) -> Tensor:
        return upload(images, self.extractor.like.device).to(self.extractor.like.dtype)
