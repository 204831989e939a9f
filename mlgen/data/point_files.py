"""Users' own points: an .npz archive with one table for each image."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mlgen.core.errors import InputError
from mlgen.core.files import PathLike
from mlgen.core.images.patches import as_patches
from mlgen.data.patch_files import PatchFiles
from mlgen.data.sources import Source

MAX_BYTES = 2**30


class PointSource(Source):
    """Each (n, 3) array holds rows of x, y and type, and its key is the image's name."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).expanduser()
        self.tables = _read_tables(self.path)
        self.names = list(self.tables)

    def read(self, rows: range) -> PatchFiles:
        names = self.names[rows.start : rows.stop]
        lists = as_patches([self.tables[name].reshape(-1, 3).astype(np.float64) for name in names])
        return PointFiles(lists, self.path, names, lists.sizes())


def _read_tables(source: Path) -> dict[str, np.ndarray]:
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
            raise InputError(f"{name} in {source} is {table.dtype} {table.shape}; {advice}")
    if not tables:
        raise InputError(f"{source} holds no arrays; {advice}")
    return tables


class PointFiles(PatchFiles):
    @staticmethod
    def name_in_full(source: Path, names: Sequence[str], index: int) -> str:
        return f"{names[index]} in {source}"
