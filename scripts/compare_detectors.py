"""Measure the detector beside the plain model and HOG. docs/detection.md has the results.

scripts/run python scripts/compare_detectors.py DATA [--only eyes held_out photographs alarms]
"""

import argparse
from pathlib import Path

import numpy as np
from comparisons.crops import Methods
from comparisons.photographs import false_alarm_rates, find_eyes
from comparisons.tasks import Tasks, cats_task, face_tasks, halves, lfw_task

import mlgen
from mlgen.backgrounds import Clutter, Natural
from mlgen.data.faces.face import Face
from mlgen.data.faces.parts import PARTS, cut_parts
from mlgen.data.faces.sets import read_faces

FOLDERS = ("imm", "london", "kodak", "bsd68", "animal_faces")
ASKED = (0.5, 2.0, 10.0)


def faces(data: Path, name: str) -> list[Face]:
    return read_faces(data / name, ["mouth"]).faces


def compare(data: Path, tasks: Tasks) -> dict[str, float]:
    """Print the percentage missed against photographs' windows / against the hard negatives."""
    height, width = next(iter(tasks.values()))[0].test.shape[2:]
    background, negatives = (mlgen.ImageFolder(data / name) for name in ("kodak", "bsd68"))
    methods = Methods((height, width), background, negatives)
    results = [methods.miss_rates(splits) for splits in tasks.values()]
    print(f"{'':<20}" + "".join(f"{title:>15}" for title in (*tasks, "mean", "second half")))
    means = {}
    for name in results[0]:
        rates = [100 * result[name] for result in results]
        means[name] = float(np.mean([rate.mean() for rate in rates]))
        second = np.mean([rate[len(rate) // 2 :].mean() for rate in rates])
        cells = ["{:.1f} / {:.1f}".format(*rate.mean(0)) for rate in rates]
        cells += [f"{means[name]:.2f}", f"{second:.2f}"]
        print(f"{name:<20}" + "".join(f"{cell:>15}" for cell in cells), flush=True)
    return means


def eyes(data: Path) -> None:
    compare(data, face_tasks(faces(data, "imm"), faces(data, "london"), PARTS["eyes"]))


def held_out(data: Path) -> None:
    mouths = face_tasks(faces(data, "imm"), faces(data, "london"), PARTS["mouths"])
    means = [
        compare(data, tasks) for tasks in (mouths, lfw_task(), cats_task(data / "animal_faces"))
    ]
    for name in means[0]:
        print(
            f"{name:<20}{np.mean([each[name] for each in means]):>8.2f} over mouths, LFW and cats"
        )


def photographs(data: Path) -> None:
    first, second = halves(faces(data, "imm"))
    for title, pairs in (
        ("IMM's other people", [(first, second), (second, first)]),
        ("London", [(faces(data, "london"), first + second)]),
    ):
        found, stray = [], []
        for training, test in pairs:
            model = mlgen.Detector()
            background = Clutter(mlgen.ImageFolder(data / "kodak"))
            mlgen.fit(model, cut_parts(training, PARTS["eyes"]).patches, background)
            frontal = [face for face in test if face.image.stem[3] not in "34"]
            hits, others = find_eyes(model, frontal)
            found += hits
            stray += others
        print(
            f"Trained on {title}: {sum(found)} of {len(found)} right eyes. Boxes on neither eye: "
            f"{np.mean(stray):.2f} a picture, and at most {max(stray)}.",
            flush=True,
        )


def alarms(data: Path) -> None:
    crops = cut_parts(faces(data, "imm"), PARTS["eyes"]).patches
    print(f"{'asked for, a megapixel':<24}" + "".join(f"{rate:>8.2f}" for rate in ASKED))
    for title, source in (("Kodak", mlgen.ImageFolder(data / "kodak")), ("bundled", None)):
        detector, plain = mlgen.Detector(), mlgen.TemplateMixture(8, (30, 40))
        mlgen.fit(detector, crops, Clutter(source))
        mlgen.fit(plain, crops, Natural(source))
        plain.calibrate_(source)
        for name, model in (("detector", detector), ("correlation", plain)):
            rates = false_alarm_rates(model, mlgen.ImageFolder(data / "bsd68"), ASKED)
            print(f"{f'{name}, {title}':<24}" + "".join(f"{r:>8.2f}" for r in rates), flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (eyes, held_out, photographs, alarms)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help=f"a folder that holds {', '.join(FOLDERS)}")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    if missing := [name for name in FOLDERS if not (arguments.data / name).is_dir()]:
        parser.error(f"{arguments.data} lacks {', '.join(missing)}")
    for name in arguments.only:
        print(f"\n{name}")
        parts[name](arguments.data)


if __name__ == "__main__":
    main()
