"""What a run of model=clusters shows: a table, a gallery and TensorBoard's projector."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from mlgen.core.files import write_atomically
from mlgen.core.images.patches import Patches
from mlgen.core.images.pictures import image_grid
from mlgen.core.images.ranges import stretch
from mlgen.core.images.resizing import resize
from mlgen.reporting.board import PROJECTOR_FILES, Board
from mlgen.reporting.figures import save_picture
from mlgen.reporting.tables import csv_rows, header
from mlgen.templates.models.clusters import Clusters
from mlgen.templates.scoring.reducers import Matches

TABLE, GALLERY = "clusters.csv", "clusters.png"
CLUSTER_RESULTS = (TABLE, GALLERY, *PROJECTOR_FILES)
TYPICAL, OUTLIERS, MOST_ROWS = 8, 4, 60
PROJECTED, THUMBNAIL = 2000, 32


def publish_clusters(
    model: Clusters, patches: Patches, names: Sequence[str], folder: Path, board: Board
) -> dict[str, Any]:
    best = model.match(patches).map(lambda values: values.cpu())
    write_atomically(folder / TABLE, header(["cluster"]) + csv_rows(names, best, ["cluster"]))
    save_picture(picture := _gallery(model, patches, best), folder / GALLERY)
    board.picture("final/clusters", picture)
    some = patches.select(shown := patches.spread(PROJECTED))
    thumbnails = some.map(lambda own: stretch(resize(own.double(), (THUMBNAIL,) * 2))).stack()
    labels = [(names[row], int(best.cluster[row])) for row in shown.nonzero()[:, 0].tolist()]
    board.projector(model.features(some).cpu(), labels, thumbnails)
    sizes = best.cluster.bincount(minlength=len(model.templates)).tolist()
    print(f"Images in each cluster: {', '.join(map(str, sizes))}. See {folder / GALLERY}")
    return {"cluster_sizes": sizes}


def _gallery(model: Clusters, patches: Patches, best: Matches) -> Image.Image:
    """A row for each cluster: its average, members from its better half, and its worst members."""
    pictures, tiles, captions = model.pictures.detach().cpu(), [], []
    for number, average in enumerate(pictures[:MOST_ROWS]):
        own = (best.cluster == number).nonzero()[:, 0]
        members = own[best.log_ratio[own].argsort(descending=True, stable=True)].tolist()
        worst = min(OUTLIERS, len(members) // 3)
        better = members[: min(len(members) - worst, max(TYPICAL, len(members) // 2))]
        typical = better[:: max(1, len(better) // TYPICAL)][:TYPICAL]
        tiles.append(average)
        captions.append(f"{number}: {len(members)}")
        for rows, count, word in (
            (typical, TYPICAL, ""),
            (members[::-1][:worst], OUTLIERS, "outlier"),
        ):
            aligned = list(model.align(patches.take(np.sort(rows))).cpu()) if rows else []
            tiles += [*aligned, *[torch.zeros_like(average)] * (count - len(rows))]
            captions += [word] * len(rows) + [""] * (count - len(rows))
    return image_grid(tiles, captions, 1 + TYPICAL + OUTLIERS, fixed=True)
