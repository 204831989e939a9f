"""Runs that span processes: torchrun on loopback, and a sweep through submitit's local mode."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from states import comparable

import mlgen
from mlgen.core.images.patches import as_patches
from mlgen.data.letters import render_letters

SETTINGS = ["poses=shifts", "model.size=[9,9]", "model.n_templates=3", "background=grf"]
SETTINGS += ["fit.tol=0", "device=cpu"]


def torchrun(folder, *arguments):
    launch = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    launch += ["--local-addr=127.0.0.1"]
    return subprocess.Popen(
        [sys.executable, "-m", "torch.distributed.run", *launch, "-m", "mlgen", *arguments],
        cwd=folder,
        env=os.environ | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def assert_same_model(first, second):
    states = (comparable(mlgen.load(run).state_dict()) for run in (first, second))
    torch.testing.assert_close(*states, rtol=1e-3, atol=1e-4)


@pytest.fixture
def odd_faces(tmp_path, faces):
    """Two processes get 11 and 10 of them."""
    np.save(tmp_path / "faces.npy", faces[:21, ::2, ::2])
    return f"data.path={tmp_path / 'faces.npy'}"


@pytest.mark.parametrize("count", [2, 3, 7])
def test_shards_are_even_and_hold_each_patch_once(count):
    patches = as_patches([np.full((2 + index % 5 // 2, 2), index) for index in range(23)])
    shards = [[int(p[0, 0, 0]) for p in patches.shard(r, count).unstacked()] for r in range(count)]
    assert sorted(np.concatenate(shards)) == list(range(23))
    assert np.ptp(list(map(len, shards))) == 1


def test_a_job_with_a_killed_rank_ends_and_resumes_to_one_process_s_model(
    command, tmp_path, odd_faces
):
    options = [odd_faces, *SETTINGS, "fit.max_iter=30", "fit.save_seconds=0"]
    command("train", *options, "hydra.run.dir=alone")

    job = torchrun(tmp_path, "train", *options, "hydra.run.dir=shared")
    workers = []
    try:
        while not (tmp_path / "shared/state.pt").exists():
            assert job.poll() is None, job.communicate()[0]
            time.sleep(0.01)
        workers = psutil.Process(job.pid).children()
        next(w for w in workers if w.environ()["RANK"] == "1").send_signal(signal.SIGKILL)
        job.communicate(timeout=60)  # a rank that waited for the other would take hours
    finally:
        for process in (*workers, job):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    assert job.returncode != 0
    assert not (tmp_path / "shared/model.pt").exists()

    job = torchrun(tmp_path, "train", "resume=shared", "device=cpu", "fit.save_seconds=10")
    printed = job.communicate()[0]
    assert job.returncode == 0, printed
    assert_same_model(tmp_path / "alone", tmp_path / "shared")
    metrics = json.loads((tmp_path / "shared/metrics.json").read_text())
    assert (metrics["processes"], metrics["n_patches"], metrics["iterations"]) == (2, 21, 60)
    assert printed.count("Results:") == 1
    assert [path.name for path in tmp_path.glob("outputs/*/*")] == []


def test_ranks_write_the_rows_of_one_process_in_its_order(command, tmp_path, faces):
    mlgen.fit(model := mlgen.TemplateMixture(2, (25, 25)), faces[:20], mlgen.backgrounds.IID())
    mlgen.save(model, tmp_path / "model.pt")
    np.save(tmp_path / "scenes.npy", [np.hstack(faces[n : n + 3]) for n in range(5)])
    options = ["detect", "checkpoint=model.pt", "data.path=scenes.npy", "top_k=2", "device=cpu"]
    options += ["scan.min_scale=1", "scan.max_scale=1", "overlays=2"]
    job = torchrun(tmp_path, *options, "hydra.run.dir=shared")
    command(*options, "hydra.run.dir=alone")
    printed = job.communicate(timeout=120)[0]
    assert (job.returncode, printed.count("Results:")) == (0, 1), printed
    alone, shared = (pd.read_csv(tmp_path / run / "detections.csv") for run in ("alone", "shared"))
    assert alone["name"].unique().tolist() == list(range(5))
    pd.testing.assert_frame_equal(shared, alone, atol=1e-2)
    assert len(list((tmp_path / "shared/overlays").iterdir())) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "table"), [("score", "scores.csv"), ("align", "scores.csv"), ("parse", "parts.csv")]
)
def test_the_other_commands_are_divided_too(name, table, command, tmp_path, faces):
    if name == "parse":
        images = render_letters()[:7]
        model = mlgen.compose(images, areas=100, spare_iterations=2, repair_iterations=1)
    else:
        images, model = faces, mlgen.TemplateMixture(2, (21, 21), mlgen.Poses(shifts=True))
        mlgen.fit(model, faces[:20], mlgen.backgrounds.IID())
    mlgen.save(model, tmp_path / "model.pt")
    np.save(tmp_path / "images.npy", images)
    options = [name, "checkpoint=model.pt", "data.path=images.npy", "device=cpu"]
    job = torchrun(tmp_path, *options, "hydra.run.dir=shared")
    command(*options, "hydra.run.dir=alone")
    printed = job.communicate(timeout=120)[0]
    assert job.returncode == 0, printed
    alone, shared = (pd.read_csv(tmp_path / run / table) for run in ("alone", "shared"))
    assert alone["name"].nunique() == len(images)
    pd.testing.assert_frame_equal(shared, alone, atol=1e-2)


def fit_as_rank(rank, folder, faces):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    with pytest.raises(mlgen.InputError, match="different patches"):
        fit_in_ways(faces[rank:], True)
    torch.save(fit_in_ways(faces, True), f"{folder}/{rank}.pt")
    torch.distributed.destroy_process_group()


def fit_in_ways(faces, distributed):
    patches, states = [face[i % 3 :: 2, i % 4 :: 2] for i, face in enumerate(faces)], []
    for options in ({"schedule": "paper", "kernel": "torch"}, {"batch_size": 15, "n_init": 2}):
        model = mlgen.TemplateMixture(3, (9, 9), mlgen.Poses.nose())
        options |= {"max_iter": 3, "tol": 0, "device": "cpu", "distributed": distributed}
        mlgen.fit(model, patches, mlgen.backgrounds.GRF(), **options)
        states.append(model.state_dict())
    return states


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_library_fit_is_shared_between_processes(tmp_path, faces):
    expected = fit_in_ways(faces[:25], False)
    torch.multiprocessing.start_processes(
        fit_as_rank, (tmp_path, faces[:25]), 2, start_method="fork"
    )
    leader, follower = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(leader, follower, rtol=0, atol=0)
    torch.testing.assert_close(comparable(leader), comparable(expected), rtol=1e-3, atol=1e-4)


def test_sharing_needs_a_process_group(faces):
    with pytest.raises(mlgen.InputError, match="init_process_group"):
        mlgen.fit(mlgen.TemplateMixture(2, (25, 25)), faces, distributed=True)


def test_torchrun_refuses_a_sweep(refusal, monkeypatch):
    for name, value in {"TORCHELASTIC_RUN_ID": "a", "RANK": "0", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    assert "start a sweep without it" in refusal("train", "-m", "seed=0,1")


def test_a_sweep_runs_through_submitit(command, tmp_path, odd_faces):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    options = [odd_faces, *SETTINGS, "fit.max_iter=2"]
    command(
        "train", "-m", "hydra/launcher=submitit_local", *options, "seed=4", "hydra.sweep.dir=all"
    )
    command("train", *options, "seed=4", "hydra.run.dir=alone")
    assert_same_model(tmp_path / "all/0", tmp_path / "alone")
