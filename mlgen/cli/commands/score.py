"""``mlgen score``"""

from collections.abc import Iterator

import numpy as np
from omegaconf import DictConfig

from mlgen.cli.build import build_source, load_templates
from mlgen.cli.runs.journal import Entry, Journal, Stream
from mlgen.cli.schema import ScoreConfig
from mlgen.cli.settings import to_object
from mlgen.core.devices import resolve_device
from mlgen.core.memory import Memory
from mlgen.reporting.tables import SCORE_FIELDS, header, read_log_ratios, score_rows

SCORES = "scores.csv"
FILES_AT_ONCE, ROWS_AT_ONCE = 256, 2048


def run(hydra_config: DictConfig) -> None:
    journal = Journal("score", hydra_config, ScoreConfig, [SCORES])
    if journal.progress.finished:
        return
    config = to_object(journal.settings, ScoreConfig)
    device, memory = resolve_device(config.device), Memory(**vars(config.memory))
    model = load_templates(config.checkpoint).to(device)
    source = build_source(journal.as_trained(config.data, model.metadata))
    journal.check(model, source)

    def entries() -> Iterator[Entry]:
        for rows in journal.blocks(FILES_AT_ONCE if source.folder else ROWS_AT_ONCE):
            files = source.read(range(max(rows.start, journal.progress.done), rows.stop))
            matches = model.match(files, config.chunk_size, memory)
            yield Entry(len(files), [score_rows(files, matches)])

    journal.write([Stream(lambda _: header(SCORE_FIELDS))], entries())
    median = np.median(read_log_ratios(journal.folder / SCORES))
    print(f"Scored {len(source)} patches; the median log ratio is {median:.2f}.")
    print(f"Results: {journal.folder / SCORES}")
