"""Fetching the Face Research Lab London Set from its makers, once."""

import os
import sys
from importlib.resources import files
from pathlib import Path

import pooch
from tqdm import tqdm

from mlgen.core.errors import InputError

CREDIT = (
    "Face Research Lab London Set, by DeBruine and Jones (2017), "
    "doi:10.6084/m9.figshare.5047666.v5, CC BY 4.0"
)
COMMIT = "fa8b78fda2d659bb74ce62fcd99c4407551d2a77"
URL = f"https://raw.githubusercontent.com/debruine/webmorphR.stim/{COMMIT}/inst/neutral_front/"


def checksums() -> dict[str, str]:
    """The SHA-256 of each file, by name."""
    lines = (files(__package__) / "london_checksums.txt").read_text().splitlines()
    return dict(line.split() for line in lines)


def fetch_london() -> Path:
    """The folder that holds the set. Files that are missing or damaged are downloaded."""
    cache = os.environ.get("MLGEN_DATA_DIR") or pooch.os_cache("mlgen")
    folder = Path(cache).expanduser() / "london"
    url = os.environ.get("MLGEN_LONDON_URL", URL).rstrip("/") + "/"
    wanted = {
        name: digest
        for name, digest in checksums().items()
        if not (folder / name).is_file() or pooch.file_hash(folder / name) != digest
    }
    pooch.get_logger().setLevel("WARNING")
    source = pooch.create(folder, url, registry=wanted)
    for name in tqdm(wanted, "London faces", unit="file", leave=False, disable=None):
        try:
            source.fetch(name)
        except (OSError, ValueError) as error:
            cause = "cannot be fetched" if isinstance(error, OSError) else "has the wrong checksum"
            raise InputError(
                f"{url}{name} {cause}; copy the .jpg and .tem files of inst/neutral_front in "
                f"github.com/debruine/webmorphR.stim (commit {COMMIT[:7]}) into {folder}, "
                "or set data.root to a folder of faces"
            ) from error
    print(f"Faces: {CREDIT}.", file=sys.stderr)
    return folder
