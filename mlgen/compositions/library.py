"""The model that users hold: layers of compositions over a source of primitives."""

import copy
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from mlgen.compositions.inference.appearance import in_areas, in_trees, mean_patches
from mlgen.compositions.inference.climbing import climb
from mlgen.compositions.inference.features import Frame, Pooling
from mlgen.compositions.inference.parses import Parse, Tree, distinct, find_trees
from mlgen.compositions.inference.poses import Pose, best_of, poses_of
from mlgen.compositions.inference.regions import SEAM, pieces_of
from mlgen.compositions.model.layer import Layer, Scale
from mlgen.compositions.model.sampling import sample_points
from mlgen.compositions.model.trees import Level, unroll
from mlgen.compositions.primitives.draws import Draws
from mlgen.compositions.primitives.sources import Batch, OwnPoints, Primitives
from mlgen.core.configured import ConfiguredModule
from mlgen.core.devices import refuse_mps, upload
from mlgen.core.errors import InputError, check_range
from mlgen.core.guest import as_guest
from mlgen.core.images.patches import Patches
from mlgen.core.images.pictures import encoded

GROUPINGS = 8
MAX_GROUPINGS = 64
MAX_SAMPLES = 10_000
PICTURED, PICTURED_PIXELS = 160, 2**22  # the most images, and pixels, that the means are taken over
PRIMITIVES_KEY = "primitives."
POSED_AT_ONCE = 32  # images


