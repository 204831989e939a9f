"""Classes and configs of the user's own, through the command line."""

import csv
import shutil
import sys
from pathlib import Path

import numpy as np
import own_parts
import pytest
import torch
from PIL import Image
from skimage import data

import mlgen

TARGET = "front_end._target_=own_parts.Edges"
QUICK = "data.path=faces", "model.n_templates=2", "fit.max_iter=2", "fit.tol=0"


def rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def test_a_front_end_trains_scores_scans_and_samples(command, refusal, face_folder, faces):
    own = TARGET, "+front_end.filters=6"
    command("train", *QUICK, *own, "background=grf", "hydra.run.dir=run")
    model = mlgen.load("run", front_end=own_parts.Edges(6))
    assert model.templates.shape == (2, 6, 12, 12)

    command("score", "checkpoint=run", "data.path=faces", *own, "hydra.run.dir=run")
    scores = [float(row["log_ratio"]) for row in rows("run/scores.csv")]
    np.testing.assert_allclose(scores, model(faces[:20]).detach(), rtol=1e-5)
    command("sample", "checkpoint=run", *own, "hydra.run.dir=run")
    assert np.load("run/samples.npy").shape == (18, 24, 24)

    scene = data.grass()[:90, :130] // 4 + 90
    scene[30:55, 52:77] = faces[3]
    Image.fromarray(scene).save("scene.png")
    Image.fromarray(data.gravel()[:120, :120]).save("gravel.png")
    scan = "data.path=scene.png", "background.path=gravel.png", "false_alarms=50"
    command("detect", "checkpoint=run", *scan, *own, "hydra.run.dir=run")
    best = rows("run/detections.csv")[0]
    assert (float(best["x"]), float(best["y"])) == (63.5, 41.5)
    assert "front_end._target_=" in refusal("score", "checkpoint=run", "data.path=faces")


def test_resuming_runs_no_code_that_a_file_names(command, refusal, face_folder):
    own = TARGET, "background._target_=own_parts.Stripes"
    numbers = "+front_end.filters=3", "+background.level=0.5"
    command("train", *QUICK, *own, *numbers, "hydra.run.dir=short")
    command("train", *QUICK, *own, *numbers, "fit.max_iter=4", "hydra.run.dir=whole")
    longer = "train", "resume=short", "fit.max_iter=4"
    for given, missing in (own, own[::-1]):
        assert f"give {missing} again" in refusal(*longer, given)
    command(*longer, *own, "hydra.run.dir=longer")
    whole, resumed = (mlgen.load(run, own_parts.Edges(3)) for run in ("whole", "longer"))
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict())

    state = torch.load("short/state.pt")
    state["training"]["settings"]["front_end.filters"] = [{"_target_": "os.mkdir", "path": "ran"}]
    torch.save(state, "short/state.pt")
    assert "front_end.filters" in refusal(*longer, *own)
    assert not Path("ran").exists()


def test_own_configs_and_modules_beside_the_run(command, face_folder, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    shutil.copy(own_parts.__file__, "beside_the_run.py")
    for group, text in {
        "front_end": "_target_: beside_the_run.Edges\nfilters: 5",
        "background": "_target_: beside_the_run.Stripes\nlevel: 2.0",
    }.items():
        Path("conf", group).mkdir(parents=True)
        Path("conf", group, "mine.yaml").write_text(text)
    mine = "front_end=mine", "background=mine", "hydra.run.dir=run"
    command("train", "--config-dir", "conf", *QUICK, *mine)
    assert mlgen.load("run", own_parts.Edges(5)).templates.shape[1] == 5


def test_gradients_are_a_choice_for_any_mixture(command, face_folder):
    command("train", *QUICK, "front_end=gradients", "background=grf", "hydra.run.dir=run")
    assert mlgen.load("run").templates.shape == (2, 8, 8, 8)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("front_end._target_=nowhere.Edges", "nowhere.Edges could not be made"),
        (f"{TARGET} +front_end.wrong=1", "wrong"),
        ("background._target_=own_parts.Edges", "subclass of Background"),
        ("+front_end.filters=3", "no setting front_end.filters"),
        ("background.fracton=0.1", "fracton"),
        ("background.fraction=much", "fraction"),
        (f"{TARGET} +front_end.channels=3", "data.colour"),
        ("front_end=gradients model=pca", "front_end"),
        ("fit.max_iter=0", "fit.max_iter=0: give 1 or more"),
        ("memory.cpu=0", "memory.cpu=0"),
        ("poses.rotations=[1,1]", "poses.rotations=[1.0,1.0]"),
        ("model.size=[1,5]", "model.size=[1,5]"),
        ("data.size=[1,5]", "data.size=[1,5]"),
    ],
)
def test_mistakes_are_named_as_settings(refusal, face_folder, settings, words):
    message = refusal("train", *QUICK, *settings.split())
    assert words in message
    assert "`" not in message
