"""A training run: EM's records go to the terminal, TensorBoard and the run's folder."""

import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mlgen.experiments.state import RunState
from mlgen.reporting.board import Board
from mlgen.reporting.progress import with_progress_bar
from mlgen.templates.em import EM
from mlgen.templates.report import FitReport


def train(em: EM, state: RunState, folder: Path, board: Board, save_seconds: float) -> FitReport:
    """Run EM to its end, saving its state after the first iteration and every ``save_seconds``."""
    saved_at = None
    try:
        for iteration in with_progress_bar(em):
            board.record(iteration, em)
            if saved_at is None or time.monotonic() - saved_at >= save_seconds:
                board.flush()  # so that a resumed run's curves have no gap
                state.save(em, folder)
                saved_at = time.monotonic()
    except KeyboardInterrupt:
        if em.history:
            state.save(em, folder)
            print(f"Interrupted; the state is saved in {folder} for resume=.", file=sys.stderr)
        raise
    report = em.finish()
    state.save(em, folder)
    board.record_fit(em)
    board.text("report", str(report))
    return report


def fit_metrics(em: EM, report: FitReport) -> dict[str, Any]:
    parameters = em.model.get_parameters().as_dict()
    del parameters["templates"]
    return {
        "log_ratio": report.log_ratio,
        "converged": report.converged,
        "iterations": em.step,
        "n_patches": report.n_patches,
        "n_flat": report.n_flat,
        "eta": report.eta,
        "device": str(em.layout.device),
        **asdict(report.diagnosis),
        **{name: value.tolist() for name, value in parameters.items()},
        "restart": report.restart,
        "restart_log_ratios": report.restart_log_ratios,
        "history": [
            {"restart": r.restart, "stage": r.stage, "round": r.round, "log_ratios": r.log_ratios}
            for r in report.history
        ],
    }
