import csv
import json
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock
from PIL import Image
from planted import random_model
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mlgen
from mlgen.cli.main import config_folder
from mlgen.reporting.board import Board

QUICK = ("background=iid", "model.n_templates=2", "fit.max_iter=3")


def events(folder):
    return EventAccumulator(str(folder), {"images": 0, "scalars": 0}).Reload()


def rows(folder):
    with Path(folder, "scores.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_same_model(first, second):
    models = (mlgen.load(folder).state_dict() for folder in (first, second))
    torch.testing.assert_close(*models, rtol=0, atol=0)


def test_the_default_run_learns_faces(command, tmp_path):
    printed = command("train")
    (folder,) = (tmp_path / "outputs").glob("*/*")
    assert f"Results: {folder}" in printed
    assert f"tensorboard --logdir {shlex.quote(str(folder))}" in printed
    assert {"model.pt", "state.pt", "templates.png"} < {path.name for path in folder.iterdir()}
    metrics = json.loads((folder / "metrics.json").read_text())
    assert metrics["held_out_auc"] > 0.9
    assert metrics["max_correlation"] < 0.98
    assert min(metrics["rates"]) > 1

    board = events(folder)
    for stage in metrics["history"]:
        logged = [event.value for event in board.Scalars(f"log_ratio/{stage['stage']}")]
        assert logged == pytest.approx(stage["log_ratios"])
    assert board.Scalars("weights/07")[-1].value == pytest.approx(metrics["weights"][7])
    assert board.Scalars("rates/00")[-1].value == pytest.approx(metrics["rates"][0])
    assert len(board.Images("templates")) > 3
    assert board.Images("final/correlations")
    assert board.PluginTagToContent("hparams")


@pytest.mark.parametrize(
    "choice",
    sorted(
        f"{path.parent.name}={path.stem}"
        for group in ("model", "poses", "background")
        for path in (config_folder() / group).glob("*.yaml")
    ),
)
@pytest.mark.usefixtures("few_false_alarms")
def test_every_config_trains_and_scores(command, face_folder, choice, device):
    data = (f"data.path={face_folder}", f"device={device}")
    count = "model.n_clusters=2" if choice == "model=clusters" else QUICK[1]
    command("train", count, QUICK[2], *data, "data.size=[14,14]", choice, "hydra.run.dir=run")
    command("score", "checkpoint=run/model.pt", *data, "hydra.run.dir=run")
    expected = mlgen.load("run")(mlgen.read_patches(face_folder, (14, 14))).tolist()
    assert [float(row["log_ratio"]) for row in rows("run")] == pytest.approx(expected, abs=1e-3)
    if choice == "poses=nose":
        assert mlgen.load("run").poses == mlgen.Poses.nose()
        assert events("run").Images("final/pose_priors")


def test_a_sweep_runs_every_job(command, face_folder):
    command(
        "train", "-m", "background=iid,grf", f"background.path={face_folder}", "hydra.sweep.dir=s"
    )
    assert mlgen.load("s/0").sigmas.max() < mlgen.load("s/1").sigmas.min()


@pytest.mark.parametrize("name", ["a b", "a,b", "[1] (x)", "é=ü", "it's", '"q"', "${x}", "2024"])
def test_paths_work_as_typed(command, face_folder, tmp_path, name):
    face_folder.rename(tmp_path / name)
    out = "out " + name.replace("$", "")
    command("train", *QUICK, f"data.path={name}", f"hydra.run.dir={out}")
    command("train", f"resume={out}", "hydra.run.dir=again")
    command("score", f"checkpoint={out}/model.pt", f"data.path={name}", "hydra.run.dir=scores")
    assert len(rows("scores")) == 20


def test_a_leading_tilde_is_the_home_folder(command, face_folder, monkeypatch):
    monkeypatch.setenv("HOME", str(face_folder.parent))
    command("train", *QUICK, "data.path=~/faces", "hydra.run.dir=~/run")
    assert (face_folder.parent / "run" / "model.pt").exists()


def test_scores_give_poses_in_the_inputs_pixels_and_keep_names_as_text(command, tmp_path):
    model = random_model(0, (9, 9), mlgen.Poses(rotations=(0, 90), shifts=True, refine=False))
    mlgen.save(model, "model.pt")
    patch = np.zeros((14, 16), np.float32)
    patch[2:11, 6:15] = np.rot90(model.templates[2, 0].detach())
    names = ["+1.tif", "-a.tif", "=SUM(A1).tif", "@b.tif", 'sub/é, "x".tif']
    (tmp_path / "in" / "sub").mkdir(parents=True)
    for name in names:
        Image.fromarray(np.kron(patch, np.ones((2, 3), np.float32))).save(tmp_path / "in" / name)
    command("score", "checkpoint=model.pt", "data.path=in", "data.size=[14,16]", "hydra.run.dir=o")
    assert [row["name"] for row in rows("o")] == [*("'" + name for name in names[:4]), names[4]]
    row = rows("o")[0]
    assert list(row) == ["name", "log_ratio", "template", "scale", "rotation", "x", "y"]
    assert [float(value) for value in list(row.values())[2:]] == [2, 1, 90, 31, 12.5]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("train fit.max_iter=abc", "fit.max_iter"),
        ("train fit.max_iter=0", "fit.max_iter"),
        ("train fit.maxiter=3", "fit.maxiter"),
        ("train background=nope", "choose from clutter, grf, iid, natural"),
        ("train data.size=[3", "data.size"),
        ("train data.size=[3]", "data.size"),
        ("train data.size=[300,300]", "data.size"),
        ("train model.size=[30,30]", "model.size"),
        ("train model.n_templates=76", "model.n_templates"),
        ("train poses=shifts poses.overhang=99", "poses.overhang"),
        ("train poses.scales=[0]", "poses.scales"),
        ("train device=cuda:99", "device=cpu"),
        ("train data.path=nowhere", "nowhere does not exist"),
        ("train background.path=nowhere", "nowhere does not exist"),
        ("train resume=nowhere", "state.pt"),
        ("train experiment=nope", "choose from coarse_faces"),
        ("train data.root=x", "experiment="),
        ("train experiment=roc data.path=x", "data.root"),
        ("train experiment=eyes data.root=nowhere", "nowhere does not exist"),
        ("train experiment=natural_patches background=iid data.count=50", "natural or clutter"),
        ("train model=pca poses=nose", "model=pca"),
        ("train model.resolution=[30,30]", "resolution"),
        ("sample", "checkpoint"),
        ("score data.path=x", "checkpoint"),
        ("fit", "train, score"),
    ],
)
def test_bad_settings_get_one_line_and_leave_nothing(refusal, tmp_path, arguments, words):
    assert words in refusal(*arguments.split())
    assert not list(tmp_path.glob("outputs/*/*"))


