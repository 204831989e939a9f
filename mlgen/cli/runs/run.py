"""What the commands that learn have in common: a folder, resuming, and publishing results."""

import json
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from mlgen.cli.runs.attempt import LENGTH_KEYS, Attempt
from mlgen.cli.runs.output import claim
from mlgen.cli.runs.state import STATE, RunState
from mlgen.core.errors import InputError
from mlgen.experiments.study import Findings
from mlgen.reporting.board import EVENT_FILES, Board
from mlgen.reporting.clusters import CLUSTER_RESULTS
from mlgen.reporting.figures import save_picture
from mlgen.reporting.mistakes import PICTURES
from mlgen.reporting.tables import write_json

METRICS = "metrics.json"  # written last, so it marks a finished run


class Run(Attempt[RunState]):
    """Nothing is written before ``open``."""

    def __init__(
        self, command: str, config: DictConfig, schema: type, results: Sequence[str]
    ) -> None:
        super().__init__(command, config, schema)
        study = self.settings["study.name"]
        figures = [f"{study}.png"] if study else []
        figures += PICTURES if self.settings.get("model.name") == "detector" else ()
        figures += CLUSTER_RESULTS if self.settings.get("model.name") == "clusters" else ()
        self.results = [STATE, *results, *figures, METRICS]
        self.protected = [METRICS] if self.in_place else self.results
        earlier = self.earlier.settings if self.earlier else {}
        as_long = all(self.settings.get(key) == earlier.get(key) for key in LENGTH_KEYS)
        self.already_finished = self.in_place and self.is_done(self.folder) and as_long
        self.begin(self.already_finished, self.protected)

    def state(self, fingerprints: dict[str, str]) -> RunState:
        """What to start from, once the input is known to be what an earlier attempt had."""
        earlier = self.earlier or RunState(self.command, self.settings, fingerprints)
        for key, digest in fingerprints.items():
            if digest != earlier.fingerprints[key]:
                raise InputError(
                    f"the {key} images differ from those that the run to resume began with; "
                    "restore them, or start a new run"
                )
        return replace(earlier, settings=self.settings)

    @contextmanager
    def open(self, step: int) -> Iterator[Board]:
        with claim(self.folder, self.protected, self.record, [*self.results, EVENT_FILES]):
            if self.source and not self.in_place:
                for events in self.source.glob(EVENT_FILES):
                    shutil.copy(events, self.folder)
            self._print_where()
            with closing(Board(self.folder, step)) as board:
                board.text("config", OmegaConf.to_yaml(self.record))
                yield board

    def publish(self, findings: Findings, metrics: dict[str, Any], board: Board) -> None:
        if findings.figure is not None:
            save_picture(findings.figure, self.folder / f"{self.settings['study.name']}.png")
            board.picture(f"final/{self.settings['study.name']}", findings.figure)
        if findings.summary:
            board.text("findings", findings.summary)
            print(findings.summary)
        metrics = findings.metrics | metrics
        numbers = {f"final/{key}": value for key, value in metrics.items() if type(value) is float}
        board.hyperparameters(self.settings, numbers)
        board.flush()
        write_json(self.folder / METRICS, metrics)

    def metrics(self) -> dict[str, Any]:
        return json.loads((self.folder / METRICS).read_bytes())

    def load(self, folder: Path) -> RunState:
        if (saved := RunState.load(folder)).command != self.command:
            raise InputError(f"resume={folder}: continue that run with mlgen {saved.command}")
        return saved

    def is_done(self, folder: Path) -> bool:
        return (folder / METRICS).exists()

    def _print_where(self) -> None:
        # The command must work in a shell where mlgen's environment is not active.
        beside_python = Path(sys.executable).with_name("tensorboard")
        program = str(beside_python) if beside_python.exists() else "tensorboard"
        print(f"Results: {self.folder}")
        print(f"TensorBoard: {shlex.join([program, '--logdir', str(self.folder)])}", flush=True)
