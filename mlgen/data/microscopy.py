"""The files of electron microscopy: MRC stacks, and RELION's STAR tables."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mlgen.core.errors import InputError
from mlgen.core.files import write_atomically

SUFFIXES = frozenset({".mrc", ".mrcs"})
COPIED_AT_ONCE = 2**24  # numbers


def read_sections(path: Path) -> np.ndarray:
    """(n, H, W), mapped. Rows are in the file's order, as RELION shows them."""
    import mrcfile

    # Older programs leave out the marks that the standard asks for.
    with warnings.catch_warnings(action="ignore"), mrcfile.mmap(path, permissive=True) as file:
        sections = file.data
    if sections is None or not sections.size:
        raise InputError("is cut short, or is no MRC file; copy it again")
    if sections.ndim > 3 or sections.dtype.kind == "c":
        raise InputError("holds volumes or a Fourier transform; give a stack of real images")
    return sections.reshape(-1, *sections.shape[-2:])


def header_of(path: Path) -> tuple[float, tuple[int, int]]:
    """A pixel's size in angstroms, or 1 if the file has none, and the images' height and width."""
    import mrcfile

    with (
        warnings.catch_warnings(action="ignore"),
        mrcfile.open(path, permissive=True, header_only=True) as file,
    ):
        pixel, header = float(file.voxel_size.x), file.header
    return pixel if 0 < pixel < np.inf else 1.0, (int(header.ny), int(header.nx))


def write_stack(path: Path, images: np.ndarray, pixel: float) -> None:
    import mrcfile

    unfinished = path.with_name(f".{path.name}.partial")
    with mrcfile.new_mmap(unfinished, images.shape, 2, overwrite=True) as file:
        step, ends, sums = COPIED_AT_ONCE // images[0].size + 1, [], np.zeros(2)
        for start in range(0, len(images), step):
            file.data[start : start + step] = some = images[start : start + step]
            ends += [some.min(), some.max()]
            sums += some.sum(dtype=float), np.square(some, dtype=float).sum()
        file.set_image_stack()
        file.voxel_size, (mean, square), header = pixel, sums / images.size, file.header
        header.dmin, header.dmax = min(ends), max(ends)
        header.dmean, header.rms = mean, max(0, square - mean**2) ** 0.5
    unfinished.replace(path)


def write_star(
    path: Path,
    frames: Sequence[tuple[Path, int]],
    angles: np.ndarray,
    origins: np.ndarray,
    classes: np.ndarray,
    pixel: float,
    side: int,
) -> None:
    """In the form of RELION 3.1, where an image is shifted by its origin and then turned.

    Args:
        origins: (n, 2) x and y, in pixels.
    """
    import pandas
    import starfile

    # RELION requires a microscope. Without a defocus, it uses none of these three.
    optics = {"Voltage": 300.0, "SphericalAberration": 2.7, "AmplitudeContrast": 0.1}
    optics |= {
        "OpticsGroup": 1,
        "ImagePixelSize": pixel,
        "ImageSize": side,
        "ImageDimensionality": 2,
    }
    names = [
        f"{frame + 1:06d}@{os.fspath(file)}{':mrcs' * (file.suffix != '.mrcs')}"
        for file, frame in frames
    ]
    particles = {"ImageName": names, "OpticsGroup": 1, "ClassNumber": classes + 1}
    particles |= {"AngleRot": 0.0, "AngleTilt": 0.0, "AnglePsi": angles}
    particles |= {"OriginXAngst": origins[:, 0] * pixel, "OriginYAngst": origins[:, 1] * pixel}
    tables = {
        "optics": pandas.DataFrame([optics | {"OpticsGroupName": "opticsGroup1"}]),
        "particles": pandas.DataFrame(particles),
    }
    text = starfile.to_string({name: own.add_prefix("rln") for name, own in tables.items()})
    write_atomically(path, os.fsencode(text))
