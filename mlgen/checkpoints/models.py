"""The checkpoint format, which docs/checkpoints.md describes."""

import copy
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
from mlgen.compositions.library import CompositionLibrary
from mlgen.compositions.primitives.sources import GaborEdges, GradientEdgels, OwnPoints
from mlgen.core.configured import SETTINGS_KEY
from mlgen.core.errors import InputError, first_line
from mlgen.core.files import PathLike, write_atomically
from mlgen.core.guest import as_guest
from mlgen.detected import TemplateDetections
from mlgen.templates.backgrounds.interface import GRF, IID, Recorded
from mlgen.templates.models.detector import Detector
from mlgen.templates.models.mixture import FRONT_ENDS, TemplateMixture
from mlgen.templates.models.principal import PrincipalTemplates
from mlgen.templates.models.template_model import TemplateModel

FORMAT = "mlgen"
VERSION = 2
Model = TemplateModel | CompositionLibrary
KINDS: dict[str, type[Model]] = {
    "composition_library": CompositionLibrary,
    "detector": Detector,
    "template_mixture": TemplateMixture,
    "principal_templates": PrincipalTemplates,
}
PRIMITIVES: dict[str, Any] = {
    kind.name: kind for kind in (GradientEdgels, GaborEdges, OwnPoints, TemplateDetections)
}
BACKGROUNDS = {kind.name: kind for kind in (IID, GRF, Recorded)}


def save(model: Model, path: PathLike) -> None:
    """Write a model to ``path`` atomically. Templates are first put back on the sphere."""
    write(describe(model), path)


@as_guest
def load(path: PathLike) -> Model:
    """The model in a checkpoint file or a run's folder, on the CPU. No code in it is run."""
    path = Path(path).expanduser()
    if path.is_dir():
        path /= "library.pt" if (path / "library.pt").exists() else "model.pt"
    checkpoint = read(path)
    if checkpoint.get("kind") not in KINDS:
        raise InputError(f"{path} holds a kind of model that this mlgen lacks; upgrade mlgen")
    with _damage_reported(path):
        return _restore(checkpoint)


@contextmanager
def _damage_reported(path: Path) -> Iterator[None]:
    try:
        yield
    except (LookupError, StopIteration, TypeError, RuntimeError, ValueError) as error:
        raise InputError(
            f"{path} is damaged ({first_line(error)}); use another copy, or train again"
        ) from error


def _restore(checkpoint: dict[str, Any]) -> Model:
    kind, config = KINDS[checkpoint["kind"]], checkpoint["config"]
    model: Model
    with torch.random.fork_rng(devices=[]):
        if issubclass(kind, CompositionLibrary):
            settings = dict(checkpoint["primitives"])
            settings |= {"model": _restore(settings["model"])} if "model" in settings else {}
            model = kind.from_config(config, PRIMITIVES[settings.pop("name")](**settings))
        else:
            model, background = kind.from_config(config), dict(checkpoint["background"])
            model.background = BACKGROUNDS[background.pop("name")](**background)
    tensors = {name: v for name, v in checkpoint["state_dict"].items() if name != SETTINGS_KEY}
    model.to(next(iter(tensors.values())).dtype)
    model.load_state_dict(tensors)
    model.metadata = checkpoint["metadata"]
    _check_finite(model)
    return model


@as_guest
def describe(model: Model) -> dict[str, Any]:
    """A model as the contents of a checkpoint."""
    kind = next((name for name, kind in KINDS.items() if type(model) is kind), None)
    if kind is None:
        raise InputError(
            f"cannot save a {type(model).__name__}, as a checkpoint holds no code; "
            "pass the mlgen model inside it, or save its state_dict with torch.save"
        )
    if isinstance(model, TemplateMixture) and type(model.front_end) not in FRONT_ENDS.values():
        raise InputError(
            f"cannot save the front end {type(model.front_end).__name__}, as a checkpoint holds "
            "no code; save the model's state_dict with torch.save"
        )
    _check_finite(model)
    extra: dict[str, Any] = {}
    if isinstance(model, TemplateModel):
        if type(model.background) not in BACKGROUNDS.values():
            raise InputError(
                "model.background must be IID, GRF or Recorded to be saved; fit sets it"
            )
        extra["background"] = {"name": model.background.name, **vars(model.background)}
        model.project_()
    elif type(model.primitives) not in PRIMITIVES.values():
        raise InputError("only mlgen's own primitives can be saved; pass yours as OwnPoints")
    else:
        extra["primitives"] = {"name": model.primitives.name, **vars(model.primitives)}
        if isinstance(model.primitives, TemplateDetections):
            # A copy, as projecting anew at each save would move the templates by a rounding error.
            extra["primitives"]["model"] = describe(copy.deepcopy(model.primitives.model))
    state = model.state_dict()
    return {
        "format": FORMAT,
        "version": VERSION,
        "kind": kind,
        "config": model.get_config(),
        "state_dict": {name: value.to("cpu", copy=True) for name, value in state.items()},
        "metadata": model.metadata,
        **extra,
    }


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
    with _damage_reported(path):
        for version in range(checkpoint["version"], VERSION):
            MIGRATIONS[version](checkpoint)
    return checkpoint


def _check_finite(model: Model) -> None:
    for name, value in model.state_dict().items():
        if not value.isfinite().all():
            raise InputError(f"model.{name} holds NaN or infinity; such a model is of no use")
