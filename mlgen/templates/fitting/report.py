"""What a fit did: the stage results that are enough to continue it, and a report in words."""

from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
from torch import Tensor

from mlgen.templates.scoring.chunks import Chunks
from mlgen.templates.scoring.frames import Frames
from mlgen.templates.scoring.parameters import Parameters
from mlgen.templates.sphere import correlations


@dataclass(frozen=True)
class StageResult:
    """The iterations of one stage, in which the background deviations are fixed."""

    restart: int
    stage: str
    round: int  # counts from 0 in a stage that repeats
    parameters: Parameters  # after the last iteration
    log_ratios: tuple[float, ...] = ()  # the mean over patches before each update; it never falls
    final: float | None = None  # the mean after the last update, if this stage ended its restart

    def converged(self, tol: float) -> bool:
        return len(self.log_ratios) > 1 and abs(self.log_ratios[-1] - self.log_ratios[-2]) < tol

    def as_dict(self) -> dict[str, Any]:
        return vars(self) | {"parameters": self.parameters.as_dict()}

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "StageResult":
        fields: dict[str, Any] = saved | {"parameters": Parameters(**saved["parameters"])}
        return cls(**fields)


MERGED_CORRELATION = 0.98
EMPTIED_PATCHES = 0.5


@dataclass(frozen=True)
class Diagnosis:
    emptied: list[int]  # templates whose weight is worth less than half a patch
    merged: list[tuple[int, int]]  # pairs of templates that are nearly the same
    max_correlation: float | None  # between any two templates
    unused_warps: list[tuple[float, float]]  # (scale, rotation) too large for every patch


def diagnose(parameters: Parameters, chunks: Chunks) -> Diagnosis:
    emptied = parameters.weights * len(chunks.patches) < EMPTIED_PATCHES
    first, second = np.triu_indices(len(emptied), 1)
    alike = correlations(parameters.templates, parameters.templates).numpy()[first, second]
    merged = alike > MERGED_CORRELATION
    used = np.any([chunks.places.fits(group.size) for group in chunks.patches.groups], axis=0)
    unused = [] if isinstance(chunks, Frames) else compress(chunks.poses.warps, ~used)
    return Diagnosis(
        emptied=emptied.nonzero()[:, 0].tolist(),
        merged=list(zip(first[merged].tolist(), second[merged].tolist(), strict=True)),
        max_correlation=float(alike.max()) if len(alike) else None,
        unused_warps=[(scale, angle) for scale, angle, mirrored in unused if not mirrored],
    )


@dataclass(frozen=True)
class FitReport:
    log_ratio: float  # the fitted model's mean over the training patches
    restart: int  # the one that was kept
    history: list[StageResult]  # of every restart
    converged: bool  # whether every stage of the kept restart met the tolerance
    n_patches: int
    n_flat: int  # patches that were left out
    eta: float | None  # the roughness that the natural background reached
    diagnosis: Diagnosis
    validation: Tensor | None  # the held-out patches' log ratios, at the end of the first stage

    @property
    def restart_log_ratios(self) -> list[float]:
        return [result.final for result in self.history if result.final is not None]

    def __str__(self) -> str:
        steps = sum(len(r.log_ratios) for r in self.history if r.restart == self.restart)
        ending = "converged" if self.converged else "stopped at max_iter"
        lines = [
            f"Mean log ratio {self.log_ratio:.2f} on {self.n_patches} patches; "
            f"{ending} after {steps} iterations."
        ]
        if len(self.restart_log_ratios) > 1:
            finals = ", ".join(f"{value:.2f}" for value in self.restart_log_ratios)
            lines.append(f"Kept restart {self.restart} (counting from 0) of: {finals}.")
        if self.n_flat:
            lines.append(f"Flat patches left out: {self.n_flat}.")
        if self.eta is not None:
            lines.append(f"The smooth background reached eta = {self.eta:.2f}.")
        return "\n".join(lines + self._findings())

    def _findings(self) -> list[str]:
        found, lines = self.diagnosis, []
        if found.emptied:
            lines.append(
                f"Templates that emptied (weight under half a patch): "
                f"{', '.join(map(str, found.emptied))}. Fewer templates would score as well."
            )
        if found.merged:
            pairs = ", ".join(f"{first} and {second}" for first, second in found.merged[:10])
            more = f", and {len(found.merged) - 10} more pairs" if len(found.merged) > 10 else ""
            lines.append(
                f"Templates merged (correlation above {MERGED_CORRELATION}): {pairs}{more}."
            )
        if not lines:
            lines.append("No template emptied or merged.")
        if found.unused_warps:
            warps = ", ".join(f"{scale:g} at {angle:g} deg" for scale, angle in found.unused_warps)
            lines.append(
                f"Too large for every patch, and so never used: scale {warps}. "
                "Use smaller templates or a larger overhang to use them."
            )
        return lines
