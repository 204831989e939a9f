"""Pictures of an evaluation: its curves, and its worst misses and false alarms."""

import math
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from PIL import Image

from mlgen.reporting.board import Board
from mlgen.reporting.figures import panels, save_picture
from mlgen.reporting.galleries import Section, gallery
from mlgen.templates.scanning.evaluation import Evaluation, Mistake

PICTURES = ("curve.png", "mistakes.png")


def publish_evaluation(evaluation: Evaluation, folder: Path, board: Board) -> dict[str, Any]:
    """Write its pictures, and return its metrics."""
    save_picture(_curves(evaluation), folder / PICTURES[0])
    save_picture(_mistakes(evaluation), folder / PICTURES[1])
    for name in PICTURES:
        with Image.open(folder / name) as saved:
            board.picture(f"final/{Path(name).stem}", saved)
    return evaluation.metrics()


def _curves(evaluation: Evaluation) -> Figure:
    figure, (axis,) = panels(1, 1, (5.0, 4.0))
    lines, names = [], []
    for kind, (label, own) in enumerate(evaluation.metrics()["labels"].items()):
        ranking = evaluation.ranking(kind)
        lines += axis.plot(ranking.recall.numpy(), ranking.precision.numpy())
        axis.plot(own["recall"], own["precision"], "o", color=lines[-1].get_color())
        names.append(f"{label}: {own['ap50']:.2f}")
    for text in axis.legend(lines, names, title="average precision", loc="lower left").get_texts():
        text.set_parse_math(False)
    axis.set(xlabel="recall", ylabel="precision", xlim=(0, 1.02), ylim=(0, 1.02))
    axis.set_title("Each dot is at the threshold", fontsize=10)
    return figure


def _mistakes(evaluation: Evaluation) -> Image.Image:
    kinds = {"Worst misses": evaluation.misses, "Worst false alarms": evaluation.false_alarms}
    return gallery(
        [
            Section(
                title + ": none" * (not own), [m.picture for m in own], list(map(_caption, own))
            )
            for title, own in kinds.items()
        ]
    )


def _caption(mistake: Mistake) -> str:
    score = f"log ratio {mistake.log_ratio:.0f}" if math.isfinite(mistake.log_ratio) else "no box"
    return f"{mistake.name[-16:]}\n{score}"
