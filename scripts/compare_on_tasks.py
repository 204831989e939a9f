"""Train on each task's few boxes, beside peers. docs/detection-studies.md has the results.

scripts/run python scripts/compare_on_tasks.py TASKS [--dlib PYTHON] [--only gradients head]

Each folder in TASKS holds train/, train.csv, and the same for test and tune.
"""

import argparse
import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import mean

import torch
from comparisons.box_peers import Finder, Split, train_dlib, train_opencv
from comparisons.trained_head import train_head

import mlgen
from mlgen.core.boxes import Ranking, assign
from mlgen.core.files import write_atomically

Figures = dict[str, float]
TABLES = {"ap50": "Average precision", "f1": "F1 at the method's own threshold"}
TABLES |= {"best_f1": "F1 at the best threshold", "train": "Seconds of training"}
TABLES |= {"scan": "Seconds of scanning"}


def of_mlgen(name: str, keep: Path | None, train: Split, test: Split) -> Figures:
    start = time.perf_counter()
    model = mlgen.Detector(
        front_end=mlgen.front_ends.Pretrained() if name == "pretrained" else None
    )
    mlgen.fit(model, train.images, boxes=train.boxes, device="cpu")
    trained = time.perf_counter()
    metrics = model.evaluate(test.images, test.boxes).metrics()
    metrics |= {"train": trained - start, "scan": time.perf_counter() - trained}
    if keep:
        mlgen.save(model, keep / f"{name}-{train.images.paths[0].parents[1].name}.pt")
    return metrics


def of_peer(learn: Callable[[Split], Finder], train: Split, test: Split) -> Figures:
    start, finder = time.perf_counter(), learn(train)
    trained, scores, hits = time.perf_counter(), [], []
    for image, truth in test:
        rows = finder.find(image)
        rows = rows[rows[:, 4].argsort(descending=True)]
        rows = rows[: max(100, int((rows[:, 4] > finder.threshold).sum()))]
        scores.append(rows[:, 4])
        hits.append(assign(rows[:, :4], truth) >= 0)
    summary = Ranking(torch.cat(scores), torch.cat(hits), len(test.boxes)).summary(finder.threshold)
    return summary | {"train": trained - start, "scan": time.perf_counter() - trained}


def print_tables(results: dict[str, dict[str, Figures]]) -> None:
    tasks = list(next(iter(results.values())))
    for key, title in TABLES.items():
        print(f"\n{title}\n{'':<14}" + "".join(f"{name:>12}" for name in results))
        for task in [*tasks, None]:
            cells = (
                own[task][key] if task else mean(each[key] for each in own.values())
                for own in results.values()
            )
            print(f"{task or 'mean':<14}" + "".join(f"{cell:>12.3f}" for cell in cells))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", type=Path)
    parser.add_argument("--split", choices=("test", "tune"), default="test")
    parser.add_argument("--dlib", type=Path, help="a Python that has dlib and NumPy")
    names = ["gradients", "pretrained", "head", "dlib", "opencv"]
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--keep", type=Path, help="a folder of finished cells and models")
    given = parser.parse_args()
    methods = {
        "gradients": partial(of_mlgen, "gradients", given.keep),
        "pretrained": partial(of_mlgen, "pretrained", given.keep),
        "head": partial(of_peer, train_head),
        "dlib": partial(of_peer, partial(train_dlib, given.dlib)),
        "opencv": partial(of_peer, train_opencv),
    }
    if not (tasks := sorted(path.parent for path in given.tasks.glob("*/train.csv"))):
        parser.error(f"no folder in {given.tasks} has a train.csv")
    if "dlib" in given.only and given.dlib is None:
        parser.error("give --dlib, or leave dlib out with --only")
    torch.set_num_threads(1)
    results: dict[str, dict[str, Figures]] = {name: {} for name in given.only}
    for name, own in results.items():
        for task in tasks:
            kept = given.keep and given.keep / f"{given.split}-{name}-{task.name}.json"
            if kept and kept.exists():
                own[task.name] = json.loads(kept.read_bytes())
                continue
            own[task.name] = methods[name](Split(task, "train"), Split(task, given.split))
            print(f"{name} on {task.name}: {own[task.name]['ap50']:.3f}", flush=True)
            if kept:
                write_atomically(kept, json.dumps(own[task.name]).encode())
    print_tables(results)


if __name__ == "__main__":
    main()
