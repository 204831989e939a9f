"""``mlgen compose``"""

from dataclasses import fields

from omegaconf import DictConfig

from mlgen.checkpoints.models import PRIMITIVES, save
from mlgen.cli.build import build_options, load_checkpoint
from mlgen.cli.plug_ins import build_front_end
from mlgen.cli.runs.composing import PICTURES, Composing
from mlgen.cli.runs.run import Run
from mlgen.cli.runs.state import STATE
from mlgen.cli.schema import ComposeConfig
from mlgen.cli.studies.compositions import library_study
from mlgen.compositions.learning.search import LearnOptions
from mlgen.compositions.library import CompositionLibrary
from mlgen.compositions.primitives.sources import Primitives
from mlgen.core.errors import InputError
from mlgen.data.patch_files import fingerprint
from mlgen.meeting.detections import TemplateDetections
from mlgen.meeting.features import FeatureParts
from mlgen.templates.models.template_model import TemplateModel


def run(hydra_config: DictConfig) -> None:
    this = Run("compose", hydra_config, ComposeConfig, ("library.pt", *PICTURES))
    if this.already_finished:
        return
    config = this.config
    options = build_options(LearnOptions, config.learn, config)
    earlier = None
    if this.source is not None:
        earlier = load_checkpoint(this.source / STATE, config, CompositionLibrary)
    primitives = earlier.primitives if earlier else _primitives(config)
    study = library_study(config, primitives)
    state = this.state({"data": fingerprint(study.images)})
    composing = Composing(study.images, earlier or primitives, options, state)

    with this.open(len(composing.learner.steps)) as board:
        metrics = composing.run(this.folder, board, config.learn.save_seconds)
        save(library := composing.finished(), this.folder / "library.pt")
        composing.draw(library, this.folder, board)
        this.publish(study.examine(library.to(options.device)), metrics, board)


def _primitives(whole: ComposeConfig) -> Primitives:
    config = whole.primitives
    if (kind := PRIMITIVES.get(config.name)) is None:
        raise InputError(f"primitives.name={config.name}: choose a source with primitives=")
    given = {key: v for key, v in vars(config).items() if key != "name" and v is not None}
    if kind is TemplateDetections:
        if config.checkpoint is None:
            raise InputError("primitives=templates needs primitives.checkpoint; name a model.pt")
        given["model"] = load_checkpoint(given.pop("checkpoint"), whole, TemplateModel)
    elif kind is FeatureParts:
        if whole.front_end["name"] == "pixels":
            raise InputError("primitives=features needs a front end; leave front_end=pixels out")
        if whole.front_end["name"] != "gradients":  # which is its own default, with colour
            given["front_end"] = build_front_end(whole.front_end, kind.channels, whole.seed)
    elif any(whole.front_end.values()):
        raise InputError("only primitives=templates and features have a front_end; leave it out")
    if foreign := sorted(given.keys() - {field.name for field in fields(kind)}):
        raise InputError(f"primitives={config.name} has no primitives.{foreign[0]}; leave it out")
    return kind(**given)