class CompositionLibrary(ConfiguredModule):
    """Turns images into pooled features or parse trees. ``mlgen.compose`` learns one.

    Images are in any of the forms in docs/input.md, and NaN means missing. With
    ``OwnPoints`` they are (n, 3) tables. An image's result depends on it and the seed alone.

    The methods that take images search one pose, unless they get ``min_scale``, ``max_scale``,
    ``rotations`` or ``mirror``.

    Attributes:
        layers: from the bottom up. ``layers[0]`` is layer 1, whose children are primitives.
        groupings: how many are averaged where a call names no number.
        means: (all compositions, C, h, w) the mean of each one's image patches, or None.
        metadata: plain values that are saved with the library.
    """

    means: Tensor | None

    def __init__(self, primitives: Primitives, layers: Sequence[Layer]) -> None:
        super().__init__()
        self.primitives, self.groupings = primitives, GROUPINGS
        self.layers: Sequence[Layer] = nn.ModuleList(layers)  # type: ignore[assignment]
        self.pooling = Pooling.for_library(primitives, len(layers))
        self.register_buffer("means", None)
        self.metadata: dict[str, Any] = {}

    @property
    def feature_counts(self) -> list[int]:
        """How many of the features come from the primitives, and from each layer."""
        return [n for n in self.pooling.counts(self.primitives.n_types, self.layers) if n]

    @as_guest
    @torch.no_grad()
    def forward(
        self, images: Any, groupings: int | None = None, seed: int = 0, **search: Any
    ) -> Tensor:
        """(N, F) pooled features. They are not differentiable: edges are picked, not weighed."""
        data, like = self.primitives.read(images), self.layers[0].priors
        features = like.new_zeros(len(data), sum(self.feature_counts))
        if poses_of(**search) != [Pose()]:
            for index, parse in self.iter_parses(data, groupings, seed, **search):
                features[index] = parse.features
            return features
        for batch, pooled, _ in self._found(data, groupings, seed, None):
            features[batch.indices] = pooled
        return features

    def parse(
        self, images: Any, groupings: int | None = None, seed: int = 0, **search: Any
    ) -> list[Parse]:
        """Each image's trees after top-down repair, with its primitives and features."""
        parses = dict(self.iter_parses(images, groupings, seed, **search))
        return [parses[index] for index in range(len(parses))]

    @as_guest
    @torch.no_grad()
    def iter_parses(
        self, images: Any, groupings: int | None = None, seed: int = 0, **search: Any
    ) -> Iterator[tuple[int, Parse]]:
        """Each image's index and parse as soon as it is ready. Images of one size come together."""
        data, poses = self.primitives.read(images), poses_of(**search)
        if poses == [Pose()]:
            yield from self._parses(data, groupings, seed)
            return
        if isinstance(self.primitives, OwnPoints):
            raise InputError(
                "your own points are parsed as they are; leave the scales and `rotations` out"
            )
        for group in data.groups:
            for start in range(0, len(group), POSED_AT_ONCE):
                pixels, found = group.pixels[start : start + POSED_AT_ONCE], defaultdict(list)
                for pose in poses:
                    for row, parse in self._parses(
                        self.primitives.read(pose.view(pixels)), groupings, seed
                    ):
                        found[row].append(pose.placed(parse, group.size))
                for row, parses in found.items():
                    yield int(group.indices[start + row]), best_of(parses)

    @as_guest
    @torch.no_grad()
    def describe_(self, images: Any) -> Self:
        """Keep the ``means`` over some of these images. Tables of points have none."""
        if not isinstance(self.primitives, OwnPoints):
            data = self.primitives.read(images)
            some = data.some(min(PICTURED, 1 + PICTURED_PIXELS // math.prod(data.groups[-1].size)))
            instances, like = list(map(in_trees, self.parse(some))), self.layers[0].priors
            for batch in self.primitives.batches(some, 1, 0, like.device):
                for piece in pieces_of(
                    self.primitives.for_layers(batch.points.to(like.dtype)), 1, 0
                ):
                    found = in_areas(self.layers, climb(self.layers, piece.points, 1, 0))
                    for index, rows in zip(batch.indices[piece.images], found, strict=True):
                        instances[index] = torch.cat([instances[index], rows])
            self.means = mean_patches(self.layers, some.unstacked(), instances).to(like)
        return self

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

        on_host = copy.deepcopy(self).cpu()
        return layers_figure(on_host.layers, self.primitives, layers, on_host.means)

    def _repr_png_(self) -> bytes:
        return encoded(self.figure())

    def get_config(self) -> dict[str, Any]:
        layers = [{"size": len(layer), **asdict(layer.scale)} for layer in self.layers]
        own = {"pooling": asdict(self.pooling), "groupings": self.groupings}
        return {"layers": layers, **own}

    def get_settings(self) -> dict[str, Any]:
        return self.get_config() | {"primitives": self.primitives.get_settings()}

    def configure_(self, config: dict[str, Any]) -> None:
        if "primitives" in config:
            self.primitives = self.primitives.with_settings(config["primitives"])
        config = upgraded_config(config)
        self.pooling, self.groupings = Pooling(**config["pooling"]), config["groupings"]
        for layer, saved in zip(self.layers, config["layers"], strict=False):
            layer.scale = _scale_from(saved)

    @classmethod
    def from_config(cls, config: dict[str, Any], primitives: Primitives) -> Self:
        layers: list[Layer] = []
        for saved in config["layers"]:
            n_types = len(layers[-1]) if layers else primitives.n_types
            layers.append(
                Layer.blank(_scale_from(saved), saved["size"], n_types, torch.device("cpu"))
            )
        (library := cls(primitives, layers)).configure_(config)
        return library

    def extra_repr(self) -> str:
        return repr(self.primitives)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        means = state.get(prefix + "means")
        self.means = None if means is None else self.layers[0].priors.new_empty(means.shape)
        own = [key for key in state if key.startswith(prefix + PRIMITIVES_KEY)]
        saved = {key.removeprefix(prefix + PRIMITIVES_KEY): state.pop(key) for key in own}
        super()._load_from_state_dict(state, prefix, *rest)
        self.primitives = self.primitives.with_state(saved)

    def _save_to_state_dict(self, state: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        state |= {prefix + PRIMITIVES_KEY + k: v for k, v in self.primitives.get_state().items()}

    def _parses(
        self, data: Patches, groupings: int | None, seed: int
    ) -> Iterator[tuple[int, Parse]]:
        for batch, pooled, trees in self._found(data, groupings, seed, unroll(self.layers)):
            points = batch.points[:: len(batch.points) // len(batch.indices)]
            rows = [
                points.centres + batch.origins[:, None],
                points.evidence.argmax(2, keepdim=True),
            ]
            tables = torch.cat(rows, 2)[points.present].cpu().split(points.present.sum(1).tolist())
            for index, own, table, row in zip(
                batch.indices, trees, tables, pooled.cpu(), strict=True
            ):
                yield index, Parse(tuple(own), table, row)

    def _found(
        self, data: Patches, groupings: int | None, seed: int, levels: Sequence[Level] | None
    ) -> Iterator[tuple[Batch, Tensor, list[list[Tree]]]]:
        """Each batch with its features and, given the unrolled ``levels``, its images' trees."""
        copies, layers, like = (
            self.groupings if groupings is None else groupings,
            self.layers,
            self.layers[0].priors,
        )
        check_range("groupings", copies, 1, MAX_GROUPINGS)
        refuse_mps(like.device)
        counts, all_sizes = (
            self.pooling.counts(self.primitives.n_types, layers),
            data.sizes().flip(1),
        )
        for batch in self.primitives.batches(data, copies, seed, like.device):
            points, sizes = (
                batch.points.to(like.dtype),
                upload(all_sizes[batch.indices], like.device),
            )
            sizes = sizes.to(like.dtype).repeat_interleave(copies, 0)
            frame = self.pooling.frame_of(points, sizes, layers[0].scale.spread)
            sums = like.new_zeros(len(batch.indices), sum(counts))
            trees: list[list[Tree]] = [[] for _ in batch.indices]
            for piece in pieces_of(points, copies, layers[-1].scale.radius / 2):
                ladder = climb(layers, self.primitives.for_layers(piece.points), copies, seed)
                rows = slice(piece.images.start * copies, piece.images.stop * copies)
                counted = [piece.holds(own.centres) for own in ladder]
                own = self.pooling.sums(
                    layers, [piece.points, *ladder[1:]], Frame(*(v[rows] for v in frame)), counted
                )
                sums[piece.images] += own.unflatten(0, (-1, copies)).mean(1)
                if levels is not None:
                    # Both regions report what is near their seam, so that neither can miss it.
                    near = partial(piece.holds, slack=SEAM * layers[-1].scale.radius)
                    found = find_trees(
                        layers, levels, ladder, copies, batch.origins[piece.images], near
                    )
                    for whole, some in zip(trees[piece.images], found, strict=True):
                        whole += some
            yield batch, self.pooling.features(sums, counts), list(map(distinct, trees))


def upgraded_config(config: dict[str, Any]) -> dict[str, Any]:
    """Before format version 4, features left the primitives out, and eight groupings were usual."""
    depth = len(config["layers"])
    grids, norms = [0, *[4] * (depth - 1), 1 if depth > 1 else 4], [0.5**n for n in range(depth)]
    return {
        "pooling": {"grids": grids, "norms": [0, *norms], "frame": "spread"},
        "groupings": 8,
    } | config


def _scale_from(saved: dict[str, Any]) -> Scale:
    return Scale(**{key: value for key, value in saved.items() if key != "size"})
