"""Library objects from their settings."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

from mlgen.checkpoints.models import load
from mlgen.cli.plug_ins import build_front_end, own_front_end
from mlgen.cli.schema import CommandConfig, ComposeConfig, DataConfig, TrainConfig
from mlgen.compositions.library import CompositionLibrary
from mlgen.compositions.primitives.sources import OwnPoints, Primitives
from mlgen.core.devices import resolve_device
from mlgen.core.errors import InputError
from mlgen.core.images.patches import Patches
from mlgen.data.point_files import PointSource
from mlgen.data.sources import ImageSource, Source
from mlgen.templates.front_ends.extractor import Extractor
from mlgen.templates.front_ends.resizing import Downsample
from mlgen.templates.models.detector import Detector
from mlgen.templates.models.mixture import TemplateMixture
from mlgen.templates.models.principal import PrincipalTemplates
from mlgen.templates.models.template_model import TemplateModel
from mlgen.templates.poses.table import Poses
from mlgen.templates.poses.warps import default_template_size

Kind = TypeVar("Kind")


def build_source(data: DataConfig, channels: int | None = 1, whole: bool = False) -> ImageSource:
    if data.path is None:
        raise InputError("data.path is not set; name an image, a folder of images, or a stack")
    source = ImageSource(data.path, data.size, data.key, whole, channels)
    if source.folder and (names := source.folder.passed_over):
        print(f"Files passed over as not images: {len(names)}, such as {names[0]!r}.")
    return source


def build_input(data: DataConfig, primitives: Primitives) -> Source:
    """What a library over ``primitives`` takes: images, or tables of points."""
    if not isinstance(primitives, OwnPoints):
        return build_source(data, primitives.channels, whole=True)
    if data.path is None or data.size is not None or data.key is not None:
        raise InputError("points need data.path, an .npz of tables, and no data.size or data.key")
    return PointSource(data.path)


def load_checkpoint(
    path: str | Path | None, config: CommandConfig, kind: Callable[..., Kind]
) -> Kind:
    """A model of this ``kind``, on the CPU."""
    if path is None:
        raise InputError("checkpoint is not set; name the model.pt or library.pt of a run")
    if isinstance(model := load(path, own_front_end(config.front_end)), cast(type, kind)):
        return cast(Kind, model)
    if isinstance(model, CompositionLibrary):
        raise InputError(f"{path} holds a library of compositions; use mlgen parse")
    held = "templates" if kind is CompositionLibrary else "a PCA model, which cannot scan"
    raise InputError(f"{path} holds {held}; use mlgen score")


def build_model(config: TrainConfig, patches: Patches, count: int) -> TemplateModel:
    builders = {"correlation": _build_mixture, "detector": _build_detector, "pca": _build_principal}
    if config.model.name not in builders:
        raise InputError(f"model.name={config.model.name}: choose a model with model=")
    channels = patches.groups[0].channels
    front_end = build_front_end(config.front_end, channels, config.seed)
    model = builders[config.model.name](config, patches, count, channels, front_end)
    # For ``score`` to resize in the same way. An experiment's patches were cut to size instead.
    resized = config.study.name is None or config.data.path is not None
    model.metadata["data_size"] = (
        config.data.size if resized and not config.model.resolution else None
    )
    return model


def _build_mixture(
    config: TrainConfig, patches: Patches, count: int, channels: int, front_end: Any
) -> TemplateModel:
    model, poses = config.model, Poses(**vars(config.poses))
    resize = None if model.resolution is None else Downsample(model.resolution)
    cells = Extractor.probed(front_end, resize, channels).cells(patches.smallest)
    size = default_template_size(cells, poses) if model.size is None else model.size
    return TemplateMixture(
        count, size, poses, channels, front_end, model.variance, model.one_sided, resize
    )


def _build_detector(
    config: TrainConfig, patches: Patches, count: int, channels: int, front_end: Any
) -> TemplateModel:
    model, poses = config.model, Poses(**vars(config.poses) | {"shifts": False})
    if (
        poses != Poses()
        or model.resolution
        or model.variance
        or (front_end is None and config.front_end["name"])
    ):
        raise InputError(
            "model=detector has its own shifts, and no model.resolution, model.variance or "
            "front_end=pixels; leave them and poses out. mlgen detect searches over poses"
        )
    size = model.size or patches.sizes().median(0).values.tolist()
    return Detector(count, size, model.one_sided, channels, front_end)


def _build_principal(
    config: TrainConfig, patches: Patches, count: int, channels: int, front_end: Any
) -> TemplateModel:
    model, poses = config.model, Poses(**vars(config.poses))
    if poses != Poses() or model.resolution or model.variance or front_end is not None:
        raise InputError(
            "model=pca has no poses, front_end, model.resolution or model.variance; leave them out"
        )
    return PrincipalTemplates(count, model.size or patches.smallest, channels, model.one_sided)


def build_options(
    kind: Callable[..., Kind], node: Any, config: TrainConfig | ComposeConfig, **more: Any
) -> Kind:
    """``FitOptions`` or ``LearnOptions``."""
    own = {key: value for key, value in vars(node).items() if key != "save_seconds"}
    return kind(seed=config.seed, device=resolve_device(config.device), **own, **more)
