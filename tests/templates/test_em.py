import itertools
from dataclasses import replace

import numpy as np
import oracle
import pytest
import torch
from planted import pair_up, plant
from states import comparable

import mlgen
from mlgen import Poses
from mlgen.backgrounds import GRF, IID, Clutter, Natural
from mlgen.templates.scoring.densities import MAX_RATE, solve_rate
from mlgen.templates.sphere import correlations

POSE_SETS = {
    "none": (Poses(), (25, 25)),
    "shifts": (Poses(shifts=True), (9, 9)),
    "overhang": (Poses(shifts=True, overhang=3), (9, 9)),
    "nose": (Poses.nose(), (9, 9)),
}


def small_faces(faces, poses, count=24):
    if not poses.shifts:
        return faces[:count]
    return [face[i % 3 :: 2, i % 4 :: 2] for i, face in enumerate(faces[:count])]


def fitted(patches, n_templates=3, size=(25, 25), poses=None, background=None, **options):
    model = mlgen.TemplateMixture(n_templates, size, poses)
    return model, mlgen.fit(model, patches, background or IID(), **options)


@pytest.mark.parametrize(
    ("seed", "background", "schedule"),
    [
        (0, IID(), "distinct"),
        (1, IID(), "paper"),
        (2, GRF(), "paper"),
        (3, Natural(), "distinct"),
        (4, Natural(), "paper"),
        (5, Clutter(), "distinct"),
    ],
)
@pytest.mark.parametrize("pose_set", POSE_SETS)
@pytest.mark.parametrize(("dtype", "rounding"), [(torch.float64, 1e-10), (torch.float32, 1e-5)])
def test_likelihood_never_falls_within_a_stage(
    faces, pose_set, seed, background, schedule, dtype, rounding, device
):
    poses, size = POSE_SETS[pose_set]
    options = {"seed": seed, "schedule": schedule, "max_iter": 8, "tol": 0, "device": device}
    model = mlgen.TemplateMixture(3, size, poses).to(dtype)
    report = mlgen.fit(model, small_faces(faces, poses), background, **options)
    for stage in report.history:
        values = np.array(stage.log_ratios)
        assert len(values) == 8
        assert (np.diff(values) >= -rounding * np.maximum(1, np.abs(values[1:]))).all()
    assert report.history[0].log_ratios[-1] > report.history[0].log_ratios[0] + 1


def test_the_reported_likelihood_is_the_oracles(faces, device):
    poses, size = POSE_SETS["nose"]
    patches = small_faces(faces, poses, 5)
    model, report = fitted(patches, 2, size, poses, GRF(), max_iter=3, device=device)
    assert report.log_ratio == pytest.approx(oracle.log_ratios(model, patches).mean(), rel=1e-4)


def test_em_ends_where_the_gradient_vanishes(faces):
    poses, size = POSE_SETS["overhang"]
    patches, norms = small_faces(faces, poses), []
    for max_iter in (1, 150):
        model, _ = fitted(patches, 2, size, poses, max_iter=max_iter, tol=0, schedule="paper")
        norms.append(torch.autograd.grad(model(patches).mean(), model.templates)[0].norm())
    assert norms[1] < 0.01 * norms[0]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("poses", "sizes"),
    [
        (Poses(), [(10, 11)]),
        (Poses(shifts=True), [(14, 15), (16, 16)]),
        (Poses(rotations=(-20, 0, 20), shifts=True), [(16, 16), (17, 19)]),
        (Poses((0.8, 1, 1.25), (-15, 0, 15), True, 1), [(18, 19), (19, 18)]),
    ],
    ids=["none", "shifts", "rotations", "scales"],
)
def test_planted_templates_come_back_with_their_poses(poses, sizes, seed, device):
    truth = plant(seed, 3, (10, 11), sizes, poses, count=150)
    model, _ = fitted(truth.patches, 3, (10, 11), poses, seed=seed, device=device)
    partner, agreement = pair_up(model, truth.templates)
    assert agreement.min() > 0.98
    model.poses = replace(model.poses, refine=False)
    best = model.match(truth.patches)
    assert (best.template.numpy() == partner[truth.template]).mean() > 0.98
    for name in ("scale", "rotation", "x", "y"):
        assert (getattr(best, name).numpy() == getattr(truth, name)).mean() > 0.98


def test_pose_priors_are_learned_for_each_template():
    poses = Poses(rotations=(-25, 0, 25), shifts=True)
    truth = plant(0, 2, (10, 10), [(16, 16)], poses, count=300)
    rare = (truth.template == 0) & (truth.rotation == 0) & (np.arange(300) > 60)
    patches = [patch for patch, drop in zip(truth.patches, rare, strict=True) if not drop]
    model, _ = fitted(patches, 2, (10, 10), poses)
    for true, learned in enumerate(pair_up(model, truth.templates)[0]):
        rotations = truth.rotation[(truth.template == true) & ~rare]
        shares = [(rotations == angle).mean() for angle in poses.rotations]
        np.testing.assert_allclose(model.rotation_priors[learned], shares, atol=0.02)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("background", [IID(), Natural()], ids=["iid", "natural"])
