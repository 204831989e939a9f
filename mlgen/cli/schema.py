"""Every setting, with its type and default. docs/commands.md explains them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, make_dataclass
from typing import Any

from mlgen.compositions.learning.search import LearnOptions
from mlgen.compositions.library import GROUPINGS
from mlgen.core.memory import Memory
from mlgen.templates.backgrounds.photographic import Natural
from mlgen.templates.backgrounds.simple import GRF
from mlgen.templates.fitting.options import FitOptions
from mlgen.templates.poses.table import Poses
from mlgen.templates.scanning.scan import Scan

TARGET = "_target_"
PLUG_INS = ("front_end", "background")
SAVE_SECONDS = ("save_seconds", float, 10.0)
NOT_IN_FIT = ("seed", "device", "start", "memory", "distributed", "validation")
# The settings that name files. They are taken as typed, and saved as absolute paths.
PATH_KEYS = {"checkpoint", "resume", "background.path", "primitives.checkpoint"}
PATH_KEYS |= {"data.path", "data.root", "data.validation", "data.boxes"}
PATH_KEYS |= {"study.test_root", "study.negatives", "study.library"}


def section(kind: Any) -> Any:
    return field(default_factory=kind)


def settings_of(kind: Any, *left_out: str, extra: Sequence[Any] = ()) -> Any:
    """A section with the fields and defaults of one of the library's own dataclasses."""
    lists: Any = {Sequence[float]: list[float], Sequence[float] | None: list[float] | None}
    kept = (f for f in fields(kind) if f.name not in left_out)
    own = [(f.name, lists.get(f.type, f.type), f.default) for f in kept]
    return section(make_dataclass(kind.__name__, [*own, *extra]))


@dataclass
class DataConfig:
    path: str | None = None
    key: str | None = None
    size: list[int] | None = None


@dataclass
class BoxedDataConfig(DataConfig):
    boxes: str | None = None
    labels: list[str] | None = None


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
    size: list[int] | None = None
    resolution: list[int] | None = None
    variance: bool = False
    one_sided: bool = True


@dataclass
class BackgroundConfig:
    """One schema for all backgrounds, so that a sweep over them can share ``path``."""

    name: str = Natural.name
    path: str | None = None
    fraction: float = Natural.fraction
    eta: float | None = Natural.eta
    bandwidth: float = GRF.bandwidth


@dataclass
class CommandConfig:
    """Sections that may name a class of the user's own are open to that class's arguments."""

    front_end: dict[str, Any] = section(lambda: {"name": None, TARGET: None})
    device: str = "auto"


@dataclass
class TrainConfig(CommandConfig):
    data: TrainingDataConfig = section(TrainingDataConfig)
    model: ModelConfig = section(ModelConfig)
    poses: Any = settings_of(Poses)
    background: dict[str, Any] = section(lambda: vars(BackgroundConfig()) | {TARGET: None})
    fit: Any = settings_of(FitOptions, *NOT_IN_FIT, extra=[SAVE_SECONDS])
    memory: Any = settings_of(Memory)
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
    memory: Any = settings_of(Memory)


@dataclass
class FindingConfig(CommandConfig):
    checkpoint: str | None = None
    threshold: float | None = None
    false_alarms: float | None = None
    scan: Any = settings_of(Scan)
    background: Any = settings_of(DataConfig, "key", "size")


@dataclass
class DetectConfig(FindingConfig):
    data: Any = settings_of(DataConfig, "size")
    top_k: int | None = None
    format: str | None = None
    overlays: int = 100
    resume: str | None = None


@dataclass
class EvaluateConfig(FindingConfig):
    data: Any = settings_of(BoxedDataConfig, "size")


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
    data: Any = settings_of(DataConfig, extra=[("root", str | None, None)])
    primitives: PrimitivesConfig = section(PrimitivesConfig)
    learn: Any = settings_of(LearnOptions, "seed", "device", extra=[SAVE_SECONDS])
    study: ComposeStudyConfig = section(ComposeStudyConfig)
    seed: int = 0
    resume: str | None = None


@dataclass
class ParseConfig(ReadingConfig):
    groupings: int = GROUPINGS
    overlays: int = 32
    seed: int = 0


KINDS = (
    TrainConfig,
    ScoreConfig,
    DetectConfig,
    EvaluateConfig,
    SampleConfig,
    ComposeConfig,
    ParseConfig,
)
SCHEMAS = {kind.__name__.removesuffix("Config").lower(): kind for kind in KINDS}


def owner_of(experiment: str) -> str:
    """Both commands that learn take experiment= from one folder."""
    return "compose" if experiment in ("cats", "digits", "letters") else "train"
