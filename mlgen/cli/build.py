"""Library objects from their settings."""

from mlgen.cli.schema import BackgroundConfig, DataConfig, TrainConfig
from mlgen.data.folders import ImageFolder
from mlgen.data.patch_files import PatchFiles, read_patches
from mlgen.errors import InputError
from mlgen.patches import Patches
from mlgen.templates.backgrounds import GRF, IID, Background, Clutter, Natural
from mlgen.templates.em import FitOptions
from mlgen.templates.model import TemplateMixture
from mlgen.templates.poses import Poses
from mlgen.templates.warps import default_template_size


def build_files(data: DataConfig) -> PatchFiles:
    if data.path is None:
        raise InputError("data.path is not set; name a folder of images, or a .npy, .npz or .pt")
    files = read_patches(data.path, data.size, data.key)
    if files.passed_over:
        count, example = len(files.passed_over), files.passed_over[0]
        print(f"Files passed over as not images: {count}, such as {example!r}.")
    return files


def build_model(config: TrainConfig, patches: Patches) -> TemplateMixture:
    if config.model.name != "correlation":
        raise InputError(f"model.name={config.model.name}: choose a model with model=")
    poses = Poses(**vars(config.poses))
    given = config.model.size
    size = default_template_size(patches.smallest, poses) if given is None else given
    model = TemplateMixture(config.model.n_templates, size, poses)
    model.metadata["data_size"] = config.data.size
    return model


def build_background(config: BackgroundConfig) -> Background:
    photographs = None if config.path is None else ImageFolder(config.path)
    match config.name:
        case IID.name:
            return IID()
        case GRF.name:
            return GRF(config.bandwidth)
        case Natural.name:
            return Natural(photographs, config.fraction, config.eta)
        case Clutter.name:
            return Clutter(photographs)
    raise InputError(f"background.name={config.name}: choose a background with background=")


def build_options(config: TrainConfig) -> FitOptions:
    fit = config.fit
    return FitOptions(
        config.seed, fit.max_iter, fit.tol, fit.n_init, fit.schedule, config.device, fit.chunk_size
    )
