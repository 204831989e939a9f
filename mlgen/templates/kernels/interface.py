"""What EM asks of a kernel. A kernel sees a score's numbers and posed templates, and no model."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from mlgen.core.images.patches import Size
from mlgen.templates.scoring.chunks import Chunks
from mlgen.templates.scoring.parameters import Update
from mlgen.templates.scoring.score import Score
from mlgen.templates.scoring.statistics import Statistics
from mlgen.templates.scoring.windows import PosedTemplates


class Kernel(Protocol):
    """Works for one set of patches, which it keeps prepared if they fit the memory budget."""

    chunks: Chunks

    def __init__(self, chunks: Chunks) -> None: ...

    def statistics(
        self, score: Score, posed: PosedTemplates, part: Chunks, pull: bool = True
    ) -> Statistics:
        """The E step on ``part``, which is the kernel's ``chunks`` or comes from their ``of``.

        Without ``pull``, the statistics that only a template step reads may be left at zero.
        """

    def best_poses(
        self, posed: PosedTemplates, penalties: Callable[[Size], Tensor], lowest: float
    ) -> tuple[Tensor, ...]:
        """(N, P) merit, correlation, warp, place down and place across, group after group.

        A merit is the squared correlation, times the share of the warp that lies in the patch,
        plus the place's entry in the (Y, X) ``penalties`` for the patch's size. A correlation
        counts as no less than ``lowest``.
        """

    def driving(self, update: Update, repeats: bool) -> Update:
        """``update``, run as suits the kernel. It ``repeats`` if each call does the same work."""
