"""From ``experiment=`` and the data settings to a study, with its patches read and cut."""

from pathlib import Path

from mlgen.cli.build import build_files
from mlgen.cli.schema import TrainConfig
from mlgen.core.errors import InputError
from mlgen.core.images.patches import Patches, as_patches
from mlgen.data.faces.face import Face
from mlgen.data.faces.london import fetch_london
from mlgen.data.faces.parts import PARTS, Part, cut_parts, cut_posed_noses
from mlgen.data.faces.sets import read_faces
from mlgen.data.folders import ImageFolder
from mlgen.data.patch_files import checked_size
from mlgen.data.windows import digests, random_windows
from mlgen.experiments.appearance import Eyes, Likelihoods, Mouths, NaturalPatches, Principal
from mlgen.experiments.coarse_faces import CoarseFaces
from mlgen.experiments.lfw import HeldOutFaces
from mlgen.experiments.noses import Noses
from mlgen.experiments.roc import Roc
from mlgen.experiments.study import Study
from mlgen.templates.backgrounds.photographs import Photographs, bundled_photographs
from mlgen.templates.models.sampling import seeded

PLAIN_STUDIES = {"eyes": Eyes, "likelihoods": Likelihoods, "mouths": Mouths, "pca": Principal}
MAX_CUT_PIXELS = 2**28
# A random stream that no fit draws from.
WINDOWS_STREAM = 2**31


def background_photographs(config: TrainConfig) -> Photographs | None:
    """None stands for all the bundled ones."""
    if config.background.path is not None:
        return ImageFolder(config.background.path)
    if config.study.name == "natural_patches" and config.data.root is not None:
        return ImageFolder(config.data.root)
    if config.study.name == "roc" and config.study.negatives is None:
        return bundled_photographs()[::2]  # the others give the negatives
    return None


def build_study(config: TrainConfig, photographs: Photographs | None) -> Study:
    name, data = config.study.name, config.data
    if data.root is not None and (name is None or data.path is not None):
        raise InputError(
            "data.root is the data set of an experiment=, and data.path is a set of patches; "
            "give data.root with an experiment, or data.path without data.root"
        )
    if name in ("roc", "noses") and data.path is not None:
        raise InputError(f"experiment={name} needs faces with landmarks; use data.root")
    match name:
        case None if data.path is None:
            return HeldOutFaces(checked_size(data.size))
        case None:
            return Study(build_files(data))
        case "noses":
            return _noses(config)
        case "roc":
            return _roc(config, photographs)
        case "coarse_faces":
            return _coarse_faces(config, photographs)
        case "natural_patches":
            return NaturalPatches(build_files(data) if data.path else _natural_patches(config))
        case _ if name in PLAIN_STUDIES:
            return PLAIN_STUDIES[name](build_files(data) if data.path else _parts(config))
    raise InputError(f"study.name={name}: choose a study with experiment=")


def _part(config: TrainConfig) -> Part:
    if config.data.part not in PARTS:
        raise InputError(f"data.part={config.data.part}: choose from {', '.join(PARTS)}")
    return PARTS[config.data.part].resized(checked_size(config.data.size))


def _faces(root: str | None, part: Part) -> list[Face]:
    found = read_faces(fetch_london() if root is None else Path(root), part.needed)
    if found.left_out:
        print(f"Photographs left out: {len(found.left_out)}.", *found.left_out[:5], sep="\n  ")
    return found.faces


def _parts(config: TrainConfig) -> Patches:
    part = _part(config)
    return as_patches(cut_parts(_faces(config.data.root, part), part).patches)


def _checked_count(key: str, count: int | None, pixels: int) -> int:
    if count is None or not 1 <= count <= MAX_CUT_PIXELS // pixels:
        raise InputError(f"{key}={count}: give from 1 to {MAX_CUT_PIXELS // pixels:,}")
    return count


def _noses(config: TrainConfig) -> Noses:
    if config.data.size is not None:
        raise InputError("experiment=noses cuts patches of mixed sizes; leave data.size out")
    count = _checked_count("data.count", config.data.count, 30 * 33)
    truth = cut_posed_noses(_faces(config.data.root, PARTS["noses"]), count, config.seed)
    return Noses(as_patches(truth.patches), truth)


def _natural_patches(config: TrainConfig) -> Patches:
    data = config.data
    photographs = bundled_photographs() if data.root is None else ImageFolder(data.root)
    size = checked_size(data.size) or (15, 15)
    count = _checked_count("data.count", data.count, size[0] * size[1])
    generator = seeded(config.seed, WINDOWS_STREAM)
    return as_patches(random_windows(photographs, size, count, generator).patches)


def _coarse_faces(config: TrainConfig, photographs: Photographs | None) -> CoarseFaces:
    path = config.study.library
    library = ImageFolder(path) if path else photographs or bundled_photographs()
    if config.data.path is not None:
        return CoarseFaces(build_files(config.data), library, [])
    part = _part(config)
    faces, (height, width) = _faces(config.data.root, part), part.size
    sizes = [part.size, (height * 5 // 4, width * 5 // 4), (2 * height, 2 * width)]
    own, *others = (cut_parts(faces, part.resized(size)).patches for size in sizes)
    return CoarseFaces(as_patches(own), library, others if config.model.resolution else [])


def _roc(config: TrainConfig, photographs: Photographs | None) -> Roc:
    study, part = config.study, _part(config)
    if config.poses != type(config.poses)() or config.model.size or config.model.resolution:
        raise InputError(
            "experiment=roc compares models of whole patches; leave poses and sizes out"
        )
    tests: Photographs
    if study.negatives is not None:
        tests = ImageFolder(study.negatives)
    else:
        tests = bundled_photographs()[slice(None) if config.background.path else slice(1, None, 2)]
    if shared := digests(tests) & digests(photographs or bundled_photographs()):
        raise InputError(
            f"{len(shared)} of the test photographs are also the background's; "
            "give study.negatives and background.path different photographs"
        )
    count = _checked_count("study.n_negatives", study.n_negatives, part.size[0] * part.size[1])
    negatives = random_windows(tests, part.size, count, seeded(config.seed, WINDOWS_STREAM))
    crops, test_crops = cut_parts(_faces(config.data.root, part), part), None
    if study.test_root is not None:
        test_crops = cut_parts(_faces(study.test_root, part), part)
    return Roc(as_patches(crops.patches), crops, test_crops, negatives, study.folds)
