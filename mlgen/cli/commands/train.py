"""``mlgen train``"""

from dataclasses import replace
from typing import Any

from omegaconf import DictConfig

from mlgen.checkpoints.models import save
from mlgen.cli.build import build_backgrounds, build_model, build_options, load_templates
from mlgen.cli.launch import process_group
from mlgen.cli.runs.run import Run
from mlgen.cli.runs.state import STATE
from mlgen.cli.runs.training import MixtureTraining, PrincipalTraining
from mlgen.cli.schema import TrainConfig
from mlgen.cli.settings import Settings, to_object
from mlgen.cli.studies import background_photographs, build_study
from mlgen.core.devices import resolve_device
from mlgen.core.errors import InputError
from mlgen.core.ranks import Ranks
from mlgen.data.folders import ImageFolder
from mlgen.data.patch_files import fingerprint
from mlgen.experiments.study import Fitted
from mlgen.reporting.figures import image_grid, save_picture
from mlgen.templates.fitting.em import EM
from mlgen.templates.fitting.history import StageResult
from mlgen.templates.fitting.selection import choose_n_templates
from mlgen.templates.models.mixture import TemplateMixture
from mlgen.templates.models.principal import PrincipalTemplates


def run(hydra_config: DictConfig) -> None:
    with process_group(hydra_config.device) as ranks:
        if ranks.leads:
            _lead(hydra_config, ranks)
        else:
            _follow(ranks)


def _lead(hydra_config: DictConfig, ranks: Ranks) -> None:
    """Read and check everything first, so that bad input leaves no files behind."""
    this = Run("train", hydra_config, TrainConfig, ("model.pt", "templates.png"))
    if ranks.from_leader(lambda: None if this.already_finished else this.settings) is None:
        return
    given = _Input(this.settings, ranks)
    config, study, state = given.config, given.study, this.state(given.fingerprints)
    count, _ = ranks.from_leader(lambda: (_n_templates(this, given), state.history))
    fitted = given.fitted(count)
    training: MixtureTraining | PrincipalTraining
    if isinstance(fitted.model, PrincipalTemplates):
        training = PrincipalTraining(fitted, study.patches, state)
    else:
        em = given.em(fitted, state.history)
        training = MixtureTraining(em, state, config.fit.save_seconds)
    with this.open(training.step) as board:
        metrics = training.run(this.folder, board)
        save(fitted.model, this.folder / "model.pt")
        save_picture(image_grid(fitted.model.pictures), this.folder / "templates.png")
        this.publish(study.examine(fitted), metrics, board)


def _follow(ranks: Ranks) -> None:
    """Do a share of each E step, and write nothing."""
    if (settings := ranks.wait_for_leader()) is None:
        return
    given = _Input(settings, ranks)
    count, history = ranks.wait_for_leader()
    if isinstance((fitted := given.fitted(count)).model, TemplateMixture):
        for _ in given.em(fitted, history):
            pass


class _Input:
    """What every process reads for itself."""

    def __init__(self, settings: Settings, ranks: Ranks) -> None:
        self.config = config = to_object(settings, TrainConfig)
        self.options, self.ranks = build_options(config), ranks
        resolve_device(self.options.device)
        photographs = background_photographs(config)
        self.backgrounds = build_backgrounds(config.background, photographs)
        self.background = self.backgrounds[config.background.name]
        self.study = build_study(config, photographs)
        self.fingerprints = {
            "data": fingerprint(self.study.patches),
            "background": photographs.fingerprint() if isinstance(photographs, ImageFolder) else "",
        }
        if not ranks.agree(self.fingerprints):
            raise InputError(
                "the processes read different images; give each machine the same files"
            )

    def fitted(self, count: int) -> Fitted:
        model = build_model(self.config, self.study.patches, count)
        return Fitted(model, self.options, self.background, self.backgrounds)

    def em(self, fitted: Fitted, saved_history: Any) -> EM:
        """Only this fit is shared; any further ones of a study are the leader's."""
        options = replace(self.options, distributed=self.ranks.count > 1)
        history = [StageResult.from_dict(result) for result in saved_history or ()]
        return EM(fitted.mixture, self.study.patches, self.background, options, history)


def _n_templates(this: Run, given: _Input) -> int:
    config, study = given.config, given.study
    if isinstance(count := config.model.n_templates, int):
        return count
    if count != "auto":
        raise InputError(f"model.n_templates={count}: give a whole number, or auto")
    if this.source is not None:
        return len(load_templates(str(this.source / STATE)).templates)
    model = build_model(config, study.patches, 1)
    if not isinstance(model, TemplateMixture):
        raise InputError("model.n_templates=auto needs a mixture; give model=pca a number")
    choice = choose_n_templates(model, study.patches, given.background, given.options)
    tried = ", ".join(f"{n}: {value:.2f}" for n, value in choice.log_ratios.items())
    print(f"Held-out log ratio by number of templates: {tried}. Taking {choice.n_templates}.")
    return choice.n_templates
