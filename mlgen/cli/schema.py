"""Every setting, with its type and default. docs/commands.md explains them."""

from dataclasses import dataclass, field

from hydra.core.config_store import ConfigStore

from mlgen.compositions.learning.search import LearnOptions
from mlgen.compositions.library import GROUPINGS
from mlgen.core.memory import Memory
from mlgen.templates.backgrounds.interface import GRF, Natural
from mlgen.templates.fitting.options import FitOptions
from mlgen.templates.models.mixture import FALSE_ALARMS
from mlgen.templates.scanning.detections import Scan

# The settings that name files. They are taken as typed, and saved as absolute paths.
PATH_KEYS = (
    "data.path",
    "data.root",
    "background.path",
    "study.test_root",
    "study.negatives",
    "study.library",
    "checkpoint",
    "primitives.checkpoint",
    "resume",
)


@dataclass
class DataConfig:
    path: str | None = None
    key: str | None = None
    size: list[int] | None = None


@dataclass
class TrainingDataConfig(DataConfig):
    """An experiment cuts its own patches from a data set."""

    root: str | None = None
    part: str | None = None
    count: int | None = None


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
class PosesConfig:
    scales: list[float] = field(default_factory=lambda: [1.0])
    rotations: list[float] = field(default_factory=lambda: [0.0])
    shifts: bool = False
    overhang: int = 0
    tidy: bool = True


@dataclass
class BackgroundConfig:
    """One schema for all backgrounds, so that a sweep over them can share ``path``."""

    name: str = Natural.name
    path: str | None = None
    fraction: float = Natural.fraction
    eta: float | None = Natural.eta
    bandwidth: float = GRF.bandwidth


@dataclass
class FitConfig:
    schedule: str | None = FitOptions.schedule
    shrinkage: float | None = FitOptions.shrinkage
    max_iter: int = FitOptions.max_iter
    tol: float = FitOptions.tol
    n_init: int = FitOptions.n_init
    chunk_size: int | None = FitOptions.chunk_size
    batch_size: int | None = FitOptions.batch_size
    kernel: str = FitOptions.kernel
    save_seconds: float = 10.0


@dataclass
class MemoryConfig:
    cpu: float = Memory.cpu
    cuda: float | None = Memory.cuda


@dataclass
class TrainConfig:
    data: TrainingDataConfig = field(default_factory=TrainingDataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    poses: PosesConfig = field(default_factory=PosesConfig)
    background: BackgroundConfig = field(default_factory=BackgroundConfig)
    fit: FitConfig = field(default_factory=FitConfig)
    memory: MemoryConfig = field(default_factory=MemoryConfig)
    study: StudyConfig = field(default_factory=StudyConfig)
    seed: int = 0
    device: str = "auto"
    resume: str | None = None


@dataclass
class ScoreConfig:
    checkpoint: str | None = None
    data: DataConfig = field(default_factory=DataConfig)
    device: str = "auto"
    chunk_size: int | None = None
    memory: MemoryConfig = field(default_factory=MemoryConfig)
    resume: str | None = None


@dataclass
class ImagesConfig:
    path: str | None = None
    key: str | None = None


@dataclass
class ScanConfig:
    min_scale: float = Scan.min_scale
    max_scale: float = Scan.max_scale
    rotations: list[float] = field(default_factory=lambda: list(Scan.rotations))
    overlap: float = Scan.overlap
    tile: int | None = Scan.tile


@dataclass
class PhotographsConfig:
    path: str | None = None


@dataclass
class DetectConfig:
    checkpoint: str | None = None
    data: ImagesConfig = field(default_factory=ImagesConfig)
    false_alarms: float = FALSE_ALARMS
    scan: ScanConfig = field(default_factory=ScanConfig)
    background: PhotographsConfig = field(default_factory=PhotographsConfig)
    overlays: int = 100
    device: str = "auto"
    resume: str | None = None


@dataclass
class SampleConfig:
    checkpoint: str | None = None
    n: int = 18
    seed: int = 0
    device: str = "auto"


@dataclass
class ComposeDataConfig(DataConfig):
    root: str | None = None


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
class LearnConfig:
    unmodelled: float = LearnOptions.unmodelled
    max_compositions: int = LearnOptions.max_compositions
    spare_iterations: int = LearnOptions.spare_iterations
    charge: float = LearnOptions.charge
    coverage: float = LearnOptions.coverage
    branches: int = LearnOptions.branches
    areas: int = LearnOptions.areas
    repair_iterations: int = LearnOptions.repair_iterations
    save_seconds: float = 10.0


@dataclass
class ComposeConfig:
    data: ComposeDataConfig = field(default_factory=ComposeDataConfig)
    primitives: PrimitivesConfig = field(default_factory=PrimitivesConfig)
    learn: LearnConfig = field(default_factory=LearnConfig)
    study: ComposeStudyConfig = field(default_factory=ComposeStudyConfig)
    seed: int = 0
    device: str = "auto"
    resume: str | None = None


@dataclass
class ParseConfig:
    checkpoint: str | None = None
    data: DataConfig = field(default_factory=DataConfig)
    groupings: int = GROUPINGS
    overlays: int = 32
    seed: int = 0
    device: str = "auto"
    resume: str | None = None


def register_schemas() -> None:
    store = ConfigStore.instance()
    store.store("train_schema", TrainConfig)
    store.store("score_schema", ScoreConfig)
    store.store("detect_schema", DetectConfig)
    store.store("sample_schema", SampleConfig)
    store.store("compose_schema", ComposeConfig)
    store.store("parse_schema", ParseConfig)
