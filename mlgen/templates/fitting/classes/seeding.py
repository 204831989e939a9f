"""Templates from the classes of a graph, and new ones for those that EM has no use for."""

import torch
from torch import Tensor

from mlgen.templates.fitting.classes.aligning import Aligner, Alignment
from mlgen.templates.fitting.classes.graph import NEIGHBOURS, Graph
from mlgen.templates.fitting.classes.splitting import best_split
from mlgen.templates.scoring.chunks import Chunks
from mlgen.templates.sphere import standardize, subspaces

ALIGNING_ROUNDS = 2
# What fitting a class's noise may gain or lose by chance, in shares of one patch's noise.
CHANCE = 0.15


def graph_of(aligner: Aligner, generator: torch.Generator) -> tuple[Graph, Tensor, Tensor]:
    """Also the patches' central units, and how many others have each as a neighbour."""
    central, seed = aligner.central(), int(torch.randint(2**31, (), generator=generator))
    neighbours = aligner.neighbours(central, min(NEIGHBOURS, len(aligner) - 1))
    popularity = neighbours.flatten().bincount(minlength=len(aligner))
    return Graph(neighbours.cpu().numpy(), seed), central, popularity


def graph_start(chunks: Chunks, generator: torch.Generator, anchored: bool) -> Tensor:
    """(M, R, C, h, w). If ``anchored``, no patch leaves the class that the graph gave it."""
    aligner, count = Aligner.on_sample(chunks, generator), chunks.n_templates
    if len(aligner) <= count:
        return with_directions(chunks, aligner.as_templates(aligner.central()), generator)
    graph, central, popularity = graph_of(aligner, generator)
    labels = torch.from_numpy(graph.classes(count)).to(chunks.device)
    # The largest class comes first.
    labels = (
        labels.bincount(minlength=count).argsort(descending=True, stable=True).argsort()[labels]
    )
    members = torch.nn.functional.one_hot(labels, count)
    bases = central[(members * (1 + popularity[:, None])).argmax(0), None]
    for _ in range(ALIGNING_ROUNDS):
        bases = _refitted(aligner, aligner.align(bases), labels, count, 1)
    if not anchored:
        labels, bases = _improved(aligner, bases)
    for _ in range(ALIGNING_ROUNDS + 1 if chunks.rank > 1 else 0):
        bases = _refitted(aligner, aligner.align(bases), labels, count, chunks.rank)
    return standardize(aligner.as_templates(bases))


def with_directions(chunks: Chunks, templates: Tensor, generator: torch.Generator) -> Tensor:
    """(M, R, C, h, w), from (M, C, h, w) and the patches that each of those fits best."""
    if chunks.rank == 1:
        return templates[:, None]
    aligner = Aligner.on_sample(chunks, generator)
    found = aligner.align(aligner.as_units(templates)[:, None])
    bases = _refitted(aligner, found, found.merit.argmax(1), len(templates), chunks.rank)
    rest = aligner.as_templates(bases[:, 1:])
    return standardize(torch.cat([templates[:, None].to(rest), rest], 1))


def reseeded(chunks: Chunks, bases: Tensor, spare: list[int], generator: torch.Generator) -> Tensor:
    """Each ``spare`` one of (M, R, C, h, w) subspaces takes half of the most divided class."""
    aligner, count = Aligner.on_sample(chunks, generator), len(bases)
    found = aligner.align(aligner.as_units(bases))
    labels = before = found.merit.index_fill(1, torch.tensor(spare).to(chunks.device), -1).argmax(1)
    units = aligner.units(found.chosen(labels), labels)
    for index in spare:
        labels = labels.masked_fill(best_split(units, labels), index)
    new = standardize(aligner.as_templates(subspaces(units, labels, count, chunks.rank)))
    changed = torch.cat([labels[labels != before], before[labels != before]]).unique()
    return bases.index_copy(0, changed, new[changed].to(bases))


def _refitted(aligner: Aligner, found: Alignment, labels: Tensor, count: int, rank: int) -> Tensor:
    return subspaces(aligner.units(found.chosen(labels), labels), labels, count, rank)


def _improved(aligner: Aligner, bases: Tensor) -> tuple[Tensor, Tensor]:
    """Hard EM. Then the class that is missed least splits another, for as long as that gains."""
    count, found = len(bases), aligner.align(bases)
    bases = _refitted(aligner, found, found.merit.argmax(1), count, 1)
    found = aligner.align(bases)
    for _ in range(count if count > 1 else 0):
        (best, second), (labels, others) = (each.T for each in found.merit.topk(2))
        spare = int(best.new_zeros(count).index_add_(0, labels, best - second).argmin())
        without = labels.where(labels != spare, others)
        units = aligner.units(found.chosen(without), without)
        half = best_split(units, without)
        new = subspaces(units, without.masked_fill(half, spare), count, 1)
        trial = aligner.align(new)
        gain = trial.merit.amax(1).sum() - best.sum()
        if not half.any() or gain < -CHANCE * (1 - best.mean()):
            break
        bases, found = new, trial
        # It has split the class that took in the spare one's patches, so another round is the same.
        if (without[labels == spare] == without[half][0]).double().mean() > 0.5:
            break
    return found.merit.argmax(1), bases
