"""state.pt: a checkpoint of the model so far, with what it takes to continue its run."""

import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlgen.checkpoints import models as checkpoints
from mlgen.core.errors import InputError, PeerLostError

STATE = "state.pt"


@dataclass(frozen=True)
class RunState:
    command: str
    settings: dict[str, Any]  # by dotted key
    fingerprints: dict[str, str]  # of the input
    history: Any = None  # plain values, which only the command's learner understands

    def save(self, model: checkpoints.Model, history: Any, folder: Path) -> None:
        training = vars(self) | {"history": history}
        checkpoints.write(checkpoints.describe(model) | {"training": training}, folder / STATE)

    @classmethod
    def load(cls, folder: Path) -> "RunState":
        if not (folder / STATE).is_file():
            raise InputError(f"resume={folder} has no {STATE}; name the folder of a training run")
        training = checkpoints.read(folder / STATE).get("training")
        if training is None:
            raise InputError(f"{folder / STATE} holds a model but no run; start a new run")
        return cls(**training)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Ctrl-C waits for the end of the block, so that a saved iteration is never left unrecorded."""
    caught: list[int] = []
    usual = signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
    if caught:
        signal.raise_signal(signal.SIGINT)


def run_saving(iterations: Iterable[object], save: Callable[[], None], seconds: float) -> None:
    """Run the iterations. Save after the first, at intervals after that, and when stopped."""
    saved_at = None
    try:
        for _ in iterations:
            if saved_at is None or time.monotonic() - saved_at >= seconds:
                saved_at = time.monotonic()
                save()
    except (KeyboardInterrupt, PeerLostError):
        if saved_at is not None:
            save()
            print("Interrupted; the state is saved, and resume= continues it.", file=sys.stderr)
        raise
