"""Users' own points: an .npz archive with one table for each image."""

from pathlib import Path

import numpy as np

from mlgen.data.patch_files import PatchFiles
from mlgen.errors import InputError
from mlgen.files import PathLike
from mlgen.patches import as_patches

MAX_BYTES = 2**30


def read_points(path: PathLike) -> PatchFiles:
    """Each (n, 3) array holds rows of x, y and type, and its key is the image's name."""
    source = Path(path).expanduser()
    advice = "save (n, 3) arrays of x, y, type with numpy.savez, one for each image"
    if not source.exists():
        raise InputError(f"{source} does not exist; check the path")
    try:
        with np.load(source) as archive:
            if sum(member.file_size for member in archive.zip.infolist()) > MAX_BYTES:
                raise InputError(f"{source} unpacks to over 1 GiB; split it")
            tables = {name: np.asarray(archive[name]) for name in archive.files}
    except InputError:
        raise
    except Exception as error:  # each kind of damage raises its own
        raise InputError(f"{source} is damaged, or no .npz of points; {advice}") from error
    for name, table in tables.items():
        if table.dtype.kind not in "uif" or (table.size and table.shape[1:] != (3,)):
            raise InputError(
                f"{name} in {source} is {table.dtype} of shape {table.shape}; {advice}"
            )
    if not tables:
        raise InputError(f"{source} holds no arrays; {advice}")
    lists = as_patches([table.reshape(-1, 3).astype(np.float64) for table in tables.values()])
    return PointFiles(lists, source, list(tables), lists.sizes())


class PointFiles(PatchFiles):
    def describe(self, index: int) -> str:
        return f"{self.names[index]} in {self.source}"
