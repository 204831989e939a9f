"""Parse trees."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mlgen.compositions.inference.climbing import propose
from mlgen.compositions.inference.grouping import Areas, areas_of, divide
from mlgen.compositions.inference.top_down import fit_trees, repair
from mlgen.compositions.model.layer import MAX_CHILDREN, Layer
from mlgen.compositions.model.trees import Level
from mlgen.compositions.primitives.elements import MAX_POINTS, Elements, chunk_numbers
from mlgen.core.devices import sum_into


@dataclass(frozen=True)
class Node:
    """An instance of composition ``type`` of a layer, or in layer 0 a primitive of that type."""

    layer: int
    type: int
    x: float
    y: float
    children: tuple["Node", ...] = ()
    place: int = 0  # which child of its parent's composition it is

    def walk(self) -> Iterator["Node"]:
        """This node and all below it."""
        yield self
        for child in self.children:
            yield from child.walk()

    def parts(self, path: str | None = None) -> Iterator[tuple[str, "Node"]]:
        """Those of them that are compositions, each with a name that it has in every such tree."""
        yield (path := str(self.type) if path is None else path), self
        for child in self.children:
            if child.layer:
                yield from child.parts(f"{path}/{child.place}")

    def moved(self, move: Callable[[float, float], tuple[float, float]]) -> "Node":
        children = tuple(child.moved(move) for child in self.children)
        return Node(self.layer, self.type, *move(self.x, self.y), children, self.place)


@dataclass(frozen=True)
class Tree:
    root: Node
    log_ratio: float  # of its primitives, against pure clutter
    bottom_up: int  # the top composition that was likeliest before repair
    # The thing is mirrored, turned counter-clockwise as displayed, and then scaled.
    scale: float = 1.0
    rotation: float = 0.0
    mirrored: bool = False

    @property
    def box(self) -> tuple[float, float, float, float]:
        """Left, top, right and bottom of its primitives, from the image's corner."""
        nodes = [node for node in self.root.walk() if not node.layer] or [self.root]
        xs, ys = [node.x for node in nodes], [node.y for node in nodes]
        return min(xs), min(ys), max(xs) + 1, max(ys) + 1


@dataclass(frozen=True)
class Parse:
    """One image. It has a tree for each top area that a composition explains."""

    trees: tuple[Tree, ...]  # the highest log ratio first
    points: Tensor  # (n, 3) x, y and type of all its primitives, in a tree or not
    features: Tensor  # (F,)


def find_trees(
    layers: Sequence[Layer],
    levels: Sequence[Level],
    ladder: Sequence[Elements],
    copies: int,
    origins: Tensor,
    holds: Callable[[Tensor], Tensor],
) -> list[list[Tree]]:
    """Each image's trees over the primitives of its first copy, where ``holds`` their roots."""
    points, regions = ladder[0][::copies], ladder[-1][::copies]
    found: list[list[Tree]] = [[] for _ in range(len(points))]
    if not regions.present.any():
        return found
    proposals = propose(layers[-1], ladder[-1], copies).with_restarts(layers[-1].scale.slack)
    areas = areas_of(points, divide(points, regions), MAX_POINTS)
    fits = repair(layers, levels, areas, proposals.trees, proposals.starts)
    rows = torch.arange(len(areas), device=origins.device)
    best = rows, (fits.log_ratios + layers[-1].priors[proposals.trees].log()).argmax(1)
    images = regions.present.nonzero()[:, 0]
    centres = regions.centres[regions.present] + origins[images]

    winners, starts, log_ratios = proposals.trees[best], fits.roots[best], fits.log_ratios[best]
    numbers = levels[-1].weights.shape[1] * areas.places.shape[1]
    wanted = (log_ratios > 0) & holds(regions.centres[regions.present] + starts)
    for chunk in rows[wanted].split(max(1, 4 * chunk_numbers(rows.device) // numbers)):
        if not len(chunk):
            break
        roots = _trace(layers, levels, areas[chunk], winners[chunk], starts[chunk], centres[chunk])
        facts = (value[chunk].tolist() for value in (images, log_ratios, proposals.trees[:, 0]))
        for root, image, log_ratio, bottom_up in zip(roots, *facts, strict=True):
            found[image].append(Tree(root, log_ratio, bottom_up))
    return found


def distinct(trees: Sequence[Tree]) -> list[Tree]:
    """The best first, without those whose primitives mostly belong to a better one."""
    kept: list[Tree] = []
    taken: set[tuple[float, float]] = set()
    for tree in sorted(trees, key=lambda tree: -tree.log_ratio):
        own = {(round(n.x, 1), round(n.y, 1)) for n in tree.root.walk() if not n.layer}
        if 2 * len(own & taken) <= len(own):
            kept.append(tree)
            taken |= own
    return kept


def _trace(
    layers: Sequence[Layer],
    levels: Sequence[Level],
    areas: Areas,
    trees: Tensor,
    starts: Tensor,
    centres: Tensor,
) -> list[Node]:
    """Fit the winners with one branch of each OR, and keep the nodes that explain a primitive."""
    levels = [level[trees, : int((level.weights[trees] > 0).sum(1).max())] for level in levels]
    levels = _one_branch_each(levels, fit_trees(layers, levels, areas, starts).counts)
    fit = fit_trees(layers, levels, areas, starts, steps=2)
    roots = (centres + fit.roots)[:, None]
    # A primitive stands in for its leaf. Each level: (is used, parent, place, type, position).
    used = areas.present & (fit.explained > 0.5)
    parents, places = (own.gather(1, fit.leaves) for own in (levels[-1].parents, levels[-1].places))
    rows = [(used, parents, places, areas.evidence.argmax(2), centres[:, None] + areas.places)]
    for level, moves in zip(levels[-2::-1], fit.moves[-2::-1], strict=True):
        used = torch.zeros_like(level.parents).scatter_add_(1, rows[-1][1], rows[-1][0].long()) > 0
        rows.append((used, level.parents, level.places, level.kinds, roots + level.means + moves))
    top = trees[:, None]
    rows.append((top >= 0, torch.zeros_like(top), torch.zeros_like(top), top, roots))

    children: dict[tuple[int, int], list[Node]] = {}
    for layer, (used, *fields) in enumerate(rows):
        below, children = children, {}
        columns = [used.nonzero().tolist(), *(field[used].tolist() for field in fields)]
        for (tree, index), parent, place, kind, (x, y) in zip(*columns, strict=True):
            node = Node(layer, kind, x, y, tuple(below.get((tree, index), ())), place)
            children.setdefault((tree, parent), []).append(node)
    return [children[tree, 0][0] for tree in range(len(trees))]


def _one_branch_each(levels: Sequence[Level], counts: Sequence[Tensor]) -> list[Level]:
    """The branch that explains most takes the weight of its rivals, which are removed."""
    resolved, gains = [], torch.ones_like(counts[0][:, :1])
    for level, count in zip(levels, counts, strict=True):
        child = level.parents * MAX_CHILDREN + level.places
        ranks = count.masked_fill(level.weights == 0, -1).argsort(dim=1, stable=True).argsort(1)
        table = ranks.new_zeros(len(child), gains.shape[1] * MAX_CHILDREN)
        wins = table.scatter_reduce(1, child, ranks, "amax").gather(1, child) == ranks
        totals = sum_into(level.weights, child, table.shape[1]).gather(1, child)
        gains = gains.gather(1, level.parents) * wins * totals / level.weights.clamp(min=1e-12)
        resolved.append(replace(level, weights=level.weights * gains))
    return resolved
