import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from planted_parts import PlantedParts
from sklearn.datasets import load_digits
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mlgen
from mlgen.data.letters import render_letters
from mlgen.experiments import libraries as studies

QUICK = [
    "learn.spare_iterations=0",
    "learn.repair_iterations=4",
    "learn.areas=80",
    "learn.max_compositions=6",
]


def metrics(folder):
    return json.loads(Path(folder, "metrics.json").read_text())


def save_images(folder, images):
    for name, image in images.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.asarray(image)).save(Path(folder, name))


@pytest.fixture
def points(tmp_path):
    tables = PlantedParts(0).draw(30)[0]
    named = {f"=scene {index}": table.numpy() for index, table in enumerate(tables)}
    np.savez(tmp_path / "points.npz", **named, empty=np.array([]))
    return ["data.path=points.npz", "primitives=points"]


def test_a_folder_is_composed_parsed_and_sampled(command, refusal):
    letters = render_letters(side=96)
    images = {"b/$x^$ é字.PNG": letters[23], "a.png": letters[14], "blank.png": 0 * letters[0]}
    save_images("my shapes, [1]", images)
    data = "data.path=my shapes, [1]"
    assert "Layer 3" in command("compose", data, "data.size=[48,48]", *QUICK, "hydra.run.dir=run")
    events = EventAccumulator("run").Reload()
    assert {"library/layer_3", "final/tree", "final/parses"} < set(events.Tags()["images"])
    assert {"log_ratio/layer_1", "size/layer_3_repair"} < set(events.Tags()["scalars"])

    command("parse", "checkpoint=run", data, "overlays=2", "hydra.run.dir=parsed")
    parses, features = (
        json.loads(Path("parsed/parses.json").read_text()),
        np.load("parsed/features.npy"),
    )
    assert [entry["name"] for entry in parses] == sorted(images)
    assert [len(entry["trees"]) for entry in parses] == [1, 1, 0]
    root = parses[0]["trees"][0]["root"]
    assert (root["x"], root["y"]) == pytest.approx((47.5, 47.5), abs=6)  # in the file's pixels
    objects, parts = (pd.read_csv(f"parsed/{name}.csv") for name in ("objects", "parts"))
    assert objects["name"].tolist() == parts["name"].unique().tolist() == sorted(images)[:2]
    rows, columns = np.nonzero(letters[14].numpy() < 128)
    ink = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
    np.testing.assert_allclose(objects.loc[0, "x0":"y1"].to_list(), ink, atol=5)
    assert parts.loc[0, ["x", "y"]].tolist() == pytest.approx([root["x"], root["y"]], abs=0.01)
    assert not parts.duplicated(["name", "part"]).any()
    expected = mlgen.load("run")(mlgen.read_patches("my shapes, [1]", (48, 48)))
    np.testing.assert_allclose(features, expected, atol=1e-3)
    assert len(list(Path("parsed/overlays").glob("*.png"))) == 2

    command("sample", "checkpoint=run/library.pt", "n=3", "hydra.run.dir=samples")
    assert set(np.load("samples/samples.npy")[:, 0]) == {0, 1, 2}
    assert "earlier result" in refusal("parse", "checkpoint=run", data, "hydra.run.dir=parsed")
    assert "earlier result" in refusal("compose", data, "hydra.run.dir=run")
    assert "mlgen parse" in refusal("score", "checkpoint=run", data)
    assert "mlgen compose" in refusal("train", "resume=run")


