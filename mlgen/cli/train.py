"""``mlgen train``"""

import shlex
import shutil
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from mlgen.checkpoints import save
from mlgen.cli.build import build_backgrounds, build_model, build_options
from mlgen.cli.output import claim, output_folder, refuse_to_overwrite
from mlgen.cli.resume import resumed_settings
from mlgen.cli.schema import TrainConfig
from mlgen.cli.settings import Settings, read_settings, to_config, to_object, typed_keys
from mlgen.cli.studies import background_photographs, build_study
from mlgen.data.folders import ImageFolder
from mlgen.data.patch_files import fingerprint
from mlgen.devices import resolve_device
from mlgen.errors import InputError
from mlgen.experiments.state import STATE, RunState
from mlgen.experiments.study import Findings, Fitted, Study
from mlgen.experiments.training import MixtureTraining, PrincipalTraining
from mlgen.reporting.board import EVENT_FILES, Board
from mlgen.reporting.figures import image_grid, save_picture
from mlgen.reporting.tables import write_json
from mlgen.templates.principal import PrincipalTemplates

METRICS = "metrics.json"  # written last, so it marks a finished run
RESULTS = (STATE, "model.pt", "templates.png", METRICS)


def run(hydra_config: DictConfig) -> None:
    settings, folder = read_settings(hydra_config), output_folder()
    source, earlier = None, None
    if settings["resume"] is not None:
        source = Path(settings["resume"])
        source = source.parent if source.is_file() else source
        earlier = RunState.load(source)
        settings = resumed_settings(earlier.settings, settings, typed_keys())
        finished = (source / METRICS).exists()
        if not finished and not typed_keys() & {"hydra.run.dir", "hydra.sweep.dir"}:
            folder = source
        if finished and folder.samefile(source) and _same_fit(settings, earlier.settings):
            print(f"The run in {folder} has already finished.")
            return
    in_place = source is not None and folder.samefile(source)
    config = to_object(settings, TrainConfig)
    figures = [f"{config.study.name}.png"] if config.study.name else []
    protected = [METRICS] if in_place else [*RESULTS, *figures]
    refuse_to_overwrite(folder, protected)
    study, fitted, training = _prepare(config, settings, earlier)

    with claim(folder, protected, to_config(settings, TrainConfig)):
        for events in source.glob(EVENT_FILES) if source and not in_place else ():
            shutil.copy(events, folder)
        _print_where(folder)
        with closing(Board(folder, training.step)) as board:
            board.text("config", OmegaConf.to_yaml(to_config(settings, TrainConfig)))
            metrics = training.run(folder, board)
            save(fitted.model, folder / "model.pt")
            save_picture(image_grid(fitted.model.templates), folder / "templates.png")
            _publish(study.examine(fitted), metrics, settings, folder, board)


def _prepare(
    config: TrainConfig, settings: Settings, earlier: RunState | None
) -> tuple[Study, Fitted, MixtureTraining | PrincipalTraining]:
    """Read and check everything, so that bad input leaves no files behind."""
    options = build_options(config)
    resolve_device(options.device)
    photographs = background_photographs(config)
    backgrounds = build_backgrounds(config.background, photographs)
    study = build_study(config, photographs)
    fingerprints = {
        "data": fingerprint(study.patches),
        "background": photographs.fingerprint() if isinstance(photographs, ImageFolder) else "",
    }
    state = RunState(settings, fingerprints, earlier.history if earlier else [])
    if earlier is not None:
        _check_unchanged(state, earlier)
    model = build_model(config, study.patches)
    fitted = Fitted(model, options, backgrounds[config.background.name], backgrounds)
    if isinstance(model, PrincipalTemplates):
        return study, fitted, PrincipalTraining(fitted, study.patches, state)
    return study, fitted, MixtureTraining(fitted, study.patches, state, config.fit.save_seconds)


def _same_fit(first: Settings, second: Settings) -> bool:
    return all(first[key] == second[key] for key in ("fit.max_iter", "fit.tol", "fit.n_init"))


def _check_unchanged(state: RunState, earlier: RunState) -> None:
    for key, digest in state.fingerprints.items():
        if digest != earlier.fingerprints[key]:
            raise InputError(
                f"the {key} images differ from those that the run to resume began with; "
                "restore them, or start a new run"
            )


def _publish(
    findings: Findings, metrics: dict[str, Any], settings: Settings, folder: Path, board: Board
) -> None:
    if findings.figure is not None:
        save_picture(findings.figure, folder / f"{settings['study.name']}.png")
        board.picture(f"final/{settings['study.name']}", findings.figure)
    if findings.summary:
        board.text("findings", findings.summary)
        print(findings.summary)
    metrics = findings.metrics | metrics
    numbers = {f"final/{key}": value for key, value in metrics.items() if type(value) is float}
    board.hyperparameters(settings, numbers)
    board.flush()
    write_json(folder / METRICS, metrics)


def _print_where(folder: Path) -> None:
    # The command must work in a shell where mlgen's environment is not active.
    beside_python = Path(sys.executable).with_name("tensorboard")
    program = str(beside_python) if beside_python.exists() else "tensorboard"
    print(f"Results: {folder}")
    print(f"TensorBoard: {shlex.join([program, '--logdir', str(folder)])}", flush=True)