def test_no_earlier_result_is_overwritten(command, refusal, face_folder):
    score = ("score", "checkpoint=run", f"data.path={face_folder}", "hydra.run.dir=run")
    command("train", *QUICK, "hydra.run.dir=run")
    command(*score)
    before = contents("run")
    assert "earlier result" in refusal("train", "seed=1", "hydra.run.dir=run")
    assert "earlier result" in refusal(*score)
    assert "earlier result" in refusal("train", "resume=run", "fit.tol=0", "hydra.run.dir=run")
    assert "already finished" in command("train", "resume=run", "hydra.run.dir=run")
    assert contents("run") == before


def test_two_commands_do_not_share_a_folder(refusal):
    Path("run/.mlgen").mkdir(parents=True)
    with FileLock("run/.mlgen/lock"):
        assert "another mlgen command" in refusal("train", *QUICK, "hydra.run.dir=run")


@pytest.mark.parametrize("kill", [signal.SIGKILL, signal.SIGINT], ids=["SIGKILL", "SIGINT"])
def test_a_killed_run_resumes_to_the_same_model(command, face_folder, kill, device):
    settings = f"""train data.path={face_folder.name} data.size=[14,14] poses=nose background=grf
        model.n_templates=3 fit.max_iter=40 fit.tol=0 fit.n_init=2 device={device}""".split()
    process = subprocess.Popen(
        [sys.executable, "-m", "mlgen", *settings, "fit.save_seconds=0.1", "hydra.run.dir=killed"],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while not Path("killed/state.pt").exists():
        assert process.poll() is None
        time.sleep(0.01)
    time.sleep(0.2)
    process.send_signal(kill)
    assert process.wait() != 0
    assert not Path("killed/model.pt").exists()
    assert mlgen.load("killed/state.pt").templates.shape[0] == 3

    command(*settings, "hydra.run.dir=whole")
    command(*settings, "resume=killed", "hydra.run.dir=elsewhere")
    command("train", "resume=killed", f"device={device}")
    for folder in ("killed", "elsewhere"):
        assert_same_model(folder, "whole")
        assert [event.step for event in events(folder).Scalars("rates/00")] == list(range(1, 161))


def test_a_finished_run_is_extended_in_a_new_folder(command):
    command("train", "background=grf", "fit.max_iter=2", "hydra.run.dir=short")
    before = contents("short")
    command("train", "resume=short", "fit.max_iter=6", "hydra.run.dir=longer")
    command("train", "background=grf", "fit.max_iter=6", "hydra.run.dir=whole")
    assert_same_model("longer", "whole")
    assert contents("short") == before


def test_resuming_refuses_other_settings_and_other_data(command, refusal, face_folder):
    command("train", *QUICK, f"data.path={face_folder}", "seed=3", "hydra.run.dir=run")
    assert "has seed=3" in refusal("train", "resume=run", "seed=0")
    assert "poses.shifts" in refusal("train", "resume=run", "poses=shifts")
    moved = face_folder.rename("moved")
    command("train", "resume=run", "data.path=moved", "hydra.run.dir=again")
    (moved / "00.png").unlink()
    assert "differ" in refusal("train", "resume=run", "data.path=moved")


@pytest.mark.parametrize(
    "name", ["train", "score", "detect", "evaluate", "sample", "compose", "parse"]
)
def test_help_lists_the_settings(command, capsys, name):
    assert name in command("--help")
    with pytest.raises(SystemExit) as stop:
        command(name, "--help")
    assert stop.value.code == 0
    assert re.search(r"^(checkpoint|resume): null", capsys.readouterr().out, re.MULTILINE)


def test_a_quickly_resumed_board_s_file_sorts_last(tmp_path):
    for step in (0, 1):
        Board(tmp_path, step).close()
    assert len({file.name.split(".")[3] for file in tmp_path.iterdir()}) == 2  # their seconds
