"""``mlgen train``"""

from omegaconf import DictConfig

from mlgen.checkpoints import save
from mlgen.cli.build import build_backgrounds, build_model, build_options, load_templates
from mlgen.cli.runs import Run
from mlgen.cli.schema import TrainConfig
from mlgen.cli.settings import to_object
from mlgen.cli.studies import background_photographs, build_study
from mlgen.data.folders import ImageFolder
from mlgen.data.patch_files import fingerprint
from mlgen.devices import resolve_device
from mlgen.errors import InputError
from mlgen.experiments.state import STATE
from mlgen.experiments.study import Fitted, Study
from mlgen.experiments.training import MixtureTraining, PrincipalTraining
from mlgen.reporting.figures import image_grid, save_picture
from mlgen.templates.backgrounds import Background
from mlgen.templates.model import TemplateMixture
from mlgen.templates.principal import PrincipalTemplates
from mlgen.templates.selection import choose_n_templates


def run(hydra_config: DictConfig) -> None:
    this = Run("train", hydra_config, TrainConfig, ("model.pt", "templates.png"))
    if this.already_finished:
        return
    study, fitted, training = _prepare(this)
    with this.open(training.step) as board:
        metrics = training.run(this.folder, board)
        save(fitted.model, this.folder / "model.pt")
        save_picture(image_grid(fitted.model.pictures), this.folder / "templates.png")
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
    background = backgrounds[config.background.name]
    model = build_model(config, study.patches, _n_templates(this, config, study, background))
    fitted = Fitted(model, options, background, backgrounds)
    if isinstance(model, PrincipalTemplates):
        return study, fitted, PrincipalTraining(fitted, study.patches, state)
    return study, fitted, MixtureTraining(fitted, study.patches, state, config.fit.save_seconds)


def _n_templates(this: Run, config: TrainConfig, study: Study, background: Background) -> int:
    if isinstance(count := config.model.n_templates, int):
        return count
    if count != "auto":
        raise InputError(f"model.n_templates={count}: give a whole number, or auto")
    if this.source is not None:
        return len(load_templates(str(this.source / STATE)).templates)
    model = build_model(config, study.patches, 1)
    if not isinstance(model, TemplateMixture):
        raise InputError("model.n_templates=auto needs a mixture; give model=pca a number")
    choice = choose_n_templates(model, study.patches, background, build_options(config))
    tried = ", ".join(f"{n}: {value:.2f}" for n, value in choice.log_ratios.items())
    print(f"Held-out log ratio by number of templates: {tried}. Taking {choice.n_templates}.")
    return choice.n_templates
