import os
from pathlib import Path

import numpy as np
import pytest
import torch
from planted import random_model
from torch import nn

import mlgen


@pytest.fixture
def saved(tmp_path):
    mlgen.save(random_model(0, (20, 20), mlgen.Poses.nose()), tmp_path / "model.pt")
    return tmp_path / "model.pt"


def on_the_sphere(templates):
    rows = templates.detach().flatten(1)
    return rows.mean(1).abs().max() < 1e-6 and (rows.norm(dim=1) - 1).abs().max() < 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_model_comes_back_whole_on_the_cpu(faces, tmp_path, dtype, device):
    model = mlgen.TemplateMixture(3, (21, 21), mlgen.Poses(rotations=(-5, 5))).to(device, dtype)
    mlgen.fit(model, faces, mlgen.backgrounds.GRF(), device=device)
    model.metadata["note"] = {"any": ["plain", 1]}
    mlgen.save(model, tmp_path / "new" / "model.pt")
    random_state = torch.get_rng_state()
    loaded = mlgen.load(tmp_path / "new")
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(loaded.state_dict(), model.cpu().state_dict(), rtol=0, atol=0)
    assert torch.equal(loaded(faces), model(faces))
    assert loaded.metadata == model.metadata
    assert torch.load(tmp_path / "new" / "model.pt", weights_only=True)["version"] == 4


def test_a_checkpoint_trains_inside_another_module(saved, faces, device):
    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.filter = nn.Conv2d(1, 1, 3, padding=1)
            self.scorer = mlgen.load(saved)

        def forward(self, images):
            return self.scorer(self.filter(images))

    network = Classifier().to(device)
    images = torch.tensor(faces[:4, None], device=device).float()
    before = network(images).mean()
    (-before).backward()
    assert network.filter.weight.grad.abs().sum() > 0
    torch.optim.SGD(network.scorer.parameters(), lr=0.002).step()
    after = network(images).mean()
    assert after > before
    assert not on_the_sphere(network.scorer.templates)

    parameter = network.scorer.templates
    assert network.scorer.project_().templates is parameter
    assert on_the_sphere(parameter)
    torch.testing.assert_close(network(images).mean(), after)

    parameter.data.mul_(2).add_(1)
    mlgen.save(network.scorer, saved)
    assert on_the_sphere(torch.load(saved, weights_only=True)["state_dict"]["templates"])


def rewrite(**changes):
    return lambda path: torch.save(torch.load(path) | changes, path)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[content.index(torch.load(path)["state_dict"]["templates"].numpy().tobytes())] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:2000]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (flip_a_bit, "damaged"),
        (rewrite(version=5), "upgrade mlgen"),
        (rewrite(kind="other"), "upgrade mlgen"),
        (rewrite(config={}), "damaged"),
        (lambda path: torch.save(torch.zeros(3), path), "not an mlgen checkpoint"),
        (lambda path: torch.save(nn.Linear(1, 1), path), "not an mlgen checkpoint"),
        (Path.unlink, "does not exist"),
    ],
)
def test_a_bad_checkpoint_is_named(saved, damage, words):
    damage(saved)
    with pytest.raises(mlgen.InputError, match=rf"model\.pt .*{words}"):
        mlgen.load(saved)


def test_a_failed_save_leaves_the_old_file(saved, monkeypatch):
    before = saved.read_bytes()
    broken, unsafe, good = (random_model(1, (5, 5)) for _ in range(3))
    broken.templates.data[0] = torch.nan
    unsafe.metadata["score"] = np.float32(1)
    for model, words in ((broken, "NaN"), (unsafe, "metadata"), (nn.Linear(1, 1), "Linear")):
        with pytest.raises(mlgen.InputError, match=words):
            mlgen.save(model, saved)

    def full_disk(descriptor):
        raise OSError("no space")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        mlgen.save(good, saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]
