"""``mlgen evaluate``"""

from contextlib import closing

from omegaconf import DictConfig

from mlgen.cli.build import build_boxes, build_scanner, build_source, build_thresholds, load_finder
from mlgen.cli.runs.output import began_in, check_folder, claim, folder_for
from mlgen.cli.runs.run import METRICS
from mlgen.cli.schema import DataConfig, EvaluateConfig
from mlgen.cli.settings import read_settings, to_config, to_object
from mlgen.core.errors import InputError
from mlgen.reporting.board import EVENT_FILES, Board
from mlgen.reporting.mistakes import PICTURES, publish_evaluation
from mlgen.reporting.tables import write_json
from mlgen.templates.scanning.evaluation import evaluate
from mlgen.templates.scanning.scan import Scan


def run(hydra_config: DictConfig) -> float:
    """Returns the average precision, for a sweeper."""
    settings = read_settings(hydra_config)
    config, record = to_object(settings, EvaluateConfig), to_config(settings, EvaluateConfig)
    folder, results, data = folder_for(record), [METRICS, *PICTURES], config.data
    check_folder(folder, protected := [] if began_in(folder, record) else results)
    model, scan = load_finder(config), Scan(**vars(config.scan))
    source = build_source(DataConfig(data.path, data.key), model.channels, whole=True)
    if (boxes := build_boxes(data)) is None:
        raise InputError("data.boxes is not set; name the true boxes of these images")
    if not boxes.lists_empty and (others := len(source) - len(boxes.by_image(source.names))):
        print(f"Images that the boxes do not name, which count as empty: {others}.")
    thresholds, images = build_thresholds(model, config), source.folder or source.read_all()
    evaluation = evaluate(
        build_scanner(model, config), scan, thresholds, images, boxes, data.labels
    )
    with claim(folder, protected, record, [*results, EVENT_FILES]), closing(Board(folder)) as board:
        metrics = publish_evaluation(evaluation, folder, board)
        board.hyperparameters(settings, {k: v for k, v in metrics.items() if type(v) is float})
        write_json(folder / METRICS, metrics)
    print(evaluation, f"Results: {folder}", sep="\n")
    return metrics["ap50"]
