"""Patches that stay on disk, the memory budget, and mini-batches."""

import itertools
import json
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image
from planted import pair_up, plant, random_model
from states import comparable

import mlgen
from mlgen import Memory, Poses
from mlgen.backgrounds import GRF, IID, Natural
from mlgen.core.images import storage
from mlgen.core.images.patches import Patches, as_patches
from mlgen.core.images.storage import LazyStack
from mlgen.templates.backgrounds.simple import DrawnOnce
from mlgen.templates.fitting.steps.mini_batches import blend


@pytest.fixture
def little_memory(monkeypatch):
    """Makes a few dozen faces count as a large set."""

    def apply():
        monkeypatch.setattr(storage, "HELD_BYTES", 5000)
        monkeypatch.setattr(storage, "BATCH_PIXELS", 5000)

    return apply


def fitted(patches, model=None, background=None, **options):
    model = model or mlgen.TemplateMixture(3, (24, 24), Poses(shifts=True))
    mlgen.fit(model, patches, background or IID(), **{"max_iter": 4, "tol": 0} | options)
    return model


class ReadOnce(torch.utils.data.IterableDataset):
    def __init__(self, items):
        self.items = iter(items)

    def __iter__(self):
        return self.items


@pytest.mark.parametrize("kernel", ["fused", "torch"])
def test_every_kind_of_source_streams_to_one_model(faces, tmp_path, little_memory, kernel, device):
    faces = np.concatenate([faces[:30], np.zeros((1, 25, 25), np.uint8), faces[30:]])
    expected = fitted(faces, kernel=kernel, device=device)
    scores = expected(faces).detach()
    np.save(tmp_path / "faces.npy", np.asfortranarray(faces.astype(">f4")))
    torch.save(torch.tensor(faces), tmp_path / "faces.pt")
    (tmp_path / "faces").mkdir()
    for index, face in enumerate(faces):
        Image.fromarray(face).save(tmp_path / "faces" / f"{index:03d}.png")

    little_memory()
    for source in (
        lambda: np.load(tmp_path / "faces.npy", mmap_mode="r"),
        lambda: mlgen.read_patches(tmp_path / "faces.npy"),
        lambda: mlgen.read_patches(tmp_path / "faces.pt"),
        lambda: mlgen.read_patches(tmp_path / "faces"),
        lambda: torch.utils.data.TensorDataset(torch.tensor(faces)),
        lambda: ReadOnce(faces),
    ):
        model = fitted(source(), kernel=kernel, memory=Memory(1, 1), device=device)
        states = comparable([model.state_dict(), expected.state_dict()])
        torch.testing.assert_close(*states, rtol=1e-3, atol=1e-4)
        torch.testing.assert_close(expected.match(source(), memory=Memory(1, 1)).log_ratio, scores)


def test_mixed_sizes_and_dtypes_survive_the_spool(faces, little_memory):
    little_memory()
    patches = [face[: 20 + i % 3] * (0.5 if i > 60 else 1) for i, face in enumerate(faces)]
    spooled = as_patches(patches)
    assert all(isinstance(group.pixels, LazyStack) for group in spooled.groups)
    some = np.arange(3, 100, 7)
    for found, index in zip(spooled.take(some).unstacked(), some, strict=True):
        np.testing.assert_array_equal(found[0], patches[index])


@pytest.mark.parametrize(
    "model",
    [
        lambda: mlgen.TemplateMixture(3, (25, 25)),
        lambda: mlgen.TemplateMixture(3, (8, 8), front_end=mlgen.Downsample((8, 8))),
        lambda: mlgen.PrincipalTemplates(3, (25, 25)),
    ],
    ids=["plain", "coarse", "pca"],
)
@pytest.mark.parametrize("kernel", ["fused", "torch"])
def test_no_step_reads_the_whole_set(faces, model, kernel):
    faces, largest = torch.tensor(faces)[:, None], 0

    def read(rows):
        nonlocal largest
        rows = np.arange(40_000)[rows]
        largest = max(largest, len(rows))
        return faces[rows % 100]

    patches = Patches.of_stack(LazyStack((40_000, 1, 25, 25), read))
    options = {"max_iter": 1, "kernel": kernel, "memory": Memory(cpu=64), "device": "cpu"}
    assert fitted(patches, model(), GRF(), **options).match(patches).log_ratio.isfinite().all()
    assert 0 < largest < 8000


def test_the_fused_kernel_stays_within_the_budget(faces):
    patches, peaks = np.tile(faces[:, ::2, ::2], (20, 1, 1)), {}
    fused = {"kernel": "fused", "device": "cpu"}
    for megabytes in (2, 64):
        options = mlgen.FitOptions(schedule="paper", memory=Memory(cpu=megabytes), **fused)
        model = mlgen.TemplateMixture(3, (9, 9), Poses.nose())
        fitted(patches[:9], model, max_iter=1, **fused)  # compiling takes memory too
        em = mlgen.EM(model, patches, IID(), options)
        tracemalloc.start()
        next(iter(em))
        peaks[megabytes] = tracemalloc.get_traced_memory()[1] / 2**20
        tracemalloc.stop()
    assert peaks[2] < 2 < 8 < peaks[64] < 64  # the larger one keeps its chunks


