"""Finding annotation files, and pairing them with their images."""

import os
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

import torch

from mlgen.core.boxes import Boxes, NameIndex
from mlgen.core.errors import InputError, first_line
from mlgen.core.files import PathLike
from mlgen.core.guest import as_guest
from mlgen.data.boxes import formats
from mlgen.data.boxes.formats import Sheet
from mlgen.data.folders import walk
from mlgen.data.images import SUFFIXES, ImageFile
from mlgen.data.spreadsheets import NoTableError

PARSERS = {".json": formats.from_json, ".xml": formats.from_xml}
PARSERS |= dict.fromkeys((".csv", ".tsv"), formats.from_csv)
KINDS = (*PARSERS, ".txt")
# Where data sets keep the annotations of a folder of images.
TWINS = {"images": "labels", "JPEGImages": "Annotations"}


@as_guest
def read_boxes(path: PathLike, images: PathLike | None = None) -> Boxes:
    """Read a COCO, CVAT or CSV file, or a folder of YOLO, Pascal VOC or LabelMe files.

    Args:
        images: their folder, if YOLO's files are neither beside them nor in ``labels``.
    """
    root = Path(path).expanduser()
    if not root.exists():
        raise InputError(f"{root} does not exist; check the path")
    folder = root if root.is_dir() else root.parent
    twin = _twin(folder, {second: first for first, second in TWINS.items()})
    reader = _Reader(folder, Path(images).expanduser() if images else twin or folder)
    if not root.is_dir() and root.suffix.lower() not in KINDS:
        raise InputError(f"{root} is not a file of boxes; give one of {', '.join(KINDS)}")
    sheets = reader.among(walk(root)) if root.is_dir() else {root: reader.sheets(root)}
    if not any(sheets.values()):
        raise InputError(f"{root} has no boxes in COCO, YOLO, Pascal VOC, LabelMe, CVAT or CSV")
    return _joined(sheets)


def read_table_of_boxes(path: Path) -> Boxes:
    """A CSV file, which may have no rows."""
    return _joined({path: formats.from_csv(path)})


def boxes_beside(images: PathLike) -> Boxes | None:
    """The annotations that lie with a folder of images, or with one image, if there are any."""
    root = Path(images).expanduser()
    if root.is_dir():
        sheets = _Reader(root, root).among(walk(root))
        if not sheets and (twin := _twin(root, TWINS)):
            sheets = _Reader(twin, root).among(walk(twin))
    else:
        sheets = _Reader(root.parent, root).among(filter(Path.exists, map(root.with_suffix, KINDS)))
    return _joined(sheets) if any(s.boxes for own in sheets.values() for s in own) else None


class _Reader:
    def __init__(self, folder: Path, images: Path) -> None:
        self.folder, self.images = folder, images

    def among(self, paths: Iterable[Path]) -> dict[Path, list[Sheet]]:
        """Files of other kinds are passed over."""
        found = {}
        for path in sorted(path for path in paths if path.suffix.lower() in KINDS):
            try:
                found[path] = self.sheets(path)
            except NoTableError:
                continue
        return found

    def sheets(self, path: Path) -> list[Sheet]:
        try:
            if path.suffix.lower() == ".txt":
                return [self._of_yolo(path)]
            sheets = PARSERS[path.suffix.lower()](path)
        except InputError:
            raise
        except Exception as error:  # parsers raise many kinds for damaged files
            reason = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
            raise InputError(f"{path} cannot be read as boxes ({reason}); mend it") from error
        # The name inside such a file goes stale when both are renamed.
        return [s._replace(name=self._image(path) or s.name) if s.is_sidecar else s for s in sheets]

    def _of_yolo(self, path: Path) -> Sheet:
        if (name := self._image(path)) is None:
            raise NoTableError(f"{path} has no image of its name; name the images' folder too")
        rows, labels = formats.yolo_rows(path), formats.yolo_labels(path.parent)
        height, width = ImageFile(self._files[name]).read(0).shape[1:]
        boxes = [formats.of_yolo(row, (height, width), labels) for row in rows]
        return Sheet(name, (height, width), boxes, True)

    def _image(self, path: Path) -> str | None:
        names, index = self._index
        found = index.find(path.relative_to(self.folder).as_posix())
        if len(found) > 1:
            raise InputError(f"{path} could be for {names[found[0]]} or {names[found[1]]}; rename")
        return names[found[0]] if found else None

    @cached_property
    def _files(self) -> dict[str, Path]:
        if not self.images.is_dir():
            return {self.images.name: self.images}
        files = (file for file in walk(self.images) if file.suffix.lower() in SUFFIXES)
        return {file.relative_to(self.images).as_posix(): file for file in files}

    @cached_property
    def _index(self) -> tuple[list[str], NameIndex]:
        return list(self._files), NameIndex(list(self._files))


def _twin(folder: Path, twins: dict[str, str]) -> Path | None:
    parts = Path(os.path.abspath(folder)).parts  # noqa: PTH100
    twin = Path(*parts[:-2], *(twins.get(part, part) for part in parts[-2:]))
    return twin if twin.parts != parts and twin.is_dir() else None


def _joined(files: dict[Path, list[Sheet]]) -> Boxes:
    sheets: dict[str, tuple[Path, Sheet]] = {}
    for path, own in files.items():
        for sheet in own:
            if (first := sheets.setdefault(sheet.name, (path, sheet)))[1] is not sheet:
                raise InputError(
                    f"{sheet.name} is annotated twice, in {first[0]} and {path}; keep one, or "
                    "name it in `boxes`"
                )
    rows = [(name, box) for name, (_, sheet) in sheets.items() for box in sheet.boxes]
    corners = torch.tensor([box.ltrb for _, box in rows], dtype=torch.float64).view(-1, 4)
    if not corners.isfinite().all():
        name, _ = rows[int(corners.isfinite().all(1).byte().argmin())]
        raise InputError(f"a box of {name} has a corner that is no number; mend or remove it")
    return Boxes(
        [name for name, _ in rows],
        [box.label.strip() for _, box in rows],
        corners,
        {name: sheet.size for name, (_, sheet) in sheets.items()},
        all(sheet.size and not sheet.is_sidecar for _, sheet in sheets.values()),
    )
