"""``mlgen train``"""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from mlgen.checkpoints.models import save
from mlgen.cli.build import build_boxes, build_model, build_options, build_source, load_checkpoint
from mlgen.cli.launch import launched
from mlgen.cli.plug_ins import build_backgrounds
from mlgen.cli.runs.detecting import learns_detector, train_detector
from mlgen.cli.runs.run import Run
from mlgen.cli.runs.state import STATE
from mlgen.cli.runs.training import VALIDATION, MixtureTraining, PrincipalTraining
from mlgen.cli.schema import TARGET, TrainConfig, TrainingDataConfig
from mlgen.cli.settings import Settings, to_object, typed_keys
from mlgen.cli.studies.templates import setup_of
from mlgen.core.errors import InputError
from mlgen.core.images.patches import Patches
from mlgen.core.memory import Memory
from mlgen.core.ranks import Ranks
from mlgen.core.seeds import Stream, seeded
from mlgen.data.patch_files import Numbers, fingerprint
from mlgen.experiments.study import Fitted
from mlgen.reporting.clusters import publish_clusters
from mlgen.reporting.figures import save_picture
from mlgen.templates.fitting.clustering import choose_n_clusters, read_for_clustering
from mlgen.templates.fitting.em import EM
from mlgen.templates.fitting.options import FitOptions
from mlgen.templates.fitting.report import StageResult
from mlgen.templates.fitting.selection import choose_n_templates
from mlgen.templates.models.clusters import Clusters
from mlgen.templates.models.mixture import TemplateMixture
from mlgen.templates.models.principal import PrincipalTemplates


def run(hydra_config: DictConfig) -> float | None:
    """Returns the held-out log ratio, for a sweeper."""
    sweeper = HydraConfig.get().sweeper[TARGET]
    if hydra_config.data.validation is None and not sweeper.endswith("BasicSweeper"):
        raise InputError("a sweeper compares held-out log ratios; add data.validation=0.2")
    if (ranks := Ranks(*launched())).leads:
        return _lead(hydra_config, ranks).get(VALIDATION)
    _follow(ranks)
    return None


def _lead(hydra_config: DictConfig, ranks: Ranks) -> dict[str, Any]:
    """Read and check everything first, so that bad input leaves no files behind."""
    this = Run("train", hydra_config, TrainConfig, ("model.pt", "templates.png"))
    is_alone = this.already_finished or learns_detector(this.config)
    ranks.from_leader(lambda: None if is_alone else this.settings)
    if this.already_finished:
        return this.metrics()
    if is_alone:
        return train_detector(this)
    _check_no_boxes(this.config.data)
    given = _Input(this.settings, ranks)
    state = this.state(given.fingerprints)
    count, _ = ranks.from_leader(lambda: (_n_templates(this, given), state.history))
    fitted = given.fitted(count)
    training: MixtureTraining | PrincipalTraining
    if isinstance(fitted.model, PrincipalTemplates):
        training = PrincipalTraining(fitted, given.patches, given.validation, state)
    else:
        em = given.em(fitted, state.history, given.validation)
        training = MixtureTraining(em, state, given.config.fit.save_seconds)
    with this.open(training.step) as board:
        metrics = training.run(this.folder, board)
        save(fitted.model, this.folder / "model.pt")
        save_picture(fitted.model.picture(), this.folder / "templates.png")
        if isinstance(fitted.model, Clusters):
            metrics |= publish_clusters(
                fitted.model, given.study.patches, given.names, this.folder, board
            )
        this.publish(given.study.examine(fitted), metrics, board)
    return metrics


def _check_no_boxes(data: TrainingDataConfig) -> None:
    if data.boxes is not None or data.labels is not None:
        raise InputError("data.boxes and data.labels are for model=detector, with no fit.schedule")
    with suppress(InputError):  # files that this run does not use need not be readable
        if boxes := build_boxes(data):
            print(
                f"The {len(boxes)} boxes beside these images are not used: each whole image is one "
                "patch. model=detector learns from them."
            )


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
        memory, self.ranks = Memory(**vars(config.memory)), ranks
        self.options = build_options(FitOptions, config.fit, config, memory=memory)
        setup = setup_of(config)
        self.background, self.backgrounds = build_backgrounds(config.background, setup.photographs)
        self.study = setup.study()
        if config.model.name == "clusters":
            self.names = getattr(self.study.patches, "names", Numbers(len(self.study.patches)))
            self.study.patches = read_for_clustering(self.study.patches)
        self.patches, self.validation = _split(self.study.patches, config.data)
        self.fingerprints = {
            "data": fingerprint(self.study.patches),
            "background": setup.background_fingerprint(),
        }
        if not ranks.agree(self.fingerprints):
            raise InputError("the processes read different images; give each the same files")

    def fitted(self, count: int) -> Fitted:
        model = build_model(self.config, self.study.patches, count)
        return Fitted(model, self.options, self.background, self.backgrounds)

    def em(self, fitted: Fitted, saved_history: Any, validation: Patches | None = None) -> EM:
        """Only this fit is shared; any further ones of a study are the leader's."""
        options = replace(self.options, distributed=self.ranks.count > 1, validation=validation)
        history = [StageResult.from_dict(result) for result in saved_history or ()]
        return EM(fitted.mixture, self.patches, self.background, options, history)


def _split(patches: Patches, data: TrainingDataConfig) -> tuple[Patches, Patches | None]:
    """The patches to learn from, and those that are held out."""
    if (share := data.validation) is None:
        return patches, None
    if isinstance(share, str):
        source = build_source(replace(data, path=share), patches.groups[0].channels)
        return patches, source.read_all()
    if not (isinstance(share, float) and 0 < round(share * len(patches), 0) < len(patches)):
        raise InputError(
            f"data.validation={share}: give a path, or a share that splits the patches"
        )
    # Not by the run's seed, so that all the runs of a sweep hold out the same patches.
    order = torch.randperm(len(patches), generator=seeded(0, Stream.VALIDATION))
    held = order < round(share * len(patches))
    return patches.select(~held), patches.select(held)


def _n_templates(this: Run, given: _Input) -> int:
    config, study = given.config, given.study
    sorts, model_config = config.model.name == "clusters", config.model
    key, count = (
        ("n_clusters", model_config.n_clusters)
        if sorts
        else ("n_templates", model_config.n_templates)
    )
    if sorts != (model_config.n_clusters is not None) or (
        sorts and "model.n_templates" in typed_keys()
    ):
        raise InputError(
            "model=clusters takes model.n_clusters, and other models model.n_templates"
        )
    if isinstance(count, int):
        return count
    if count != "auto":
        raise InputError(f"model.{key}={count}: give a whole number, or auto")
    if this.source is not None:
        return len(load_checkpoint(this.source / STATE, config, TemplateMixture).templates)
    model = build_model(config, study.patches, 1)
    if isinstance(model, Clusters):
        print(
            f"Taking {(count := choose_n_clusters(model, given.patches, given.options))} clusters."
        )
        return count
    if not isinstance(model, TemplateMixture):
        raise InputError("model.n_templates=auto needs a mixture; give model=pca a number")
    choice = choose_n_templates(model, given.patches, given.background, given.options)
    tried = ", ".join(f"{n}: {value:.2f}" for n, value in choice.log_ratios.items())
    print(f"Held-out log ratio by number of templates: {tried}. Taking {choice.n_templates}.")
    return choice.n_templates
