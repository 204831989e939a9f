"""Every setting, with its type and default. docs/commands.md explains them.

Nothing here imports torch, so that help and a mistyped setting are answered at once. A test keeps
the sections that mirror the library's own classes equal to them.
"""

from dataclasses import dataclass, field
from typing import Any

TARGET = "_target_"
PLUG_INS = ("front_end", "background")
# The settings that name files. They are taken as typed, and saved as absolute paths.
PATH_KEYS = {"checkpoint", "resume", "background.path", "primitives.checkpoint"}
PATH_KEYS |= {"data.path", "data.root", "data.validation", "data.boxes"}
PATH_KEYS |= {"study.test_root", "study.negatives", "study.library"}


def section(kind: Any) -> Any:
    return field(default_factory=kind)


@dataclass
class PosesConfig:
    scales: list[float] = section(lambda: [1.0])
    rotations: list[float] = section(lambda: [0.0])
    shifts: bool = False
    overhang: int = 0
    tidy: bool = True
    mirror: bool = False
    circle: bool = False
    max_shift: float = 0.09
    refine: bool = True
    paper_scales: bool = False


@dataclass
class FitConfig:
    max_iter: int = 100
    tol: float | None = None
    n_init: int = 1
    schedule: str | None = None
    chunk_size: int | None = None
    shrinkage: float | None = None
    kernel: str = "auto"
    batch_size: int | None = None
    save_seconds: float = 10.0


@dataclass
class MemoryConfig:
    cpu: float = 256
    cuda: float | None = None


@dataclass
class SearchConfig:
    min_scale: float | None = None
    max_scale: float | None = None
    rotations: list[float] | None = None
    mirror: bool | None = None


@dataclass
class ScanConfig(SearchConfig):
    overlap: float | None = None
    tile: int | None = None


@dataclass
class LearnConfig:
    unmodelled: float = 0.1
    max_compositions: int = 48
    spare_iterations: int = 30
    charge: float | None = None
    coverage: float = 0.98
    branches: int | None = None
    novelty: float | None = None
    areas: int | None = None
    repair_iterations: int = 20
    save_seconds: float = 10.0


@dataclass
class PathConfig:
    path: str | None = None


@dataclass
class WholeDataConfig(PathConfig):
    key: str | None = None


@dataclass
class EvaluatedDataConfig(WholeDataConfig):
    boxes: str | None = None
    labels: list[str] | None = None


@dataclass
class DataConfig(WholeDataConfig):
    size: list[int] | None = None


@dataclass
class BoxedDataConfig(DataConfig):
    boxes: str | None = None
    labels: list[str] | None = None


@dataclass
class ComposedDataConfig(DataConfig):
    root: str | None = None


@dataclass
class TrainingDataConfig(BoxedDataConfig):
    """An experiment cuts its own patches from a data set."""

    root: str | None = None
    part: str | None = None
    count: int | None = None
    colour: bool = False
    validation: Any = None  # a path, or a share


@dataclass
class StudyConfig:
    name: str | None = None
    test_root: str | None = None
    negatives: str | None = None
    n_negatives: int = 4740
    folds: int = 10
    library: str | None = None


@dataclass
class ModelConfig:
    name: str = "correlation"
    n_templates: int | str = 8
    n_clusters: int | str | None = None
    rank: int | None = 1
    size: list[int] | None = None
    resolution: list[int] | None = None
    variance: bool = False
    one_sided: bool = True


@dataclass
class BackgroundConfig:
    """One schema for all backgrounds, so that a sweep over them can share ``path``."""

    name: str = "natural"
    path: str | None = None
    fraction: float = 0.02
    eta: float | None = None
    bandwidth: float = 5.0


@dataclass
class CommandConfig:
    """Sections that may name a class of the user's own are open to that class's arguments."""

    front_end: dict[str, Any] = section(lambda: {"name": None, TARGET: None})
    device: str = "auto"


@dataclass
class TrainConfig(CommandConfig):
    data: TrainingDataConfig = section(TrainingDataConfig)
    model: ModelConfig = section(ModelConfig)
    poses: Any = section(PosesConfig)
    background: dict[str, Any] = section(lambda: vars(BackgroundConfig()) | {TARGET: None})
    fit: Any = section(FitConfig)
    memory: Any = section(MemoryConfig)
    study: StudyConfig = section(StudyConfig)
    seed: int = 0
    resume: str | None = None


@dataclass
class ReadingConfig(CommandConfig):
    """For the commands that go through images with a checkpoint."""

    checkpoint: str | None = None
    data: Any = section(DataConfig)
    resume: str | None = None


@dataclass
class ScoreConfig(ReadingConfig):
    chunk_size: int | None = None
    memory: Any = section(MemoryConfig)


@dataclass
class AlignConfig(ScoreConfig):
    pass


@dataclass
class FindingConfig(CommandConfig):
    checkpoint: str | None = None
    threshold: float | None = None
    false_alarms: float | None = None
    scan: Any = section(ScanConfig)
    background: Any = section(PathConfig)


@dataclass
class DetectConfig(FindingConfig):
    data: Any = section(WholeDataConfig)
    top_k: int | None = None
    format: str | None = None
    overlays: int = 100
    resume: str | None = None


@dataclass
class EvaluateConfig(FindingConfig):
    data: Any = section(EvaluatedDataConfig)


@dataclass
class SampleConfig(CommandConfig):
    checkpoint: str | None = None
    n: int = 18
    seed: int = 0


@dataclass
class ComposeStudyConfig:
    name: str | None = None
    font: str = "DejaVuSans"


@dataclass
class PrimitivesConfig:
    """What is left out takes the source's own default."""

    name: str = "gradient"
    spacing: float | None = None
    threshold: float | None = None
    n_types: int | None = None
    checkpoint: str | None = None


@dataclass
class ComposeConfig(CommandConfig):
    data: Any = section(ComposedDataConfig)
    primitives: PrimitivesConfig = section(PrimitivesConfig)
    learn: Any = section(LearnConfig)
    study: ComposeStudyConfig = section(ComposeStudyConfig)
    seed: int = 0
    resume: str | None = None


@dataclass
class ParseConfig(ReadingConfig):
    groupings: int | None = None
    scan: Any = section(SearchConfig)
    overlays: int = 32
    seed: int = 0


KINDS = (
    TrainConfig,
    ScoreConfig,
    AlignConfig,
    DetectConfig,
    EvaluateConfig,
    SampleConfig,
    ComposeConfig,
    ParseConfig,
)
SCHEMAS = {kind.__name__.removesuffix("Config").lower(): kind for kind in KINDS}


def owner_of(experiment: str) -> str:
    """Both commands that learn take experiment= from one folder."""
    return "compose" if experiment in ("animals", "cats", "digits", "letters") else "train"
