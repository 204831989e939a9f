"""A composition run: its records go to the terminal, TensorBoard and the run's folder."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tqdm import tqdm

from mlgen.cli.runs.state import RunState, run_saving, uninterrupted
from mlgen.compositions.learning.learner import Learner, Step
from mlgen.compositions.learning.search import LearnOptions, Search
from mlgen.compositions.library import CompositionLibrary
from mlgen.core.images.patches import Patches
from mlgen.reporting.board import Board
from mlgen.reporting.compositions import tree_figure
from mlgen.reporting.figures import save_picture
from mlgen.reporting.overlays import parse_sheet

PICTURES = ("library.png", "tree.png", "parses.png")
PICTURE_STEPS = 30
PARSES_SHOWN = 28


class Composing:
    """Making one checks the input; ``run`` does the work."""

    def __init__(self, data: Patches, start: Any, options: LearnOptions, state: RunState) -> None:
        """``start`` is the primitives, or the library of the attempt that is continued."""
        self.data, self.state = data, state
        if state.history is None:
            self.learner = Learner(data, start, options)
        else:
            search = Search(**state.history["search"])
            steps = [Step(**step) for step in state.history["steps"]]
            self.learner = Learner(data, start.primitives, options, start.layers, search, steps)

    @property
    def library(self) -> CompositionLibrary:
        library = self.learner.library
        library.metadata = {"data_size": self.state.settings["data.size"]}
        return library

    def finished(self) -> CompositionLibrary:
        return self.library.to(self.learner.device).describe_(self.data).cpu()

    def run(self, folder: Path, board: Board, save_seconds: float) -> dict[str, Any]:
        def save() -> None:
            board.flush()  # so that a resumed run's curves have no gap
            steps = [asdict(step) for step in self.learner.steps]
            history = {"search": asdict(self.learner.search), "steps": steps}
            self.state.save(self.library, history, folder)

        run_saving(self._recorded(board), save, save_seconds)
        save()
        return self._report(board)

    def draw(self, library: CompositionLibrary, folder: Path, board: Board) -> None:
        shown = self.data.some(PARSES_SHOWN)
        parses = library.to(self.learner.device).parse(shown)
        library.cpu()
        figures = library.figure(), tree_figure(library), parse_sheet(library, shown, parses)
        for name, figure in zip(PICTURES, figures, strict=True):
            save_picture(figure, folder / name)
            board.picture(f"final/{Path(name).stem}", figure)

    def _recorded(self, board: Board) -> Iterator[Step]:
        with tqdm(desc="starting", leave=False, disable=None, initial=board.step) as bar:
            for step in self.learner:
                board.step = step.number
                tag = f"layer_{step.layer}" + ("_repair" if step.stage == "repair" else "")
                values = {name: getattr(step, name) for name in ("log_ratio", "unmodelled", "size")}
                with uninterrupted():
                    board.scalars({f"{name}/{tag}": value for name, value in values.items()})
                if step.number % PICTURE_STEPS == 0 or self.learner.search.stage == "done":
                    figure = self.library.figure([step.layer])
                    board.picture(f"library/layer_{step.layer}", figure)
                bar.set_description_str(f"layer {step.layer}, {step.stage}", refresh=False)
                bar.set_postfix(size=step.size, unmodelled=f"{step.unmodelled:.2f}", refresh=False)
                bar.update()
                yield step

    def _report(self, board: Board) -> dict[str, Any]:
        learner, layers, lines = self.learner, [], []
        last = {step.layer: step for step in learner.steps if step.stage != "repair"}
        for number, layer in enumerate(learner.layers, 1):
            choices = int(((layer.types > 0).sum(2) > 1).sum())
            unmodelled = last[number].unmodelled
            facts = {"size": len(layer), "or_branches": choices, "unmodelled": unmodelled}
            layers.append(facts | asdict(layer.scale))
            lines.append(
                f"Layer {number}: {len(layer)} compositions with {choices} OR branches, in areas "
                f"of radius {layer.scale.radius:.3g}; {unmodelled:.0%} of the elements are clutter."
            )
        plain = {k: v for k, v in vars(learner.primitives).items() if isinstance(v, int | float)}
        board.text("report", "\n".join(lines))
        print(*lines, sep="\n")
        return {
            "log_ratio": learner.search.log_ratio,
            "iterations": len(learner.steps),
            "n_images": len(self.data),
            "device": str(learner.device),
            "primitives": {"name": learner.primitives.name, **plain},
            "layers": layers,
        }
