"""Reading and writing the checkpoint file, whose format docs/checkpoints.md describes."""

import io
import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.utils.serialization import config as serialization

from mlgen.checkpoints.migrations import MIGRATIONS
from mlgen.core.errors import InputError, first_line
from mlgen.core.files import PathLike, write_atomically

FORMAT = "mlgen"
VERSION = 4


def write(checkpoint: dict[str, Any], path: PathLike) -> None:
    buffer = io.BytesIO()
    with serialization.patch({"save.compute_crc32": True}):  # type: ignore[attr-defined]
        torch.save(checkpoint, buffer)
    try:
        torch.load(io.BytesIO(buffer.getvalue()), "cpu", weights_only=True, mmap=False)
    except pickle.UnpicklingError:
        raise InputError(
            "model.metadata holds objects that could not be loaded safely; use only Python's own "
            "numbers, strings, lists and dicts, and tensors"
        ) from None
    write_atomically(path, buffer.getvalue())


def read(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"{path} does not exist; name a checkpoint that mlgen wrote")
    with path.open("rb") as file:
        try:
            # torch does not check the archive's checksums, so a flipped bit would load.
            archive = zipfile.ZipFile(file)
            for member in archive.infolist():
                if member.CRC:  # 0 if torch was told to compute none
                    archive.read(member)
            file.seek(0)
            checkpoint = torch.load(file, map_location="cpu", weights_only=True, mmap=False)
        except Exception as error:  # each kind of damage raises its own
            raise InputError(
                f"{path} is truncated, damaged or not an mlgen checkpoint; "
                "copy it again, or train again"
            ) from error
    if not (
        isinstance(checkpoint, dict)
        and checkpoint.get("format") == FORMAT
        and isinstance(checkpoint.get("version"), int)
    ):
        raise InputError(f"{path} is not an mlgen checkpoint; name the model.pt of a run")
    if checkpoint["version"] > VERSION:
        raise InputError(
            f"{path} has format version {checkpoint['version']}, newer than this mlgen's "
            f"{VERSION}; upgrade mlgen"
        )
    with damage_reported(path):
        for version in range(checkpoint["version"], VERSION):
            MIGRATIONS[version](checkpoint)
    return checkpoint


class FrontEndError(InputError):
    """The file is whole, but the front end that the user gave does not go with it."""


@contextmanager
def damage_reported(path: Path) -> Iterator[None]:
    try:
        yield
    except FrontEndError:
        raise
    except (LookupError, StopIteration, TypeError, RuntimeError, ValueError) as error:
        raise InputError(
            f"{path} is damaged ({first_line(error)}); use another copy, or train again"
        ) from error
