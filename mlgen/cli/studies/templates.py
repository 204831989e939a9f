"""The studies of ``mlgen train``. Each is a class that checks its settings and cuts its patches."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from mlgen.cli.build import build_source
from mlgen.cli.schema import TrainConfig
from mlgen.core.errors import InputError
from mlgen.core.images.patches import Patches, Size, as_patches
from mlgen.core.seeds import Stream, seeded
from mlgen.data.faces.face import Face
from mlgen.data.faces.london import fetch_london
from mlgen.data.faces.parts import PARTS, Crops, Part, cut_parts, cut_posed_noses
from mlgen.data.faces.sets import read_faces
from mlgen.data.folders import ImageFolder
from mlgen.data.patch_files import checked_size
from mlgen.data.windows import RandomWindows, digests, random_windows
from mlgen.experiments.appearance import Eyes, Likelihoods, Mouths, NaturalPatches, Principal
from mlgen.experiments.coarse_faces import CoarseFaces
from mlgen.experiments.lfw import HeldOutFaces
from mlgen.experiments.noses import Noses
from mlgen.experiments.roc import Roc
from mlgen.experiments.study import Study
from mlgen.templates.backgrounds.photographs import Photographs, bundled_photographs
from mlgen.templates.poses.table import Poses

MAX_CUT_PIXELS = 2**28


class Setup:
    """No experiment: the user's patches, or the bundled faces."""

    def __init__(self, config: TrainConfig) -> None:
        self.config, self.data = config, config.data
        self.size = checked_size(config.data.size)
        path = config.background["path"]
        self.photographs = self.default_photographs() if path is None else ImageFolder(path)

    def default_photographs(self) -> Photographs | None:
        """For the background. None stands for all the bundled ones."""
        return None

    def background_fingerprint(self) -> str:
        """The bundled photographs never change, so they need none."""
        return self.photographs.fingerprint() if isinstance(self.photographs, ImageFolder) else ""

    def study(self) -> Study:
        return Study(self.files()) if self.data.path else HeldOutFaces(self.size)

    def files(self) -> Patches:
        return build_source(self.data, None if self.data.colour else 1).read_all()


class PartSetup(Setup):
    """An experiment on the user's patches, or on a part that is cut from faces."""

    kind: Callable[[Patches], Study]
    models: tuple[str, ...] = ("correlation",)
    needs_landmarks = False

    def __init__(self, config: TrainConfig) -> None:
        name, data = config.study.name, config.data
        has_front_end = any(value not in (None, "pixels") for value in config.front_end.values())
        if config.model.name not in self.models or has_front_end or data.colour:
            raise InputError(
                f"experiment={name} studies the paper's model on grey pixels; use "
                f"model={self.models[0]}, and leave front_end and data.colour out"
            )
        if self.needs_landmarks and data.path is not None:
            raise InputError(f"experiment={name} needs faces with landmarks; use data.root")
        super().__init__(config)

    def study(self) -> Study:
        return self.kind(self.files() if self.data.path else as_patches(self.cut()))

    def cut(self) -> Tensor:
        return self.crops(self.data.root).patches

    @property
    def part(self) -> Part:
        if self.data.part not in PARTS:
            raise InputError(f"data.part={self.data.part}: choose from {', '.join(PARTS)}")
        return PARTS[self.data.part].resized(self.size)

    def crops(self, root: str | None) -> Crops:
        return cut_parts(_faces(root, self.part), self.part)

    def windows(self, source: Photographs, size: Size, key: str, count: Any) -> RandomWindows:
        count = _checked_count(key, count, size[0] * size[1])
        return random_windows(source, size, count, seeded(self.config.seed, Stream.WINDOWS))


class NosesSetup(PartSetup):
    needs_landmarks = True

    def study(self) -> Study:
        if self.size is not None:
            raise InputError("experiment=noses cuts patches of mixed sizes; leave data.size out")
        count = _checked_count("data.count", self.data.count, 30 * 33)
        truth = cut_posed_noses(_faces(self.data.root, PARTS["noses"]), count, self.config.seed)
        return Noses(as_patches(truth.patches), truth)


