"""Library objects from their settings."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

from mlgen.checkpoints.models import load
from mlgen.cli.plug_ins import build_front_end, own_front_end
from mlgen.cli.schema import (
    TARGET,
    BoxedDataConfig,
    CommandConfig,
    ComposeConfig,
    DataConfig,
    FindingConfig,
    TrainConfig,
)
from mlgen.compositions.library import CompositionLibrary
from mlgen.compositions.primitives.sources import OwnPoints, Primitives
from mlgen.core.boxes import Boxes
from mlgen.core.devices import resolve_device
from mlgen.core.errors import InputError
from mlgen.core.images.patches import Patches
from mlgen.data.boxes.reading import boxes_beside, read_boxes
from mlgen.data.folders import ImageFolder
from mlgen.data.point_files import PointSource
from mlgen.data.sources import ImageSource, Source
from mlgen.templates.front_ends.extractor import Extractor
from mlgen.templates.front_ends.resizing import Downsample
from mlgen.templates.models.clusters import MOST_PIXELS, Clusters
from mlgen.templates.models.detector import Detector
from mlgen.templates.models.finding import FALSE_ALARMS
from mlgen.templates.models.mixture import TemplateMixture
from mlgen.templates.models.principal import PrincipalTemplates
from mlgen.templates.models.template_model import TemplateModel
from mlgen.templates.poses.table import Poses
from mlgen.templates.poses.warps import default_template_size
from mlgen.templates.scanning.scan import Scan
from mlgen.templates.scanning.scanner import Scanner

Kind = TypeVar("Kind")


def build_source(data: DataConfig, channels: int | None = 1, whole: bool = False) -> ImageSource:
    if data.path is None:
        raise InputError("data.path is not set; name an image, a folder of images, or a stack")
    source = ImageSource(data.path, data.size, data.key, whole, channels)
    if source.folder and (names := source.folder.passed_over):
        print(f"Files passed over as not images: {len(names)}, such as {names[0]!r}.")
    return source


def build_boxes(data: BoxedDataConfig) -> Boxes | None:
    """Those that the user named, or else any that lie with the images."""
    if data.path is None:
        return None
    return read_boxes(data.boxes, data.path) if data.boxes else boxes_beside(data.path)


def load_finder(config: FindingConfig) -> TemplateMixture:
    """On its device."""
    model = load_checkpoint(config.checkpoint, config, TemplateMixture)
    return model.to(resolve_device(config.device))


def build_thresholds(
    model: TemplateMixture, config: FindingConfig, top_k: int | None = None
) -> list[float]:
    """Photographs of the user's own are there to count false alarms on, so they imply a rate."""
    rate = config.false_alarms
    if config.background.path is not None:
        model.calibrate_(ImageFolder(config.background.path))
        rate = FALSE_ALARMS if rate is None and config.threshold is None else rate
    return model.thresholds(rate, config.threshold, top_k, Scan(**vars(config.scan)))


def build_scanner(
    model: TemplateMixture, config: FindingConfig, top_k: int | None = None
) -> Scanner:
    overrides = config.false_alarms, config.threshold, top_k, config.background.path
    (scanner := model.scanner()).least_correlation = model.least_correlation(*overrides)
    return scanner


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
    held = "templates" if kind is CompositionLibrary else "a PCA model, which has no poses"
    raise InputError(f"{path} holds {held}; use mlgen score")


def build_model(config: TrainConfig, patches: Patches, count: int) -> TemplateModel:
    if (build := BUILDERS.get(config.model.name)) is None:
        raise InputError(f"model.name={config.model.name}: choose a model with model=")
    if config.model.rank not in (1, None) and build not in (_mixture, _clusters):
        raise InputError("model.rank is for model=correlation and model=clusters; leave it out")
    shared = {"channels": patches.groups[0].channels, "one_sided": config.model.one_sided}
    front_end = build_front_end(config.front_end, shared["channels"], config.seed)
    model = build(config, patches, n_templates=count, front_end=front_end, **shared)
    # For ``score`` to resize in the same way. An experiment's patches were cut to size instead.
    resized = (config.study.name is None or config.data.path) and not config.model.resolution
    model.metadata["data_size"] = config.data.size if resized else None
    return model


