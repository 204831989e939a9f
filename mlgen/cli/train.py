"""``mlgen train``"""

import shlex
import shutil
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from mlgen.checkpoints import save
from mlgen.cli.build import build_background, build_files, build_model, build_options
from mlgen.cli.output import claim, output_folder, refuse_to_overwrite
from mlgen.cli.resume import resumed_settings
from mlgen.cli.schema import TrainConfig
from mlgen.cli.settings import Settings, read_settings, to_config, to_object, typed_keys
from mlgen.data.folders import ImageFolder
from mlgen.data.patch_files import checked_size, fingerprint
from mlgen.devices import resolve_device
from mlgen.errors import InputError
from mlgen.experiments.lfw import HeldOutFaces
from mlgen.experiments.state import STATE, RunState
from mlgen.experiments.study import Findings, Fitted, OwnPatches, Study
from mlgen.experiments.training import fit_metrics, train
from mlgen.reporting.board import EVENT_FILES, Board
from mlgen.reporting.figures import image_grid, save_picture
from mlgen.reporting.tables import write_json
from mlgen.templates.em import EM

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
    protected = [METRICS] if in_place else RESULTS
    refuse_to_overwrite(folder, protected)

    config = to_object(settings, TrainConfig)
    options = build_options(config)
    resolve_device(options.device)
    background, study = build_background(config.background), _build_study(config)
    state = RunState(settings, _fingerprints(study, config))
    if earlier is not None:
        _check_unchanged(state, earlier)
    model = build_model(config, study.patches)
    em = EM(model, study.patches, background, options, earlier.history if earlier else ())

    with claim(folder, protected, to_config(settings, TrainConfig)):
        for events in source.glob(EVENT_FILES) if source and not in_place else ():
            shutil.copy(events, folder)
        _print_where(folder)
        with closing(Board(folder, em.step)) as board:
            board.text("config", OmegaConf.to_yaml(to_config(settings, TrainConfig)))
            report = train(em, state, folder, board, config.fit.save_seconds)
            save(model, folder / "model.pt")
            save_picture(image_grid(model.templates), folder / "templates.png")
            print(report)
            findings = study.examine(Fitted(model, background, options))
            _publish(findings, fit_metrics(em, report), settings, folder, board)


def _build_study(config: TrainConfig) -> Study:
    if config.data.path is None:
        return HeldOutFaces(checked_size(config.data.size))
    return OwnPatches(build_files(config.data))


def _same_fit(first: Settings, second: Settings) -> bool:
    return all(first[key] == second[key] for key in ("fit.max_iter", "fit.tol", "fit.n_init"))


def _fingerprints(study: Study, config: TrainConfig) -> dict[str, str]:
    photographs = config.background.path
    return {
        "data.path": fingerprint(study.patches),
        "background.path": ImageFolder(photographs).fingerprint() if photographs else "",
    }


def _check_unchanged(state: RunState, earlier: RunState) -> None:
    for key, digest in state.fingerprints.items():
        if digest != earlier.fingerprints[key]:
            raise InputError(
                f"the images of {key} differ from those that the run to resume began with; "
                "restore them, or start a new run"
            )


def _publish(
    findings: Findings, metrics: dict[str, Any], settings: Settings, folder: Path, board: Board
) -> None:
    for name, picture in findings.pictures.items():
        save_picture(picture, folder / f"{name}.png")
        board.picture(f"final/{name}", picture)
    metrics = findings.metrics | metrics
    numbers = {f"final/{key}": value for key, value in metrics.items() if type(value) is float}
    board.hyperparameters(settings, numbers)
    board.flush()
    write_json(folder / METRICS, metrics)
    if findings.summary:
        print(findings.summary)


def _print_where(folder: Path) -> None:
    # The command must work in a shell where mlgen's environment is not active.
    beside_python = Path(sys.executable).with_name("tensorboard")
    program = str(beside_python) if beside_python.exists() else "tensorboard"
    print(f"Results: {folder}")
    print(f"TensorBoard: {shlex.join([program, '--logdir', str(folder)])}", flush=True)
