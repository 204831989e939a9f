"""The model that users hold: layers of compositions over a source of primitives."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any, Self

import torch
from torch import Tensor, nn

from mlgen.compositions.inference.climbing import climb
from mlgen.compositions.inference.features import feature_counts, pooled_features
from mlgen.compositions.inference.parses import Parse, find_trees
from mlgen.compositions.model.layer import Layer, Scale
from mlgen.compositions.model.sampling import sample_points
from mlgen.compositions.model.trees import unroll
from mlgen.compositions.primitives.draws import Draws
from mlgen.compositions.primitives.elements import Elements
from mlgen.compositions.primitives.sources import Primitives
from mlgen.core.configured import ConfiguredModule
from mlgen.core.devices import refuse_mps
from mlgen.core.errors import check_range
from mlgen.core.guest import as_guest
from mlgen.core.images.patches import Patches
from mlgen.core.images.pictures import encoded

GROUPINGS = 8
MAX_GROUPINGS = 64
MAX_SAMPLES = 10_000


class CompositionLibrary(ConfiguredModule):
    """Turns images into pooled features or parse trees. ``mlgen.compose`` learns one.

    Images are in any of the forms in docs/input.md, and NaN means missing. With
    ``OwnPoints`` they are (n, 3) tables. An image's result depends on it and the seed alone.

    Attributes:
        layers: from the bottom up. ``layers[0]`` is layer 1, whose children are primitives.
        metadata: plain values that are saved with the library.
    """

    def __init__(self, primitives: Primitives, layers: Sequence[Layer]) -> None:
        super().__init__()
        self.primitives = primitives
        self.layers: Sequence[Layer] = nn.ModuleList(layers)  # type: ignore[assignment]
        self.metadata: dict[str, Any] = {}

    @property
    def feature_counts(self) -> list[int]:
        """How many of the features come from each layer, from the bottom up."""
        return feature_counts(self.layers)

    @as_guest
    @torch.no_grad()
    def forward(self, images: Any, groupings: int = GROUPINGS, seed: int = 0) -> Tensor:
        """(N, F) pooled features. They are not differentiable: edges are picked, not weighed."""
        data, like = self.primitives.read(images), self.layers[0].priors
        features = like.new_zeros(len(data), sum(self.feature_counts))
        for indices, _, pooled, _ in self._ladders(data, groupings, seed):
            features[indices] = pooled
        return features

    def parse(self, images: Any, groupings: int = GROUPINGS, seed: int = 0) -> list[Parse]:
        """Each image's trees after top-down repair, with its primitives and features."""
        parses = dict(self.iter_parses(images, groupings, seed))
        return [parses[index] for index in range(len(parses))]

    @as_guest
    @torch.no_grad()
    def iter_parses(
        self, images: Any, groupings: int = GROUPINGS, seed: int = 0
    ) -> Iterator[tuple[int, Parse]]:
        """Each image's index and parse as soon as it is ready. Images of one size come together."""
        data, levels = self.primitives.read(images), unroll(self.layers)
        for indices, ladder, pooled, origins in self._ladders(data, groupings, seed):
            trees = find_trees(self.layers, levels, ladder, groupings, origins)
            points = ladder[0][::groupings]
            rows = [points.centres + origins[:, None], points.evidence.argmax(2, keepdim=True)]
            tables = torch.cat(rows, 2)[points.present].cpu().split(points.present.sum(1).tolist())
            for index, found, table, row in zip(indices, trees, tables, pooled.cpu(), strict=True):
                yield index, Parse(tuple(found), table, row)

    @as_guest
    @torch.no_grad()
    def sample(self, n: int, seed: int = 0, clutter: bool = False) -> list[Tensor]:
        """``n`` tables of primitives, with rows of x, y and type about a root at (0, 0).

        Args:
            clutter: whether every node also draws from its Poisson branch.
        """
        check_range("n", n, 1, MAX_SAMPLES)
        draws = Draws(self.layers[0].priors.device, seed, "sample")
        return sample_points(self.layers, n, clutter, draws)

    def figure(self, layers: Sequence[int] | None = None) -> Any:
        """A matplotlib figure of the compositions, as a notebook shows the library."""
        from mlgen.compositions.model.sheets import layers_figure  # matplotlib is slow to import

        return layers_figure(copy.deepcopy(self).cpu().layers, self.primitives, layers)

    def _repr_png_(self) -> bytes:
        return encoded(self.figure())

    def get_config(self) -> dict[str, Any]:
        return {"layers": [{"size": len(layer), **asdict(layer.scale)} for layer in self.layers]}

    def get_settings(self) -> dict[str, Any]:
        return self.get_config() | {"primitives": self.primitives.get_settings()}

    def configure_(self, config: dict[str, Any]) -> None:
        self.primitives = self.primitives.with_settings(config["primitives"])
        for layer, saved in zip(self.layers, config["layers"], strict=False):
            layer.scale = Scale(**{key: value for key, value in saved.items() if key != "size"})

    @classmethod
    def from_config(cls, config: dict[str, Any], primitives: Primitives) -> Self:
        layers: list[Layer] = []
        for scale in map(dict, config["layers"]):
            size, n_types = scale.pop("size"), len(layers[-1]) if layers else primitives.n_types
            layers.append(Layer.blank(Scale(**scale), size, n_types, torch.device("cpu")))
        return cls(primitives, layers)

    def extra_repr(self) -> str:
        return repr(self.primitives)

    def _ladders(
        self, data: Patches, groupings: int, seed: int
    ) -> Iterator[tuple[list[int], list[Elements], Tensor, Tensor]]:
        """For one batch after another: the images' indices, instances, features and origins."""
        check_range("groupings", groupings, 1, MAX_GROUPINGS)
        like = self.layers[0].priors
        refuse_mps(like.device)
        for batch in self.primitives.batches(data, groupings, seed, like.device):
            start = 0
            for points in batch.points.batches(groupings):
                rows = slice(start, start := start + len(points) // groupings)
                ladder = climb(self.layers, points.to(like.dtype), groupings, seed)
                features = pooled_features(self.layers, ladder, groupings)
                yield batch.indices[rows], ladder, features, batch.origins[rows]
