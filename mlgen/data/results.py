"""Which files in a folder mlgen wrote. They are results, and everything beside them is data."""

from collections.abc import Iterable
from pathlib import Path

from mlgen.core.files import write_atomically

RUN_MARKER = ".mlgen"
LISTING = f"{RUN_MARKER}/results"
# A marker without a listing is 0.2's. These are its pictures, by a file that they lie beside.
UNLISTED = {
    RUN_MARKER: "templates.png samples.png overlays",
    "library.pt": "library.png tree.png parses.png letters.png digits.png cats.png",
    "model.pt": "coarse_faces.png eyes.png likelihoods.png mouths.png natural_patches.png "
    "noses.png pca.png roc.png",
}


def results_in(folder: Path) -> list[str]:
    """Patterns for the names of files and folders."""
    if (folder / LISTING).is_file():
        return (folder / LISTING).read_text().split()
    if not (folder / RUN_MARKER).exists():
        return []
    return " ".join(names for sign, names in UNLISTED.items() if (folder / sign).exists()).split()


def mark(folder: Path) -> None:
    if not (folder / RUN_MARKER).exists():
        (folder / RUN_MARKER).mkdir(exist_ok=True)
        (folder / LISTING).touch()


def add_results(folder: Path, names: Iterable[str]) -> None:
    listed = sorted({*results_in(folder), *names})
    write_atomically(folder / LISTING, "".join(f"{name}\n" for name in listed).encode())
