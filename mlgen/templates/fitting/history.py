"""What EM remembers. A list of stage results is enough to continue a run."""

from dataclasses import dataclass
from typing import Any

from mlgen.templates.scoring.parameters import Parameters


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
