"""A training run: EM's records go to the terminal, TensorBoard and the run's folder."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor
from tqdm import tqdm

from mlgen.cli.runs.state import RunState, run_saving, uninterrupted
from mlgen.core.images.patches import Patches
from mlgen.experiments.study import Fitted
from mlgen.reporting.board import Board
from mlgen.templates.backgrounds.simple import IID
from mlgen.templates.fitting.em import EM, Iteration
from mlgen.templates.fitting.report import FitReport
from mlgen.templates.models.principal import PrincipalTemplates
from mlgen.templates.models.template_model import TemplateModel

VALIDATION = "validation_log_ratio"


class MixtureTraining:
    """``run`` does the work and returns the metrics."""

    def __init__(self, em: EM, state: RunState, save_seconds: float) -> None:
        self.em, self.step, self.state, self.save_seconds = em, em.step, state, save_seconds

    def run(self, folder: Path, board: Board) -> dict[str, Any]:
        em = self.em

        def save() -> None:
            board.flush()  # so that a resumed run's curves have no gap
            self._save(em.snapshot(), folder)

        run_saving(self._recorded(board), save, self.save_seconds)
        report = em.finish()
        self._save(em.model, folder)
        board.record_fit(em)
        board.text("report", str(report))
        print(report)
        return self._metrics(report) | _held_out(report.validation)

    def _recorded(self, board: Board) -> Iterator[Iteration]:
        """The bar starts again at each stage, and is drawn only on a terminal."""
        with tqdm(
            total=self.em.options.max_iter, desc="starting", leave=False, disable=None
        ) as bar:
            for iteration in self.em:
                with uninterrupted():
                    board.record(iteration, self.em)
                result = iteration.result
                restart = f"restart {result.restart}, " if self.em.options.n_init > 1 else ""
                bar.set_description(restart + result.stage, refresh=False)
                bar.set_postfix(log_ratio=f"{result.log_ratios[-1]:.3f}", refresh=False)
                bar.update(len(result.log_ratios) - bar.n)
                yield iteration
                if iteration.ends_stage:
                    bar.reset()

    def _save(self, model: TemplateModel, folder: Path) -> None:
        self.state.save(model, [result.as_dict() for result in self.em.history], folder)

    def _metrics(self, report: FitReport) -> dict[str, Any]:
        parameters = self.em.model.get_parameters().as_dict()
        del parameters["templates"]
        plain = ("log_ratio", "converged", "n_patches", "n_flat", "eta", "restart")
        stage = ("restart", "stage", "round", "log_ratios")
        return {
            **{key: getattr(report, key) for key in plain},
            "restart_log_ratios": report.restart_log_ratios,
            "iterations": self.em.step,
            "device": str(self.em.data.chunks.device),
            "processes": self.em.ranks.count,
            **asdict(report.diagnosis),
            **{name: value.tolist() for name, value in parameters.items()},
            "history": [{key: getattr(r, key) for key in stage} for r in report.history],
        }


class PrincipalTraining:
    """The fit has a closed form, so it is done at once and there is nothing to resume."""

    step = 0

    def __init__(
        self, run: Fitted, patches: Patches, validation: Patches | None, state: RunState
    ) -> None:
        assert isinstance(run.model, PrincipalTemplates)
        self.model, self.patches, self.state, self.options = run.model, patches, state, run.options
        self.validation: Tensor | None = None
        if validation is not None:  # against the same background as a mixture's
            self.model.fit_(patches, IID(), run.options.seed, run.options.device)
            self.validation = self.model(validation.select(~validation.flat())).detach()
        self.model.fit_(patches, run.background, run.options.seed, run.options.device)

    def run(self, folder: Path, board: Board) -> dict[str, Any]:
        self.state.save(self.model, [], folder)
        board.picture("final/templates", self.model.picture())
        matches = self.model.match(self.patches, self.options.chunk_size, self.options.memory)
        log_ratio = float(matches.log_ratio.mean())
        print(f"Mean log ratio {log_ratio:.2f} on {len(self.patches)} patches.")
        return {"log_ratio": log_ratio, "n_patches": len(self.patches)} | _held_out(self.validation)


def _held_out(log_ratios: Tensor | None) -> dict[str, Any]:
    if log_ratios is None or not len(log_ratios):
        return {}
    mean = float(log_ratios.double().mean())
    print(f"Held-out log ratio {mean:.2f} on {len(log_ratios)} patches, against iid pixels.")
    return {VALIDATION: mean, "n_validation": len(log_ratios)}
