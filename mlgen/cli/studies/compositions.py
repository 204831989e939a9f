"""The studies of ``mlgen compose``. Each is a function from the settings to its images."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from mlgen.cli.build import build_input, build_source
from mlgen.cli.schema import ComposeConfig
from mlgen.compositions.primitives.sources import OwnPoints, Primitives
from mlgen.core.errors import InputError
from mlgen.core.images.patches import as_patches
from mlgen.data.letters import render_letters
from mlgen.data.patch_files import checked_size
from mlgen.data.stacks import read_labels
from mlgen.experiments.libraries import Animals, Digits, Letters, LibraryStudy


def _letters(config: ComposeConfig, _: Primitives) -> Letters:
    if config.data.path is not None:
        raise InputError("experiment=letters draws its own images; leave it or data.path out")
    height, width = checked_size(config.data.size) or (64, 64)
    if height != width:
        raise InputError("experiment=letters draws square images; give data.size equal sides")
    images = as_patches(render_letters(config.study.font, height))
    return Letters(images, config.study.font, config.seed)


def _digits(config: ComposeConfig, _: Primitives) -> Digits:
    images = build_source(config.data).read_all()
    labels = read_labels(images.source, len(images))
    _check_classes(labels, Digits.least, images.source)
    return Digits(images, labels)


def _animals(config: ComposeConfig, primitives: Primitives) -> LibraryStudy:
    data = config.data
    if (data.root is None) == (data.path is None):
        raise InputError(
            f"experiment={config.study.name} needs data.root, a folder of cat heads, or of "
            "classes of which one is named like CatHead"
        )
    everyone = build_source(
        replace(data, path=data.root or data.path), primitives.channels
    ).read_all()
    labels = np.array([name.partition("/")[0] if "/" in name else "" for name in everyone.names])
    if len(set(labels)) == 1:
        return LibraryStudy(everyone)
    cats = torch.tensor([label.lower() in ("cat", "cats", "cathead") for label in labels])
    cats |= config.study.name == "animals"
    if not cats.any():
        raise InputError(f"{everyone.source} has no folder CatHead, cat or cats; rename the cats'")
    if len(everyone.groups) > 1:
        raise InputError("the animals differ in size, so HOG cannot compare them; give data.size")
    _check_classes(labels, Animals.least, everyone.source)
    return Animals(everyone.select(cats), everyone, labels)


def _check_classes(labels: np.ndarray, least: int, source: Path) -> None:
    counts = Counter(labels.tolist())
    label, count = counts.most_common()[-1]
    if len(counts) < 2 or count < least:
        raise InputError(
            f"{source} has {count} images in class {label!r}; the study needs two or more classes "
            f"of at least {least} each"
        )


STUDIES = {"animals": _animals, "cats": _animals, "digits": _digits, "letters": _letters}


def library_study(config: ComposeConfig, primitives: Primitives) -> LibraryStudy:
    name, data = config.study.name, config.data
    if data.root is not None and STUDIES.get(name or "") is not _animals:
        raise InputError(
            "only experiment=cats and animals take data.root; name your images with data.path"
        )
    if name is None:
        if data.path is None:
            raise InputError("data.path is not set; name your images, or try experiment=letters")
        return LibraryStudy(build_input(data, primitives).read_all())
    if name not in STUDIES:
        raise InputError(f"study.name={name}: choose a study with experiment=")
    if isinstance(primitives, OwnPoints):
        raise InputError(f"experiment={name} works on images; use primitives=gradient or gabor")
    return STUDIES[name](config, primitives)
