"""Finding the images in a folder."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from torch import Tensor
from torch.utils.data import Dataset

from mlgen.data.images import SUFFIXES, read_image
from mlgen.errors import InputError
from mlgen.files import PathLike

# A folder that holds this was written by mlgen, and its pictures are results, not data.
RUN_MARKER = ".mlgen"


class ImageFolder(Dataset[Tensor]):
    """The images under a folder, or one image file, each read as (H, W) grey when asked for.

    Attributes:
        paths: the files, sorted by name.
        names: their paths relative to the folder.
        passed_over: the names of the visible files that are not images.
    """

    def __init__(self, path: PathLike) -> None:
        root = Path(path).expanduser()
        if not root.exists():
            raise InputError(f"{root} does not exist; check the path")
        if root.is_dir():
            files = {file.relative_to(root).as_posix(): file for file in walk(root)}
        else:
            files = {root.name: root}
        self.names = sorted(name for name in files if files[name].suffix.lower() in SUFFIXES)
        self.paths = [files[name] for name in self.names]
        self.passed_over = sorted(files.keys() - set(self.names))
        if not self.names:
            others = f" (only files such as {self.passed_over[0]})" if self.passed_over else ""
            raise InputError(
                f"{root} holds no images{others}; name a folder of PNG, JPEG, PGM, TIFF, BMP or "
                "WebP files"
            )

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Tensor:
        return read_image(self.paths[index])

    def fingerprint(self) -> str:
        """A digest of the files' names and lengths, to tell whether the folder has changed."""
        listing = [self.names, [path.stat().st_size for path in self.paths]]
        return hashlib.sha256(ascii(listing).encode()).hexdigest()


def walk(folder: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """The visible files under a folder. Links are followed, except back up the tree."""
    if (real := folder.resolve()) in ancestors:
        return
    with os.scandir(folder) as entries:
        visible = [entry for entry in entries if not entry.name.startswith(".")]
    for entry in visible:
        path = Path(entry.path)
        if entry.is_dir():
            if not (path / RUN_MARKER).exists():
                yield from walk(path, ancestors | {real})
        elif entry.is_file() or not path.exists():  # a broken link is reported when it is read
            yield path
