"""Finding the images in a folder."""

import copy
import hashlib
import os
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from mlgen.core.errors import InputError
from mlgen.core.files import PathLike
from mlgen.core.images.colour import alpha_of
from mlgen.core.images.storage import LargeImage
from mlgen.data.images import MAX_IMAGE_PIXELS, STACK_SUFFIXES, SUFFIXES, ImageFile
from mlgen.data.results import results_in


class ImageFolder(Dataset[Tensor]):
    """The images under a folder, or in one file, each read when it is asked for.

    An image is (H, W) grey, or with ``colour`` (C, H, W). A colour model reads either in colour.

    Attributes:
        paths: each image's file, sorted by name.
        frames: each image's number in its file.
        names: their paths relative to the folder. A stack's frames are ``stack.tif#0`` and so on,
            or just numbers if the stack was named alone.
        passed_over: the names of the visible files that are not images.
    """

    def __init__(self, path: PathLike, colour: bool = False) -> None:
        root, self.colour = Path(path).expanduser(), colour
        if not root.exists():
            raise InputError(f"{root} does not exist; check the path")
        if is_folder := root.is_dir():
            files = {file.relative_to(root).as_posix(): file for file in walk(root)}
        else:
            files = {root.name: root}
        images = sorted(name for name in files if files[name].suffix.lower() in SUFFIXES)
        self.passed_over = sorted(files.keys() - set(images))
        if not images:
            others = f" (only files such as {self.passed_over[0]})" if self.passed_over else ""
            raise InputError(
                f"{root} holds no images{others}; name a folder of PNG, JPEG, PGM, TIFF, MRC, "
                "BMP or "
                "WebP files"
            )
        self.names: list[str] = []
        self.paths: list[Path] = []
        self.frames: list[int] = []
        self._latest: ImageFile | None = None
        for name in images:
            may_be_stack = files[name].suffix.lower() in STACK_SUFFIXES
            frames = range(len(self._file(files[name])) if may_be_stack else 1)
            prefix = f"{name}#" if is_folder else ""
            self.names += [f"{prefix}{frame}" for frame in frames] if len(frames) > 1 else [name]
            self.paths += [files[name]] * len(frames)
            self.frames += frames

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Tensor:
        return self.read(index) if self.colour else self.read(index)[0]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_latest": None}

    def in_colour(self) -> "ImageFolder":
        (again := copy.copy(self)).colour = True
        return again

    def read(self, index: int, max_pixels: int = MAX_IMAGE_PIXELS) -> Tensor:
        """(C, H, W)"""
        file = self._file(self.paths[index])
        if len(file) > 1 and file.path.suffix.lower() not in STACK_SUFFIXES:
            raise InputError(f"{file.path} is a TIFF of {len(file)} images; rename it to .tif")
        return file.read(self.frames[index], self.colour, max_pixels)

    def large(self, index: int) -> LargeImage | None:
        """The image, if it is a TIFF that is too large to read whole."""
        return self._file(self.paths[index]).large(self.frames[index], self.colour)

    def alpha(self, index: int) -> np.ndarray | None:
        """(1, H, W) the transparency of a PNG, WebP or GIF that has any."""
        if self.paths[index].suffix.lower() not in (".png", ".webp", ".gif"):
            return None
        with Image.open(self.paths[index]) as image:
            return alpha_of(image)

    def fingerprint(self) -> str:
        """A digest of the files' names and lengths, to tell whether the folder has changed."""
        listing = [self.names, [path.stat().st_size for path in self.paths]]
        return hashlib.sha256(ascii(listing).encode()).hexdigest()

    def _file(self, path: Path) -> ImageFile:
        """A stack is kept while its frames are read."""
        if (file := self._latest) is None or file.path != path:
            file = ImageFile(path)
            self._latest = file if len(file) > 1 else None
        return file


def walk(folder: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """The visible files under a folder, but for mlgen's results.

    Links are followed, except back up the tree.
    """
    if (real := folder.resolve()) in ancestors:
        return
    hidden = [".*", *results_in(folder)]
    with os.scandir(folder) as entries:
        visible = [e for e in entries if not any(fnmatchcase(e.name, name) for name in hidden)]
    for entry in visible:
        path = Path(entry.path)
        if entry.is_dir():
            yield from walk(path, ancestors | {real})
        elif entry.is_file() or not path.exists():  # a broken link is reported when it is read
            yield path
