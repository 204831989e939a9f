"""Held-out log ratios, which tools compare runs by."""

import json
import shlex
from pathlib import Path

import numpy as np
import oracle
import pytest
from omegaconf import OmegaConf
from pages import blocks
from planted import textures
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mlgen

KEY = "validation_log_ratio"


def metrics(folder):
    return json.loads(Path(folder, "metrics.json").read_text())


def test_it_is_the_iid_stage_s_log_ratio_under_any_background(command, faces):
    np.save("a.npy", faces[:30, ::2, ::2])
    np.save("b.npy", np.concatenate([held := faces[30:40, ::2, ::2], 0 * held[:1]]))
    settings = "data.path=a.npy", "data.validation=b.npy", "model.n_templates=2"
    for background in ("iid", "grf"):
        command("train", *settings, f"background={background}", f"hydra.run.dir={background}")
    expected = oracle.log_ratios(mlgen.load("iid"), held).mean()
    assert metrics("iid")[KEY] == metrics("grf")[KEY] == pytest.approx(expected, abs=1e-3)
    (event,) = EventAccumulator("grf").Reload().Scalars(f"final/{KEY}")
    assert event.value == pytest.approx(expected, abs=1e-3)

    command("train", *settings, "model=pca", "background=grf", "hydra.run.dir=pca")
    mlgen.fit(
        pca := mlgen.PrincipalTemplates(2, (13, 13)), np.load("a.npy"), mlgen.backgrounds.IID()
    )
    assert metrics("pca")[KEY] == pytest.approx(pca(held).mean().item(), abs=1e-3)


def test_a_share_is_never_trained_on_and_is_the_same_for_every_seed(command):
    np.save("a.npy", np.random.default_rng(0).normal(size=(10, 20, 20)))
    settings = "data.path=a.npy", "data.validation=0.2", "model.n_templates=8", "background=iid"
    command("train", "-m", *settings, "seed=0,1", "hydra.sweep.dir=s")
    first, second = metrics("s/0"), metrics("s/1")
    assert (first["n_patches"], first["n_validation"]) == (8, 2)
    assert first[KEY] < 0 < first["log_ratio"]  # each template has learned one patch by heart
    assert first[KEY] == pytest.approx(second[KEY], rel=1e-3)


@pytest.mark.slow
def test_the_documented_sweep_does_not_pick_too_few(command):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    rng = np.random.default_rng(0)
    np.save(
        "crops.npy",
        textures(rng, 4, (8, 8))[np.arange(160) % 4] + 0.5 * rng.normal(size=(160, 8, 8)),
    )
    (line,) = (block for block in blocks("docs/commands.md", "sh") if "optuna" in block)
    arguments = shlex.split(line.replace("\\\n", " ").replace("=crops", "=crops.npy"))[1:]
    command(*arguments, "background=grf", "hydra.sweeper.sampler.seed=0", "hydra.sweep.dir=s")
    tried = {len(m["weights"]): m[KEY] for m in map(metrics, Path("s").glob("[0-9]*"))}
    results = OmegaConf.load("s/optimization_results.yaml")
    assert min(tried) < 4 <= results.best_params["model.n_templates"]
    assert results.best_value == max(tried.values())


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("data.validation=1.5", "data.validation=1.5"),
        ("data.validation=0.001", "data.validation=0.001"),
        ("data.validation=nowhere", "does not exist"),
        ("data.validation=small.npy", "data.size=[25,25]"),
    ],
)
def test_a_bad_one_is_refused_before_training(refusal, face_folder, setting, words):
    np.save("small.npy", np.random.default_rng(0).random((3, 9, 9)))
    assert words in refusal(
        "train", "data.path=faces", "background=iid", setting, "hydra.run.dir=a"
    )
    assert not Path("a/state.pt").exists()