def test_the_budget_is_saved_with_a_run_and_bad_ones_are_refused(command, refusal, face_folder):
    train = ("train", f"data.path={face_folder}", "background=iid", "fit.max_iter=2")
    train += ("model.n_templates=2",)
    command(*train, "memory.cpu=3", "fit.batch_size=10", "hydra.run.dir=run")
    command("train", "resume=run", "fit.max_iter=3", "hydra.run.dir=more")
    settings = torch.load("more/state.pt")["training"]["settings"]
    assert (settings["memory.cpu"], settings["fit.batch_size"]) == (3, 10)
    assert json.loads((face_folder.parent / "more/metrics.json").read_text())["iterations"] == 3
    assert "memory.cpu=0" in refusal(*train, "memory.cpu=0")
    assert "memory.cuda=nan" in refusal("score", "memory.cuda=nan")
    assert "fit.kernel=fast" in refusal(*train, "fit.kernel=fast")
    assert "model.n_templates=2" in refusal(*train, "fit.batch_size=1")
    assert "fit.batch_size=12" in refusal("train", "resume=run", "fit.batch_size=12")


def test_a_run_that_was_saved_without_these_settings_resumes(command, refusal, face_folder):
    train = ("train", f"data.path={face_folder}", "background=iid", "fit.tol=0")
    train += ("model.n_templates=2",)
    command(*train, "fit.max_iter=2", "hydra.run.dir=old")
    command(*train, "fit.max_iter=4", "hydra.run.dir=whole")
    state = torch.load("old/state.pt")
    for key in ("memory.cpu", "memory.cuda", "fit.kernel", "fit.batch_size"):
        del state["training"]["settings"][key]
    torch.save(state, "old/state.pt")
    assert "fit.batch_size=10" in refusal("train", "resume=old", "fit.batch_size=10")
    command("train", "resume=old", "fit.max_iter=4", "hydra.run.dir=more")
    torch.testing.assert_close(*(mlgen.load(run).state_dict() for run in ("more", "whole")))


def test_mini_batches_recover_planted_templates_and_full_em_s_likelihood(device):
    poses = Poses(rotations=(-20, 0, 20), shifts=True)
    truth = plant(0, 3, (10, 11), [(16, 16), (17, 19)], poses, count=900)
    full, batched = (
        fitted(
            truth.patches[:700],
            mlgen.TemplateMixture(3, (10, 11), poses),
            **{"max_iter": 20, "batch_size": size, "device": device},
        )
        for size in (None, 64)
    )
    assert pair_up(batched, truth.templates)[1].min() > 0.98
    ours, best = (model.match(truth.patches[700:]).log_ratio.mean() for model in (batched, full))
    assert ours > 0.99 * best
    assert not torch.equal(batched.templates, full.templates)


@pytest.mark.parametrize("schedule", ["distinct", "exact", "fixed"])
def test_a_mini_batch_fit_resumes_and_keeps_what_a_stage_holds(faces, schedule):
    background = DrawnOnce(Natural())

    def run(history=(), steps=None):
        options = mlgen.FitOptions(max_iter=3, batch_size=20, schedule=schedule)
        model = mlgen.TemplateMixture(3, (25, 25), variance=True)
        em = mlgen.EM(model, faces, background, options, history)
        list(itertools.islice(em, steps))
        return em

    whole = run()
    report = whole.finish()
    assert report.log_ratio == pytest.approx(whole.model(faces).mean().item(), rel=1e-4)
    first, second = (stage.parameters for stage in report.history)
    assert torch.equal(first.templates, second.templates) == (schedule != "exact")
    for steps in (2, 4):
        resumed = run(run(steps=steps).history)
        resumed.finish()
        torch.testing.assert_close(
            resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0
        )


def test_a_batch_as_large_as_the_set_is_plain_em(faces):
    torch.testing.assert_close(
        fitted(faces, batch_size=100).state_dict(), fitted(faces).state_dict()
    )


def test_a_batch_neither_kills_a_template_that_it_lacks_nor_cancels_one_that_it_negates():
    old = random_model(0, (5, 5), n_templates=2).get_parameters().map(torch.Tensor.detach)
    new = old.map(torch.clone)
    new.weights[:] = torch.tensor([1, 1e-10])
    new.templates[0] *= -1
    new.templates[1], new.rates[0] = new.templates[0], 1e-3
    blended = blend(old, new, 0.5)
    torch.testing.assert_close(blended.templates, old.templates)
    assert blended.weights[1] == pytest.approx(old.weights[1] / 2)