def _mixture(config: TrainConfig, patches: Patches, **shared: Any) -> TemplateModel:
    model, poses = config.model, Poses(**vars(config.poses))
    resize = None if model.resolution is None else Downsample(model.resolution)
    is_whole = poses.circle and not (model.size or resize) and len(patches.groups) == 1
    if is_whole and (zoom := MOST_PIXELS / min(patches.smallest)) < 1:
        resize = Downsample([round(zoom * side) for side in patches.smallest])
    extractor = Extractor.probed(shared["front_end"], resize, shared["channels"])
    cells = extractor.cells(patches.smallest)
    size = default_template_size(cells, poses) if model.size is None else model.size
    own: Any = {"variance": model.variance, "rank": 1 if model.rank is None else model.rank}
    return TemplateMixture(size=size, poses=poses, resize=resize, **own, **shared)


def _clusters(config: TrainConfig, patches: Patches, **shared: Any) -> TemplateModel:
    model, front_end = config.model, config.front_end
    if model.size or model.resolution or model.variance or not model.one_sided:
        raise InputError(
            "model=clusters chooses its own size, and has no model.resolution, model.variance or "
            "model.one_sided; leave them out"
        )
    is_named = front_end["name"] in ("pixels", "gradients") and not front_end[TARGET]
    own = front_end["name"] if is_named else shared["front_end"]
    poses = Poses(**vars(config.poses))
    return Clusters.for_patches(patches, shared["n_templates"], poses, own, model.rank)


def build_detector(config: TrainConfig) -> Detector:
    """One that the fit gives its shape."""
    count, channels = config.model.n_templates, None if config.data.colour else 1
    is_default = config.front_end["name"] == "gradients" and not config.front_end[TARGET]
    front_end = (
        None if is_default else build_front_end(config.front_end, channels or 3, config.seed)
    )
    _check_detector(config, front_end is None and not is_default)
    if config.data.validation is not None or not config.model.one_sided or config.study.name:
        raise InputError(
            "model=detector validates itself, is one-sided and has no experiment; leave those "
            "settings out, or add fit.schedule=exact for plain EM"
        )
    own = {} if count == "auto" else {"n_templates": count}
    return Detector(**own, channels=channels or (3 if front_end else None), front_end=front_end)  # type: ignore[arg-type]


def _check_detector(config: TrainConfig, has_none: bool) -> None:
    model, poses = config.model, Poses(**vars(config.poses) | {"shifts": False})
    on_pixels = has_none and config.front_end["name"]
    if poses != Poses() or model.resolution or model.variance or on_pixels or model.rank != 1:
        raise InputError(
            "model=detector has its own shifts, and no model.resolution, model.variance, "
            "model.rank or "
            "front_end=pixels; leave them and poses out. mlgen detect searches over poses"
        )


def _detector(config: TrainConfig, patches: Patches, **shared: Any) -> TemplateModel:
    _check_detector(config, shared["front_end"] is None)
    return Detector(size=config.model.size or patches.sizes().median(0).values.tolist(), **shared)


def _principal(config: TrainConfig, patches: Patches, **shared: Any) -> TemplateModel:
    model, poses, front_end = config.model, Poses(**vars(config.poses)), shared.pop("front_end")
    if poses != Poses() or model.resolution or model.variance or front_end is not None:
        raise InputError("model=pca takes no poses, front_end, model.resolution or model.variance")
    return PrincipalTemplates(size=model.size or patches.smallest, **shared)


BUILDERS = {
    "correlation": _mixture,
    "clusters": _clusters,
    "detector": _detector,
    "pca": _principal,
}


def build_options(
    kind: Callable[..., Kind], node: Any, config: TrainConfig | ComposeConfig, **more: Any
) -> Kind:
    """``FitOptions`` or ``LearnOptions``."""
    own = {key: value for key, value in vars(node).items() if key != "save_seconds"}
    return kind(seed=config.seed, device=resolve_device(config.device), **own, **more)
