"""The mirror, and scans that use the poses and priors which training learned."""

import csv
import math
from pathlib import Path

import numpy as np
import oracle
import pytest
import torch
from planted import random_model, textures
from scipy.special import logsumexp

import mlgen
from mlgen import Poses
from mlgen.backgrounds import IID
from mlgen.templates.scanning.layers import as_image


@pytest.mark.parametrize("size", [(5, 7), (5, 6)])
def test_mirrored_poses_have_the_oracle_s_scores(size, faces):
    model = random_model(0, size, Poses((1, 1.3), (0, 20, 90), True, 1, mirror=True))
    patches = [faces[0, :9, :10], faces[1, 3:11, 5:13], faces[2, 8:17, :10]]
    expected = oracle.log_ratios(model, patches)
    np.testing.assert_allclose(model(patches).detach(), expected, atol=1e-3)
    flipped = [logsumexp(list(oracle.terms(model, patch, True).values())) for patch in patches]
    posterior = model.posterior(patches)
    np.testing.assert_allclose(posterior.mirrored, np.exp(flipped - expected), atol=1e-3)
    np.testing.assert_allclose(posterior.templates.sum(1), 1, atol=1e-4)


def test_a_mirror_is_learned_undone_and_reported(command):
    rng = np.random.default_rng(0)
    (thing,), flipped = textures(rng, 1, (10, 12)), np.arange(40) % 4 == 0
    patches = np.where(flipped[:, None, None], thing[:, ::-1], thing)
    np.save("a.npy", patches := patches + 0.2 * rng.normal(size=patches.shape))
    command(
        "train",
        "data.path=a.npy",
        "poses.mirror=true",
        "model.n_templates=1",
        "background=iid",
        "hydra.run.dir=a",
    )
    model = mlgen.load("a")
    np.testing.assert_allclose(sorted(model.mirror_priors[0]), [0.25, 0.75], atol=1e-3)
    aligned = model.align(patches)[:, 0].numpy()
    assert aligned.std(0).mean() < 0.25

    command("score", "checkpoint=a", "data.path=a.npy", "hydra.run.dir=a")
    rows = csv.DictReader(Path("a/scores.csv").read_text().splitlines())
    found = np.array([row["mirrored"] == "1" for row in rows])
    assert len(set(found == flipped)) == 1


def scene_with(template, degrees, flip):
    pixels, support = oracle.warp(template[..., ::-1] if flip else template, 1, degrees)
    image = 0.1 * pixels.std() * np.random.default_rng(0).normal(size=(70, 80))
    image[20 : 20 + len(support), 30 : 30 + support.shape[1]][support] += pixels[0][support]
    return as_image(image, "scene"), 30 + (support.shape[1] - 1) / 2, 20 + (len(support) - 1) / 2


def test_a_scan_searches_the_trained_poses_with_their_priors():
    model = random_model(0, (16, 20), Poses(rotations=(0, 60), mirror=True), n_templates=1)
    model.rotation_priors[:], model.mirror_priors[:] = torch.tensor([[0.1, 0.9], [0.7, 0.3]])[
        :, None
    ]
    image, x, y = scene_with(model.templates[0].detach().double().numpy(), 60, True)
    best = model.scanner().detect(image, mlgen.Scan(), 0)[0][:1]
    assert (float(best.rotation), bool(best.mirrored), float(best.scale)) == (60, True, 1)
    assert math.dist((float(best.x), float(best.y)), (x, y)) < 1

    even = model.scanner().detect(image, mlgen.Scan(rotations=[60], mirror=True), 0)[0][:1]
    gain = math.log((0.1 + 0.9 * 2 * 0.9) * (0.1 + 0.9 * 2 * 0.3))
    assert float(best.log_ratio - even.log_ratio) == pytest.approx(gain, abs=1e-3)
    unmirrored = model.scanner().detect(image, mlgen.Scan(mirror=False), -math.inf)[0]
    assert float(unmirrored.log_ratio[0]) < float(best.log_ratio) / 2


def test_a_model_without_poses_scans_the_documented_ones():
    table = mlgen.Scan().table(mlgen.TemplateMixture(2, (5, 5)).scanner().trained)
    np.testing.assert_allclose(table.axes[0], 2 ** np.linspace(-1, 1, 9))
    assert table.axes[1:] == ((-15, 0, 15), (False,))
    assert (table.priors == 1).all()


def test_em_never_falls_with_a_mirror(faces):
    model = mlgen.TemplateMixture(2, (9, 9), Poses((1,), (0, 10), True, 1, mirror=True))
    report = mlgen.fit(model, faces[:30, ::2, ::2], IID(), max_iter=8, tol=0)
    assert np.diff(report.history[0].log_ratios).min() > -1e-4
