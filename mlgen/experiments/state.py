"""state.pt: a checkpoint of the model so far, with what it takes to continue its run."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlgen import checkpoints
from mlgen.errors import InputError
from mlgen.templates.base import TemplateModel
from mlgen.templates.history import StageResult

STATE = "state.pt"


@dataclass(frozen=True)
class RunState:
    settings: dict[str, Any]  # by dotted key
    fingerprints: dict[str, str]  # of the data and of the background
    history: list[StageResult] = field(default_factory=list)

    def save(self, model: TemplateModel, history: list[StageResult], folder: Path) -> None:
        training = vars(self) | {"history": [result.as_dict() for result in history]}
        checkpoint = checkpoints.describe(model) | {"training": training}
        checkpoints.write(checkpoint, folder / STATE)

    @classmethod
    def load(cls, folder: Path) -> "RunState":
        if not (folder / STATE).is_file():
            raise InputError(f"resume={folder} has no {STATE}; name the folder of a training run")
        training = checkpoints.read(folder / STATE).get("training")
        if training is None:
            raise InputError(f"{folder / STATE} holds a model but no run; start a new run")
        history = [StageResult.from_dict(result) for result in training["history"]]
        return cls(training["settings"], training["fingerprints"], history)
