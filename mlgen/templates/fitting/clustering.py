"""One call that sorts a pile of images."""

from typing import Any

import torch
from torch import nn

from mlgen.core.errors import InputError
from mlgen.core.guest import as_guest
from mlgen.core.images.forms import Reader
from mlgen.core.images.patches import Patches, PatchesLike, as_patches
from mlgen.core.seeds import seeded
from mlgen.templates.backgrounds.simple import IID
from mlgen.templates.fitting.classes.aligning import Aligner
from mlgen.templates.fitting.classes.graph import NEIGHBOURS
from mlgen.templates.fitting.classes.seeding import graph_of
from mlgen.templates.fitting.em import EM
from mlgen.templates.fitting.options import FitOptions
from mlgen.templates.fitting.training_set import TrainingSet
from mlgen.templates.models.clusters import Clusters
from mlgen.templates.poses.table import Poses

MOST_COUNTED = 4000  # patches


@as_guest
def cluster(
    patches: PatchesLike,
    n_clusters: int | str = "auto",
    poses: Poses | None = None,
    front_end: nn.Module | str | None = None,
    rank: int | None = None,
    **options: Any,
) -> Clusters:
    """Fit a model whose ``match(patches).template`` is each patch's cluster.

    Args:
        n_clusters: a number, or ``"auto"`` for the one from 2 to 20 that stands out most.
        poses: ``Poses(circle=True)`` for things at any angle. Left out, small changes of pose.
        front_end: a module, ``"gradients"`` or ``"pixels"``. Left out, gradients and colour, or
            pixels for images that are mostly noise.
        rank: of each cluster's subspace. Left out, it follows from the number of patches.
        **options: the fields of ``FitOptions``.
    """
    chosen, patches = FitOptions(**options), read_for_clustering(patches)
    if not isinstance(n_clusters, int):
        if n_clusters != "auto":
            raise InputError(f"`n_clusters={n_clusters!r}`: give a whole number, or auto")
        n_clusters = choose_n_clusters(
            Clusters.for_patches(patches, 1, poses, front_end), patches, chosen
        )
    with torch.random.fork_rng(devices=[]):
        model = Clusters.for_patches(patches, n_clusters, poses, front_end, rank)
    EM(model, patches, options=chosen).finish()
    return model


def read_for_clustering(patches: PatchesLike) -> Patches:
    """Colour is kept where the images have it."""
    given = as_patches(Reader(3).adapted(patches), Reader(None))
    if not len(given):
        raise InputError("there are no patches; pass at least one")
    counts = {group.channels for group in given.groups}
    some = given.some(64).batches()
    is_grey = counts <= {1, 3, 4} and all((own[:, :3] == own[:, :1]).all() for own in some)
    return as_patches(given, Reader(1 if is_grey else 3 if counts <= {1, 3, 4} else max(counts)))


@as_guest
@torch.no_grad()
def choose_n_clusters(model: Clusters, patches: Patches, options: FitOptions) -> int:
    """From the spectrum of the graph that the fit starts from."""
    if len(patches) < 2 * (NEIGHBOURS + 1):
        raise InputError(
            f"choosing `n_clusters` needs {2 * (NEIGHBOURS + 1)} images; give a number"
        )
    generator = seeded(options.seed, 1)
    some = patches.select(torch.randperm(len(patches), generator=generator) < MOST_COUNTED)
    chunks = TrainingSet(model, some, IID(), options).chunks
    return graph_of(Aligner.on_sample(chunks, generator), generator)[0].natural_count()
