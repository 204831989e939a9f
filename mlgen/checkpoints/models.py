"""A model as the contents of a checkpoint, and back."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import nn

from mlgen.checkpoints.files import FORMAT, VERSION, FrontEndError, damage_reported, read, write
from mlgen.compositions.library import PRIMITIVES_KEY, CompositionLibrary
from mlgen.compositions.primitives.sources import GaborEdges, GradientEdgels, OwnPoints
from mlgen.core.configured import SETTINGS_KEY
from mlgen.core.errors import InputError
from mlgen.core.files import PathLike
from mlgen.core.guest import as_guest
from mlgen.meeting.detections import TemplateDetections
from mlgen.meeting.features import FeatureParts
from mlgen.templates.backgrounds.simple import GRF, IID, Recorded
from mlgen.templates.front_ends.extractor import Extractor
from mlgen.templates.models.clusters import Clusters
from mlgen.templates.models.detector import Detector
from mlgen.templates.models.mixture import TemplateMixture
from mlgen.templates.models.principal import PrincipalTemplates
from mlgen.templates.models.stored import OWN
from mlgen.templates.models.template_model import TemplateModel

PROBED_CHANNELS = 16
Model = TemplateModel | CompositionLibrary
KINDS: dict[str, type[Model]] = {
    "composition_library": CompositionLibrary,
    "clusters": Clusters,
    "detector": Detector,
    "template_mixture": TemplateMixture,
    "principal_templates": PrincipalTemplates,
}
PRIMITIVES: Any = {
    k.name: k for k in (GradientEdgels, GaborEdges, OwnPoints, TemplateDetections, FeatureParts)
}
BACKGROUNDS = {kind.name: kind for kind in (IID, GRF, Recorded)}


def save(model: Model, path: PathLike) -> None:
    """Write a model to ``path`` atomically. Templates are first put back on the sphere."""
    write(describe(model), path)


@as_guest
def load(path: PathLike, front_end: nn.Module | None = None) -> Model:
    """The model in a checkpoint file or a run's folder, on the CPU. No code in it is run.

    Args:
        front_end: if the model has one of your own, a module like it. It gets the saved weights.
    """
    path = Path(path).expanduser()
    if path.is_dir():
        path /= "library.pt" if (path / "library.pt").exists() else "model.pt"
    checkpoint = read(path)
    if checkpoint.get("kind") not in KINDS:
        raise InputError(f"{path} holds a kind of model that this mlgen lacks; upgrade mlgen")
    with damage_reported(path):
        return _restore(checkpoint, front_end)


def _restore(checkpoint: dict[str, Any], front_end: nn.Module | None) -> Model:
    kind, config = KINDS[checkpoint["kind"]], checkpoint["config"]
    model: Model
    if "model" not in checkpoint.get("primitives", ()):
        _check_front_end(checkpoint, front_end)
    with torch.random.fork_rng(devices=[]):
        if issubclass(kind, CompositionLibrary):
            settings = dict(checkpoint["primitives"])
            if "model" in settings:
                settings["model"] = _restore(settings["model"], front_end)
            model = kind.from_config(config, PRIMITIVES[settings.pop("name")](**settings))
        else:
            model, background = kind.from_config(config, front_end), dict(checkpoint["background"])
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
    _check_finite(model)
    extra: dict[str, Any] = {}
    if isinstance(model, TemplateModel):
        if type(model.background) not in BACKGROUNDS.values():
            raise InputError("only an IID, GRF or Recorded model.background can be saved")
        extra["background"] = {"name": model.background.name, **vars(model.background)}
        if isinstance(model, TemplateMixture) and _own(model.get_config()):
            extra["probe"] = (
                Extractor.probed(model.front_end, None, model.channels)
                .probe()[:PROBED_CHANNELS]
                .float()
            )
        model.project_()
    elif type(model.primitives) not in PRIMITIVES.values():
        raise InputError("only mlgen's own primitives can be saved; pass yours as OwnPoints")
    else:
        extra["primitives"] = {"name": model.primitives.name, **vars(model.primitives)}
        if isinstance(model.primitives, TemplateDetections | FeatureParts):
            # A copy, as projecting anew at each save would move the templates by a rounding error.
            extra["primitives"]["model"] = describe(copy.deepcopy(model.primitives.model))
    state = (item for item in model.state_dict().items() if not item[0].startswith(PRIMITIVES_KEY))
    tensors = {name: value.to("cpu", copy=True) for name, value in state}
    header = {"format": FORMAT, "version": VERSION, "kind": kind, "config": model.get_config()}
    return header | {"state_dict": tensors, "metadata": model.metadata} | extra


def _own(config: dict[str, Any]) -> str | None:
    """The class of the front end, if it is the user's own."""
    saved = config.get("front_end")
    return saved["class"] if saved and saved["name"] == OWN else None


def _check_front_end(checkpoint: dict[str, Any], front_end: nn.Module | None) -> None:
    """With the saved weights, it must give the maps that the saved one gave."""
    config, state = checkpoint["config"], checkpoint["state_dict"]
    if (name := _own(config)) is None:
        if front_end is not None:
            raise FrontEndError("this checkpoint needs no `front_end`; leave it out")
        return
    if front_end is None:
        raise FrontEndError(
            f"this model has a front end of your own, {name}, and a checkpoint holds no code; "
            "give it again, with `load(front_end=...)`"
        )
    trial, prefix = copy.deepcopy(front_end), "front_end."
    try:
        own = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
        trial.load_state_dict(own)
        maps = Extractor.probed(trial, None, config["channels"]).probe()[:PROBED_CHANNELS]
        is_same = torch.dist(maps.float(), checkpoint["probe"]) <= 0.02 * checkpoint["probe"].norm()
    except RuntimeError:
        is_same = False
    if not is_same:
        raise FrontEndError(
            f"the `front_end` differs from the saved {name} in its shapes or in what it computes; "
            "give the one that the model was trained with"
        )


def _check_finite(model: Model) -> None:
    for name, value in model.state_dict().items():
        if not value.isfinite().all():
            raise InputError(f"model.{name} holds NaN or infinity; such a model is of no use")
