"""``mlgen train``"""

from omegaconf import DictConfig

from mlgen.checkpoints import save
from mlgen.cli.build import build_backgrounds, build_model, build_options
from mlgen.cli.runs import Run
from mlgen.cli.schema import TrainConfig
from mlgen.cli.settings import to_object
from mlgen.cli.studies import background_photographs, build_study
from mlgen.data.folders import ImageFolder
from mlgen.data.patch_files import fingerprint
from mlgen.devices import resolve_device
from mlgen.experiments.study import Fitted, Study
from mlgen.experiments.training import MixtureTraining, PrincipalTraining
from mlgen.reporting.figures import image_grid, save_picture
from mlgen.templates.principal import PrincipalTemplates


def run(hydra_config: DictConfig) -> None:
    this = Run("train", hydra_config, TrainConfig, ("model.pt", "templates.png"))
    if this.already_finished:
        return
    study, fitted, training = _prepare(this)
    with this.open(training.step) as board:
        metrics = training.run(this.folder, board)
        save(fitted.model, this.folder / "model.pt")
        save_picture(image_grid(fitted.model.templates), this.folder / "templates.png")
        this.publish(study.examine(fitted), metrics, board)


def _prepare(this: Run) -> tuple[Study, Fitted, MixtureTraining | PrincipalTraining]:
    """Read and check everything, so that bad input leaves no files behind."""
    config = to_object(this.settings, TrainConfig)
    options = build_options(config)
    resolve_device(options.device)
    photographs = background_photographs(config)
    backgrounds = build_backgrounds(config.background, photographs)
    study = build_study(config, photographs)
    of_background = photographs.fingerprint() if isinstance(photographs, ImageFolder) else ""
    state = this.state({"data": fingerprint(study.patches), "background": of_background})
    model = build_model(config, study.patches)
    fitted = Fitted(model, options, backgrounds[config.background.name], backgrounds)
    if isinstance(model, PrincipalTemplates):
        return study, fitted, PrincipalTraining(fitted, study.patches, state)
    return study, fitted, MixtureTraining(fitted, study.patches, state, config.fit.save_seconds)