class NaturalPatchesSetup(PartSetup):
    kind = NaturalPatches

    def default_photographs(self) -> Photographs | None:
        return None if self.data.root is None else ImageFolder(self.data.root)

    def cut(self) -> Tensor:
        photographs = self.default_photographs() or bundled_photographs()
        size = self.size or (15, 15)
        return self.windows(photographs, size, "data.count", self.data.count).patches


class CoarseFacesSetup(PartSetup):
    def study(self) -> Study:
        path = self.config.study.library
        library = ImageFolder(path) if path else self.photographs or bundled_photographs()
        if self.data.path is not None:
            return CoarseFaces(self.files(), library, [])
        faces, (height, width) = _faces(self.data.root, self.part), self.part.size
        sizes = [(height, width), (height * 5 // 4, width * 5 // 4), (2 * height, 2 * width)]
        own, *others = (cut_parts(faces, self.part.resized(size)).patches for size in sizes)
        return CoarseFaces(as_patches(own), library, others if self.config.model.resolution else [])


class RocSetup(PartSetup):
    needs_landmarks = True

    def default_photographs(self) -> Photographs | None:
        # The others give the negatives.
        return bundled_photographs()[::2] if self.config.study.negatives is None else None

    def study(self) -> Study:
        config, study, size = self.config, self.config.study, self.part.size
        if Poses(**vars(config.poses)) != Poses() or config.model.size or config.model.resolution:
            raise InputError("experiment=roc compares whole patches; leave poses and sizes out")
        unused = slice(None) if config.background["path"] else slice(1, None, 2)
        path = study.negatives
        tests: Any = ImageFolder(path) if path else bundled_photographs()[unused]
        if shared := digests(tests) & digests(self.photographs or bundled_photographs()):
            raise InputError(
                f"{len(shared)} of the test photographs are also the background's; "
                "give study.negatives and background.path different photographs"
            )
        negatives = self.windows(tests, size, "study.n_negatives", study.n_negatives)
        crops = self.crops(self.data.root)
        tested = self.crops(study.test_root) if study.test_root else None
        return Roc(as_patches(crops.patches), crops, tested, negatives, study.folds)


def _of_part(kind: type[Study], **members: Any) -> type[Setup]:
    return type(f"{kind.__name__}Setup", (PartSetup,), {"kind": kind, **members})


SETUPS: dict[str | None, type[Setup]] = {
    None: Setup,
    "coarse_faces": CoarseFacesSetup,
    "eyes": _of_part(Eyes),
    "likelihoods": _of_part(Likelihoods),
    "mouths": _of_part(Mouths),
    "natural_patches": NaturalPatchesSetup,
    "noses": NosesSetup,
    "pca": _of_part(Principal, models=("pca", "correlation")),
    "roc": RocSetup,
}


def setup_of(config: TrainConfig) -> Setup:
    name, data = config.study.name, config.data
    if name not in SETUPS:
        raise InputError(f"study.name={name}: choose a study with experiment=")
    if data.root is not None and (name is None or data.path is not None):
        raise InputError(
            "data.root is the data set of an experiment=, and data.path is a set of patches; "
            "give data.root with an experiment, or data.path without data.root"
        )
    return SETUPS[name](config)


def _faces(root: str | None, part: Part) -> list[Face]:
    found = read_faces(fetch_london() if root is None else Path(root), part.needed)
    if found.left_out:
        print(f"Photographs left out: {len(found.left_out)}.", *found.left_out[:5], sep="\n  ")
    return found.faces


def _checked_count(key: str, count: int | None, pixels: int) -> int:
    if count is None or not 1 <= count <= MAX_CUT_PIXELS // pixels:
        raise InputError(f"{key}={count}: give from 1 to {MAX_CUT_PIXELS // pixels:,}")
    return count
