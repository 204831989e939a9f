"""``mlgen score``"""

from omegaconf import DictConfig

from mlgen.cli.build import as_trained, build_files, load_templates
from mlgen.cli.output import claim, output_folder, refuse_to_overwrite
from mlgen.cli.schema import ScoreConfig
from mlgen.cli.settings import read_settings, to_config, to_object
from mlgen.devices import resolve_device
from mlgen.memory import Memory
from mlgen.reporting.tables import write_scores

SCORES = "scores.csv"


def run(hydra_config: DictConfig) -> None:
    settings, folder = read_settings(hydra_config), output_folder()
    config = to_object(settings, ScoreConfig)
    refuse_to_overwrite(folder, [SCORES])
    device, memory = resolve_device(config.device), Memory(**vars(config.memory))
    model = load_templates(config.checkpoint).to(device)
    files = build_files(as_trained(config.data, model.metadata))
    matches = model.match(files, config.chunk_size, memory)
    with claim(folder, [SCORES], to_config(settings, ScoreConfig)):
        write_scores(folder / SCORES, files, matches)
    print(f"Scored {len(files)} patches; the median log ratio is {matches.log_ratio.median():.2f}.")
    print(f"Results: {folder / SCORES}")
