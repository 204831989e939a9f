"""``mlgen score``"""

from collections.abc import Iterator

import numpy as np
from omegaconf import DictConfig

from mlgen.cli.build import build_source, load_checkpoint
from mlgen.cli.runs.journal import Entry, Journal, Stream
from mlgen.cli.schema import ScoreConfig
from mlgen.core.devices import resolve_device
from mlgen.core.memory import Memory
from mlgen.reporting.tables import SCORE_FIELDS, csv_rows, header, read_log_ratios
from mlgen.templates.models.template_model import TemplateModel
from mlgen.templates.poses.table import Poses

SCORES = "scores.csv"
FILES_AT_ONCE, ROWS_AT_ONCE = 256, 2048


def run(hydra_config: DictConfig) -> None:
    journal = Journal("score", hydra_config, ScoreConfig, [SCORES])
    if journal.progress.finished:
        return
    config = journal.config
    device, memory = resolve_device(config.device), Memory(**vars(config.memory))
    model = load_checkpoint(config.checkpoint, config, TemplateModel).to(device)
    source = build_source(journal.as_trained(config.data, model.metadata), model.channels)
    columns = [*SCORE_FIELDS, *["mirrored"] * getattr(model, "poses", Poses()).mirror]
    journal.check(model, source)

    def entries() -> Iterator[Entry]:
        for rows in journal.blocks(FILES_AT_ONCE if source.folder else ROWS_AT_ONCE):
            files = source.read(range(max(rows.start, journal.progress.done), rows.stop))
            matches = model.match(files, config.chunk_size, memory)
            matches = matches.zoomed(files.saved_sizes().double() / files.sizes())
            yield Entry(len(files), [csv_rows(files.names, matches, columns)])

    journal.write([Stream(lambda _: header(columns))], entries())
    median = np.median(read_log_ratios(journal.folder / SCORES))
    print(f"Scored {len(source)} patches; the median log ratio is {median:.2f}.")
    print(f"Results: {journal.folder / SCORES}")