def test_a_killed_run_on_own_points_resumes_to_the_same_library(command, refusal, points):
    settings = ["compose", *points, "learn.spare_iterations=10", "learn.repair_iterations=4"]
    settings += ["device=cpu"]
    arguments = [*settings, "learn.save_seconds=0.05", "hydra.run.dir=killed"]
    process = subprocess.Popen([sys.executable, "-m", "mlgen", *arguments])
    while not Path("killed/state.pt").exists():
        assert process.poll() is None
        time.sleep(0.01)
    time.sleep(0.2)
    process.send_signal(signal.SIGKILL)
    assert process.wait() != 0
    assert not Path("killed/library.pt").exists()

    assert "learn.branches" in refusal("compose", "resume=killed", "learn.branches=1")
    command("compose", "resume=killed", "device=cpu")
    command(*settings, "hydra.run.dir=whole")
    first, second = (mlgen.load(folder).state_dict() for folder in ("killed", "whole"))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    steps = [event.step for event in EventAccumulator("killed").Reload().Scalars("size/layer_1")]
    assert steps == list(range(1, len(steps) + 1))

    command("parse", "checkpoint=whole", points[0], "overlays=1", "hydra.run.dir=parsed")
    parses = json.loads(Path("parsed/parses.json").read_text())
    assert parses[0]["name"] == "=scene 0"
    assert parses[-1] == {"name": "empty", "n_primitives": 0, "trees": []}


def test_the_letters_study(command, monkeypatch):
    monkeypatch.setattr(studies, "JITTERED_ALPHABETS", 1)
    command("compose", "experiment=letters", *QUICK, "hydra.run.dir=run")
    found = metrics("run")
    assert len(found["layers"]) == 3
    assert found["with_top_model"] - found["distinct"] == sum(len(s) - 1 for s in found["shared"])
    assert found["pooled_accuracy"] > 0.7
    assert found["top_model_naming"] < found["top_model_accuracy"]  # six models are shared


def test_the_digits_study(command):
    digits = load_digits(n_class=3)
    np.savez("digits.npz", images=digits.images[:60], labels=digits.target[:60])
    data = ["data.path=digits.npz", "data.size=[24,24]"]
    command("compose", "experiment=digits", *data, *QUICK, "hydra.run.dir=run")
    assert min(metrics("run")["pooled_accuracy_10"], metrics("run")["hog_accuracy_10"]) > 0.8


def test_the_cats_study_learns_from_the_cats_alone(command):
    alphabets = [render_letters(side=40, jitter_seed=seed) for seed in range(5)]
    for name, letter in (("CatHead", 14), ("DuckHead", 23)):
        save_images("heads", {f"{name}/{n}.png": each[letter] for n, each in enumerate(alphabets)})
    command("compose", "experiment=cats", "data.root=heads", *QUICK, "hydra.run.dir=run")
    found = metrics("run")
    assert (found["n_images"], found["primitives"]["name"]) == (5, "gradient")
    assert found["pooled_accuracy"] > 0.8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("compose", "data.path is not set"),
        ("compose data.path=blank.npy", "hardly any edges"),
        ("compose data.path=blank.npy primitives=points", "no .npz of points"),
        ("compose data.path=wrong.npz primitives=points", "table in"),
        (
            "compose data.path=points.npz primitives=points primitives.n_types=2",
            "points.npz has an unknown",
        ),
        ("compose data.path=points.npz primitives=points primitives.spacing=2", "has no"),
        ("compose experiment=letters learn.unmodelled=2", "learn.unmodelled"),
        ("compose experiment=letters primitives.spacing=0", "primitives.spacing"),
        ("compose experiment=letters study.font=Comic", "DejaVuSerif"),
        ("compose experiment=letters seed=-1", "seed"),
        ("compose experiment=digits data.path=blank.npy", "lacks labels"),
        ("compose experiment=cats", "data.root"),
        ("compose experiment=nope", "choose from animals, cats, digits, letters"),
        ("compose experiment=eyes", "use mlgen train"),
        ("train experiment=letters", "use mlgen compose"),
        ("parse data.path=blank.npy", "checkpoint is not set"),
        ("parse checkpoint=model.pt data.path=blank.npy", "use mlgen score"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(refusal, points, arguments, message):
    np.save("blank.npy", np.ones((3, 20, 20)))
    np.savez("wrong.npz", table=np.ones((4, 2)))
    mlgen.save(mlgen.TemplateMixture(1, (4, 4)), "model.pt")
    assert message in refusal(*arguments.split(), "hydra.run.dir=run")
    assert not Path("run").exists()
