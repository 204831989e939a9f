"""Library objects from their settings."""

from dataclasses import replace

from mlgen.checkpoints.models import Model, load
from mlgen.cli.schema import BackgroundConfig, DataConfig, PosesConfig, TrainConfig
from mlgen.compositions.library import CompositionLibrary
from mlgen.compositions.primitives.sources import OwnPoints, Primitives
from mlgen.core.errors import InputError
from mlgen.core.images.patches import Patches
from mlgen.core.memory import Memory
from mlgen.data.patch_files import PatchFiles
from mlgen.data.point_files import PointSource
from mlgen.data.sources import ImageSource, Source
from mlgen.templates.backgrounds.interface import GRF, IID, Background, Clutter, Natural
from mlgen.templates.backgrounds.photographs import Photographs
from mlgen.templates.fitting.options import FitOptions
from mlgen.templates.front_ends.extractor import Downsample, FrontEnd
from mlgen.templates.models.detector import Detector
from mlgen.templates.models.mixture import TemplateMixture
from mlgen.templates.models.principal import PrincipalTemplates
from mlgen.templates.models.template_model import TemplateModel
from mlgen.templates.poses.table import Poses
from mlgen.templates.poses.warps import default_template_size


def build_source(data: DataConfig, whole: bool = False) -> ImageSource:
    if data.path is None:
        raise InputError("data.path is not set; name an image, a folder of images, or a stack")
    source = ImageSource(data.path, data.size, data.key, whole)
    if names := source.passed_over:
        print(f"Files passed over as not images: {len(names)}, such as {names[0]!r}.")
    return source


def build_files(data: DataConfig) -> PatchFiles:
    return build_source(data).read_all()


def build_input(data: DataConfig, primitives: Primitives) -> Source:
    """What a library over ``primitives`` takes: images, or tables of points."""
    if not isinstance(primitives, OwnPoints):
        return build_source(data, whole=True)
    if data.path is None or data.size is not None or data.key is not None:
        raise InputError("points need data.path, an .npz of tables, and no data.size or data.key")
    return PointSource(data.path)


def load_checkpoint(path: str | None) -> Model:
    if path is None:
        raise InputError("checkpoint is not set; name the model.pt or library.pt of a run")
    return load(path)


def load_templates(path: str | None) -> TemplateModel:
    if not isinstance(model := load_checkpoint(path), TemplateModel):
        raise InputError(f"{path} holds a library of compositions; use mlgen parse")
    return model


def load_library(path: str | None) -> CompositionLibrary:
    if not isinstance(model := load_checkpoint(path), CompositionLibrary):
        raise InputError(f"{path} holds templates; use mlgen score")
    return model


def build_model(config: TrainConfig, patches: Patches, count: int) -> TemplateModel:
    builders = {"correlation": _build_mixture, "detector": _build_detector, "pca": _build_principal}
    if config.model.name not in builders:
        raise InputError(f"model.name={config.model.name}: choose a model with model=")
    model = builders[config.model.name](config, patches, count)
    # For ``score`` to resize in the same way. An experiment's patches were cut to size instead.
    resized = config.study.name is None or config.data.path is not None
    model.metadata["data_size"] = (
        config.data.size if resized and not config.model.resolution else None
    )
    return model


def _build_mixture(config: TrainConfig, patches: Patches, count: int) -> TemplateModel:
    model, poses = config.model, Poses(**vars(config.poses))
    front_end = FrontEnd() if model.resolution is None else Downsample(tuple(model.resolution))
    seen = front_end.output_size(patches.smallest)
    size = default_template_size(seen, poses) if model.size is None else model.size
    return TemplateMixture(count, size, poses, 1, front_end, model.variance, model.one_sided)


def _build_detector(config: TrainConfig, patches: Patches, count: int) -> TemplateModel:
    model = config.model
    if replace(config.poses, shifts=False) != PosesConfig() or model.resolution or model.variance:
        raise InputError(
            "model=detector has its own shifts, and no model.resolution or model.variance; leave "
            "them and poses out. mlgen detect searches over scales and rotations"
        )
    if config.study.name is not None:
        raise InputError(
            f"experiment={config.study.name} studies the paper's model; leave it or model= out"
        )
    size = model.size or patches.sizes().median(0).values.tolist()
    return Detector(count, size, model.one_sided)


def _build_principal(config: TrainConfig, patches: Patches, count: int) -> TemplateModel:
    model = config.model
    if config.poses != PosesConfig() or model.resolution or model.variance:
        raise InputError(
            "model=pca has no poses, model.resolution or model.variance; leave them out"
        )
    if config.study.name not in (None, "pca"):
        raise InputError(f"experiment={config.study.name} needs a mixture; use model=correlation")
    return PrincipalTemplates(count, model.size or patches.smallest, 1, model.one_sided)


def build_backgrounds(
    config: BackgroundConfig, photographs: Photographs | None
) -> dict[str, Background]:
    """Every kind, by name. None does any work until it is drawn from."""
    natural = Natural(photographs, config.fraction, config.eta)
    kinds: dict[str, Background] = {
        kind.name: kind for kind in (IID(), GRF(config.bandwidth), natural, Clutter(photographs))
    }
    if config.name not in kinds:
        raise InputError(f"background.name={config.name}: choose a background with background=")
    return kinds


def build_options(config: TrainConfig) -> FitOptions:
    fit = config.fit
    return FitOptions(
        config.seed,
        fit.max_iter,
        fit.tol,
        fit.n_init,
        fit.schedule,
        config.device,
        fit.chunk_size,
        shrinkage=fit.shrinkage,
        memory=Memory(**vars(config.memory)),
        kernel=fit.kernel,
        batch_size=fit.batch_size,
    )
