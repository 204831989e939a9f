"""``mlgen score``"""

from collections.abc import Iterator

import numpy as np
from omegaconf import DictConfig

from mlgen.cli.runs.journal import Entry, Journal
from mlgen.cli.runs.scoring import SCORES, Scoring
from mlgen.cli.schema import ScoreConfig
from mlgen.reporting.tables import read_log_ratios
from mlgen.templates.models.template_model import TemplateModel


def run(hydra_config: DictConfig) -> None:
    journal = Journal("score", hydra_config, ScoreConfig, [SCORES])
    if journal.progress.finished:
        return
    scoring = Scoring(journal, TemplateModel)

    def entries(rows: range) -> Iterator[Entry]:
        rows, _, text = scoring.matched(rows)
        yield Entry(len(rows), [text])

    journal.write([scoring.stream], journal.entries(scoring.block, entries))
    if journal.ranks.leads:
        median = np.median(read_log_ratios(journal.folder / SCORES))
        print(f"Scored {len(scoring.source)} patches; the median log ratio is {median:.2f}.")
        print(f"Results: {journal.folder / SCORES}")
