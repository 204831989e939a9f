"""From boxes to counts, through the commands and the docs' examples."""

import csv
import json
import shlex
from pathlib import Path

import pytest
from pages import blocks
from PIL import Image
from planted_things import scenes, thing
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mlgen
from mlgen.data.boxes.writing import write_boxes


def rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def test_the_readme_counts_coins(command, refusal):
    exec(blocks("README.md", "python")[0], {})
    for line in blocks("README.md", "sh")[0].splitlines():
        command(*shlex.split(line, comments=True)[1:])
    assert rows("found/counts.csv") == [{"name": "coins.png", "label": "coin", "count": "24"}]
    assert EventAccumulator("found").Reload().Tags()["images"] == ["overlays/00000"]
    exec(blocks("docs/detection.md", "python")[0], names := {})
    assert len(names["found"]) == 24

    Image.new("L", (80, 80)).save("photos/=blank.png")
    detect = ["detect", "checkpoint=run", "data.path=photos"]
    assert "nearest candidate" in command(*detect, "threshold=9999", "hydra.run.dir=none")
    assert [(r["name"], r["count"]) for r in rows("none/counts.csv")] == [
        ("'=blank.png", "0"),
        ("coins.png", "0"),
    ]
    assert "earlier result" in refusal(*detect, "hydra.run.dir=found")
    assert "choose from coco" in refusal(*detect, "format=kitti")
    assert "not both" in refusal(*detect, "threshold=1", "false_alarms=1")
    Path("photos/z.png").write_text("not a picture")
    assert "z.png" in refusal(*detect)
    assert "its own shifts" in refusal("train", "model=detector", "poses=nose")
    assert "model=detector" in refusal("train", "data.path=photos", "data.boxes=boxes.csv")
    assert "allows shifts" in refusal("train", "fit.schedule=exact", "poses=nose")
    assert "whole number, or auto" in refusal("train", "model.n_templates=many")


def test_annotations_beside_the_images_are_used_and_evaluate_agrees_with_coco(command):
    coco = pytest.importorskip("faster_coco_eval")
    labels = ["arrow", "ring"]
    for seed, (form, folder) in enumerate([("voc", "voc"), ("coco", "test")]):
        Path(folder).mkdir()
        images, boxes = scenes(seed, 2, labels)
        for index, image in enumerate(images):
            Image.fromarray(image).save(f"{folder}/{index}.png")
        boxes.corners[::5] += 13 * seed  # some true boxes are off, so that the score is not 1
        names = [f"{name}.png" for name in boxes.names]
        named = mlgen.Boxes(names, boxes.labels, boxes.corners, dict.fromkeys(names, (180, 240)))
        write_boxes(named, [0] * len(names), labels, form, Path())
    assert "from 12 boxes" in command("train", "model=detector", "data.path=voc", "hydra.run.dir=a")
    assert json.loads(Path("a/metrics.json").read_text())["labels"].keys() == set(labels)
    given = "checkpoint=a", "data.path=test"
    command("evaluate", *given, "data.boxes=coco.json", "hydra.run.dir=b")
    command("detect", *given, "top_k=200", "format=coco", "hydra.run.dir=c")

    truth = coco.COCO("coco.json")
    found = truth.loadRes(json.loads(Path("c/coco.json").read_text())["annotations"])
    (reference := coco.COCOeval_faster(truth, found, "bbox")).run()
    assert 0.3 < reference.stats[1] < 0.9
    ours = json.loads(Path("b/metrics.json").read_text())["ap50"]
    assert ours == pytest.approx(reference.stats[1], abs=0.01)
    assert len(mlgen.read_boxes("c/detections.csv")) == len(found.anns)


@pytest.mark.usefixtures("few_false_alarms")
def test_subfolders_of_crops_are_classes_when_they_are_named(command):
    for kind in ("arrow", "ring", "bar"):
        Path("crops", kind).mkdir(parents=True)
        thing(kind).save(f"crops/{kind}/0.png")
    settings = "data.path=crops", "data.labels=[ring,arrow]", "background=grf"
    command("train", "model=detector", *settings, "hydra.run.dir=run")
    found = mlgen.load("run").detect(scenes(0, 1, ["arrow", "ring"])[0], top_k=6)[0]
    order = (found.y // 90 * 240 + found.x).argsort()
    assert [found.labels[kind] for kind in found.label[order]] == ["arrow", "ring"] * 3
