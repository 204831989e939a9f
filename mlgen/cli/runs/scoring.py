"""What ``score`` and ``align`` share: a model, its patches, and the rows of scores.csv."""

from typing import Any

from mlgen.cli.build import build_source, load_checkpoint
from mlgen.cli.runs.journal import Journal, Stream
from mlgen.core.devices import resolve_device
from mlgen.core.memory import Memory
from mlgen.reporting.tables import SCORE_FIELDS, csv_rows, header
from mlgen.templates.models.clusters import Clusters
from mlgen.templates.poses.table import Poses
from mlgen.templates.scoring.reducers import Matches

SCORES = "scores.csv"
FILES_AT_ONCE, ROWS_AT_ONCE = 256, 2048


class Scoring:
    def __init__(self, journal: Journal, kind: Any) -> None:
        self.journal, config = journal, journal.config
        device, self.memory = resolve_device(config.device), Memory(**vars(config.memory))
        self.model = model = load_checkpoint(config.checkpoint, config, kind).to(device)
        self.data = journal.as_trained(config.data, model.metadata)
        self.source = build_source(self.data, model.channels)
        self.columns = [*SCORE_FIELDS, *["mirrored"] * getattr(model, "poses", Poses()).mirror]
        self.columns += ["cluster"] * isinstance(model, Clusters)
        self.stream = Stream(lambda _: header(self.columns))
        self.block = FILES_AT_ONCE if self.source.folder else ROWS_AT_ONCE
        journal.check(model, self.source)

    def matched(self, block: range) -> tuple[range, Matches, bytes]:
        """The block's unfinished rows, their matches in the pixels as saved, and those as text."""
        files = self.source.read(
            rows := range(max(block.start, self.journal.progress.done), block.stop)
        )
        matches = self.model.match(files, self.journal.config.chunk_size, self.memory)
        matches = matches.zoomed(files.saved_sizes().double() / files.sizes())
        return rows, matches, csv_rows(files.names, matches, self.columns)