def test_default_templates_are_distinct_and_positive(faces, background, seed):
    model, report = fitted(faces, 8, background=background, seed=seed)
    alike = correlations(model.templates.detach(), model.templates.detach()).fill_diagonal_(0)
    assert alike.max() < 0.98
    assert (model.templates[:, 0].flatten(1).double() @ standardized_mean(faces) > 0).all()
    assert not report.diagnosis.emptied


def standardized_mean(faces):
    rows = torch.tensor(faces).flatten(1).double()
    return torch.nn.functional.normalize(rows - rows.mean(1, keepdim=True)).mean(0)


def test_a_random_start_leaves_no_negatives(faces):
    model, _ = fitted(faces, 8, schedule="paper")
    best = model.match(faces)
    for template in best.template.unique():
        assert best.correlation[best.template == template].mean() > 0.3


def test_the_papers_schedule_runs_its_three_stages_and_merging_is_reported(faces):
    model, report = fitted(faces, 8, background=Natural(), schedule="paper")
    names = [name for name, _ in itertools.groupby(stage.stage for stage in report.history)]
    assert names == ["iid", "shared_sigma", "own_sigma"]
    assert len(report.history[1].parameters.sigmas.unique()) == 1
    assert len(model.sigmas.unique()) > 1
    assert report.diagnosis.merged
    assert "merged (correlation above" in str(report)


def test_emptied_templates_are_reported(faces):
    model, report = fitted(faces[:2].repeat(10, axis=0), 8, schedule="paper")
    unused = model.posterior(faces[:2]).templates.sum(0) * 10 < 0.5
    assert report.diagnosis.emptied == unused.nonzero()[:, 0].tolist() != []
    assert "emptied (weight" in str(report)
    assert model(faces).isfinite().all()


def test_the_seed_alone_decides_the_model(faces, device):
    poses, size = POSE_SETS["nose"]
    models = []
    for global_seed, seed in ((1, 0), (2, 0), (1, 1)):
        torch.manual_seed(global_seed)
        options = {"seed": seed, "max_iter": 4, "device": device}
        models.append(fitted(small_faces(faces, poses), 3, size, poses, GRF(), **options)[0])
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict(), rtol=0, atol=0)
    assert not torch.equal(models[0].sigmas, models[2].sigmas)


def test_chunk_size_does_not_change_the_fit(faces, device):
    poses, size = POSE_SETS["nose"]
    whole, chunked = (
        fitted(small_faces(faces, poses), 3, size, poses, max_iter=4, chunk_size=n, device=device)
        for n in (None, 5)
    )
    states = comparable([whole[0].state_dict(), chunked[0].state_dict()])
    torch.testing.assert_close(*states, rtol=1e-3, atol=1e-4)


def test_restarts_keep_the_most_likely(faces):
    model, report = fitted(faces, 6, n_init=4)
    assert len(set(report.restart_log_ratios)) == 4
    assert model(faces).mean().item() == pytest.approx(max(report.restart_log_ratios), rel=1e-5)


def test_a_history_continues_from_any_step_and_with_more_iterations(faces):
    def run(history=(), steps=None, max_iter=3):
        options = mlgen.FitOptions(max_iter=max_iter, tol=0, n_init=2)
        em = mlgen.EM(mlgen.TemplateMixture(3, (25, 25)), faces, GRF(), options, history)
        list(itertools.islice(em, steps))
        if steps is None:
            em.finish()
        return em

    expected = run().model.state_dict()
    for earlier in [*(run(steps=steps) for steps in range(1, 13)), run(), run(max_iter=2)]:
        resumed = run(earlier.history).model.state_dict()
        torch.testing.assert_close(resumed, expected, rtol=0, atol=0)


def test_tensors_arrays_and_datasets_give_one_model(faces):
    tensor = torch.tensor(faces)
    dataset = torch.utils.data.TensorDataset(tensor[:, None].float(), torch.zeros(100))
    with_flat = np.concatenate([np.full((2, 25, 25), 7, np.uint8), faces])
    expected = fitted(faces)[0].state_dict()
    for source in (tensor, dataset, list(faces), faces.astype(">u2"), with_flat):
        torch.testing.assert_close(fitted(source)[0].state_dict(), expected)


def test_a_lone_patch_bounds_its_rate(faces):
    model, _ = fitted(faces[:3])
    assert (model.rates <= MAX_RATE).all()
    assert model(faces).isfinite().all()


def test_rates_solve_their_equation():
    rates = torch.tensor([0.01, 0.5, 3, 40, 900], dtype=torch.float64)
    torch.testing.assert_close(solve_rate(1 / rates.tanh() - 1 / rates), rates, rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x: x[:2], "`n_templates=3`"),
        (lambda x: x[:, :20], "too large"),
        (lambda x: 0 * x, "flat"),
        (lambda x: np.where(np.arange(100)[:, None, None] == 4, np.nan, x), "patch 4 holds NaN"),
        (lambda x: [*x, np.eye(30)], "shifts=True"),
    ],
)
def test_bad_patches_are_refused_and_leave_the_model_alone(faces, change, words):
    model = mlgen.TemplateMixture(3, (25, 25))
    before = model.templates.detach().clone()
    with pytest.raises(mlgen.InputError, match=words):
        mlgen.fit(model, change(faces), IID())
    assert torch.equal(model.templates, before)
