"""``mlgen compose``"""

from collections import Counter
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import torch
from omegaconf import DictConfig

from mlgen.checkpoints.models import PRIMITIVES, save
from mlgen.cli.build import build_files, build_input, load_library, load_templates
from mlgen.cli.runs.composing import PICTURES, Composing
from mlgen.cli.runs.run import Run
from mlgen.cli.runs.state import STATE
from mlgen.cli.schema import ComposeConfig, PrimitivesConfig
from mlgen.cli.settings import to_object
from mlgen.compositions.learning.search import LearnOptions
from mlgen.compositions.primitives.sources import Primitives
from mlgen.core.devices import resolve_device
from mlgen.core.errors import InputError
from mlgen.core.images.patches import as_patches
from mlgen.data.letters import render_letters
from mlgen.data.patch_files import checked_size, fingerprint
from mlgen.data.stacks import read_labels
from mlgen.detected import TemplateDetections
from mlgen.experiments.libraries import (
    FOLDS,
    LABELS_A_CLASS,
    Animals,
    Digits,
    Letters,
    LibraryStudy,
)


def run(hydra_config: DictConfig) -> None:
    this = Run("compose", hydra_config, ComposeConfig, ("library.pt", *PICTURES))
    if this.already_finished:
        return
    config = to_object(this.settings, ComposeConfig)
    learn = {key: value for key, value in vars(config.learn).items() if key != "save_seconds"}
    options = LearnOptions(seed=config.seed, device=resolve_device(config.device), **learn)
    earlier = load_library(str(this.source / STATE)) if this.source else None
    primitives = earlier.primitives if earlier else _primitives(config.primitives)
    study = _study(config, primitives)
    state = this.state({"data": fingerprint(study.images)})
    composing = Composing(study.images, primitives, options, state, earlier)

    with this.open(len(composing.learner.steps)) as board:
        metrics = composing.run(this.folder, board, config.learn.save_seconds)
        save(composing.library, this.folder / "library.pt")
        composing.draw(this.folder, board)
        this.publish(study.examine(composing.library.to(options.device)), metrics, board)


def _primitives(config: PrimitivesConfig) -> Primitives:
    if (kind := PRIMITIVES.get(config.name)) is None:
        raise InputError(f"primitives.name={config.name}: choose a source with primitives=")
    given = {key: v for key, v in vars(config).items() if key != "name" and v is not None}
    if kind is TemplateDetections:
        if config.checkpoint is None:
            raise InputError("primitives=templates needs primitives.checkpoint; name a model.pt")
        given["model"] = load_templates(given.pop("checkpoint"))
    if foreign := sorted(given.keys() - {field.name for field in fields(kind)}):
        raise InputError(f"primitives={config.name} has no primitives.{foreign[0]}; leave it out")
    return kind(**given)


def _study(config: ComposeConfig, primitives: Primitives) -> LibraryStudy:
    name, data = config.study.name, config.data
    if data.root is not None and name != "cats":
        raise InputError("only experiment=cats takes data.root; name your images with data.path")
    if name is None and data.path is None:
        raise InputError("data.path is not set; name your images, or try experiment=letters")
    if name is not None and primitives.name == "points":
        raise InputError(f"experiment={name} works on images; use primitives=gradient or gabor")
    match name:
        case None:
            return LibraryStudy(build_input(data, primitives).read_all())
        case "letters":
            return _letters(config)
        case "digits":
            return _digits(config)
        case "cats":
            return _cats(config)
    raise InputError(f"study.name={name}: choose a study with experiment=")


def _letters(config: ComposeConfig) -> Letters:
    if config.data.path is not None:
        raise InputError("experiment=letters draws its own images; leave it or data.path out")
    height, width = checked_size(config.data.size) or (64, 64)
    if height != width:
        raise InputError("experiment=letters draws square images; give data.size equal sides")
    images = as_patches(render_letters(config.study.font, height))
    return Letters(images, config.study.font, config.seed)


def _digits(config: ComposeConfig) -> Digits:
    images = build_files(config.data)
    labels = read_labels(images.source, len(images))
    _check_classes(labels, max(LABELS_A_CLASS) + 1, images.source)
    return Digits(images, labels)


def _cats(config: ComposeConfig) -> LibraryStudy:
    data = config.data
    if (data.root is None) == (data.path is None):
        raise InputError(
            "experiment=cats needs data.root, a folder of cat heads, or of animal classes of "
            "which one is named like CatHead"
        )
    everyone = build_files(replace(data, path=data.root or data.path))
    labels = np.array([name.partition("/")[0] if "/" in name else "" for name in everyone.names])
    if len(set(labels)) == 1:
        return LibraryStudy(everyone)
    cats = torch.tensor([label.lower() in ("cat", "cats", "cathead") for label in labels])
    if not cats.any():
        raise InputError(f"{everyone.source} has no folder CatHead, cat or cats; rename the cats'")
    if len(everyone.groups) > 1:
        raise InputError("the animals differ in size, so HOG cannot compare them; give data.size")
    _check_classes(labels, FOLDS, everyone.source)
    return Animals(everyone.select(cats), everyone, labels)


def _check_classes(labels: np.ndarray, least: int, source: Path) -> None:
    counts = Counter(labels.tolist())
    label, count = counts.most_common()[-1]
    if len(counts) < 2 or count < least:
        raise InputError(
            f"{source} has {count} images in class {label!r}; the study needs two or more classes "
            f"of at least {least} each"
        )
