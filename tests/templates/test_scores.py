"""Log ratios, posteriors and poses against the float64 brute-force oracle."""

from dataclasses import replace

import numpy as np
import oracle
import pytest
import torch
from planted import random_model
from scipy.special import logsumexp
from skimage import data

import mlgen
from mlgen import Poses
from mlgen.templates.models.sampling import project

CASES = {
    "no pose": (Poses(), [(7, 8)]),
    "shifts": (Poses(shifts=True), [(7, 8), (9, 12), (10, 9)]),
    "overhang": (Poses(shifts=True, overhang=3), [(5, 5), (7, 8), (9, 10)]),
    "turns in place": (Poses(scales=(0.8, 1), rotations=(-25, 0, 10), overhang=2), [(7, 8)]),
    "warps": (Poses((0.8, 1, 1.3), (-20, 0, 35), shifts=True), [(7, 8), (10, 11), (14, 13)]),
    "on its side": (Poses((1, 1.2), (-90, 0, 90), True, 1), [(7, 8), (9, 12), (10, 9)]),
    "nose": (Poses.nose(), [(7, 8), (9, 12), (10, 9)]),
}


def photo_patches(sizes, seed=0, repeats=2):
    rng, camera = np.random.default_rng(seed), data.camera()
    return [
        camera[top : top + height, left : left + width].astype(np.float32)
        for height, width in sizes * repeats
        for top, left in [rng.integers(100, 400, 2)]
    ]


def assert_matches(scores, expected):
    error = np.abs(scores.detach().cpu().numpy() - expected) / np.maximum(1, np.abs(expected))
    assert error.max() < 1e-3


@pytest.mark.parametrize("sigmas", [None, (0.2, 0.5)], ids=["iid", "smooth"])
@pytest.mark.parametrize("one_sided", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_log_ratios_match_the_oracle(case, one_sided, sigmas, device):
    poses, sizes = CASES[case]
    model = random_model(1, (7, 8), poses, sigmas=sigmas, one_sided=one_sided).to(device)
    patches = photo_patches(sizes)
    expected = oracle.log_ratios(model, patches)
    for chunk_size in (None, 1, 2, 5):
        assert_matches(model(patches, chunk_size), expected)
    assert_matches(model([patch + 10_000 for patch in patches]), expected)
    assert_matches(model([patch * 1e-9 for patch in patches]), expected)
    assert_matches(model([patch * 1e30 for patch in patches]), expected)
    assert_matches(model.match(patches).log_ratio, expected)


@pytest.mark.parametrize("seed", range(12))
def test_random_pose_sets_match_the_oracle(seed, device):
    rng = np.random.default_rng(seed)
    size, channels = tuple(rng.integers(6, 9, 2).tolist()), int(rng.integers(1, 3))
    poses = Poses(
        [1, rng.uniform(0.7, 1.4)], [0, rng.uniform(-180, 180)], True, int(rng.integers(3))
    )
    model = random_model(seed, size, poses, 2, channels, (0.15, 0.4)).to(device)
    patches = [rng.normal(size=(channels, *(size + rng.integers(4, size=2)))) for _ in range(3)]
    assert_matches(model(patches), oracle.log_ratios(model, patches))


def test_the_score_never_rises_as_the_correlation_falls():
    model, published = (random_model(0, (9, 9), n_templates=1, one_sided=s) for s in (True, False))
    wanted = torch.linspace(-1, 1, 41).double()[:, None]
    noise = torch.randn(1, 1, 9, 9, generator=torch.manual_seed(0)).double().expand(41, -1, -1, -1)
    patches = project(noise, model.templates.detach().double()[None], wanted)
    for scores in (model(patches), mlgen.Scorer(model, (9, 9))(patches.float())):
        assert (scores.diff() > 0).all()
        torch.testing.assert_close(scores[20:], published(patches)[20:], atol=1e-4, rtol=0)
    assert published(patches)[0] > published(patches)[20]


@pytest.mark.parametrize(
    ("kind", "most"), [(mlgen.TemplateMixture, 3), (mlgen.PrincipalTemplates, 4)]
)
def test_photographic_negatives_do_not_beat_the_background(faces, kind, most):
    """Of 25, a few correlate with a template as they are."""
    counts = []
    for one_sided in (True, False):
        model = kind(4, (25, 25), one_sided=one_sided)
        mlgen.fit(model, faces[:75], mlgen.backgrounds.IID())
        counts.append([(model(p) > 0).sum() for p in (faces[75:], 255 - faces[75:])])
    assert counts[0][0] >= 23
    assert counts[0][1] <= most
    assert counts[1][1] >= 23


@pytest.mark.parametrize("options", [{}, {"schedule": "paper"}, {"batch_size": 30, "max_iter": 9}])
def test_a_thing_and_its_negative_get_a_template_each(faces, options):
    noise = np.random.default_rng(0).normal(0, 20, (60, 25, 25))
    patches, model = noise + [faces[0], 255 - faces[0]] * 30, mlgen.TemplateMixture(2, (25, 25))
    mlgen.fit(model, patches, mlgen.backgrounds.IID(), **options)
    assert model.match(patches).correlation.min() > 0.7


def test_angles_that_are_one_turn_count_once():
    assert Poses(rotations=(-180, -90, 0, 180, 270, 360)).rotations == (-180, -90, 0)
    assert mlgen.Scan(rotations=(-180, 0, 180)).rotations == (-180, 0)


@pytest.mark.parametrize("turns", [-1, 0, 1])
def test_a_template_on_its_side_lands_on_whole_pixels(turns):
    model = random_model(0, (9, 12), Poses(rotations=(-90, 0, 90), shifts=True), n_templates=1)
    turned = model.templates.detach().rot90(turns, (2, 3))
    patch = torch.nn.functional.pad(turned, (3, 2, 1, 4))
    best, (height, width) = model.match(patch), turned.shape[2:]
    assert float(best.correlation) == pytest.approx(1, abs=1e-5)
    assert (best.rotation, best.x, best.y) == (90 * turns, 2.5 + width / 2, 0.5 + height / 2)
    torch.testing.assert_close(model.align(patch), model.templates.detach())


def test_fast_matmul_settings_change_no_score_and_are_restored(device):
    model = random_model(2, (30, 40)).to(device)
    patches = model.templates.detach().cpu().repeat(8, 1, 1, 1)
    patches += 0.02 * torch.randn(patches.shape, generator=torch.Generator().manual_seed(0))
    expected = oracle.log_ratios(model, patches.numpy())
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device, torch.bfloat16):
            assert_matches(model(patches), expected)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_faint_windows_beside_bright_ones_keep_their_precision(device):
    patch = np.random.default_rng(0).integers(0, 3, (9, 24)).astype(np.float32)
    patch[:, 12:] += 60_000
    model = random_model(3, (6, 6), Poses(shifts=True, overhang=1)).to(device)
    assert_matches(model([patch]), oracle.log_ratios(model, [patch]))


@pytest.mark.parametrize("case", ["nose", "on its side"])
def test_posterior_and_best_pose_match_the_oracle(case, device):
    poses, sizes = CASES[case]
    model = random_model(4, (7, 8), replace(poses, refine=False), sigmas=(0.2, 0.4)).to(device)
    patches = photo_patches(sizes, repeats=1)
    posterior, best = model.posterior(patches, chunk_size=2), model.match(patches)
    ys, xs = posterior.y.tolist(), posterior.x.tolist()
    for index, patch in enumerate(patches):
        terms = oracle.terms(model, patch)
        total, expected = logsumexp(list(terms.values())), np.zeros(posterior.joint.shape[1:])
        for (m, scale, degrees, y, x), term in terms.items():
            warp = poses.scales.index(scale), poses.rotations.index(degrees)
            expected[m, *warp, ys.index(y), xs.index(x)] = np.exp(term - total)
        np.testing.assert_allclose(posterior.joint[index].cpu(), expected, atol=1e-4)
        found = (best.template, best.scale, best.rotation, best.y, best.x)
        assert tuple(value[index].item() for value in found) == max(terms, key=terms.get)
    np.testing.assert_allclose(posterior.templates.sum(1).cpu(), 1, atol=1e-5)


def test_rotation_is_counter_clockwise_and_align_undoes_it(device):
    model = random_model(5, (9, 9), Poses(rotations=(-90, 0, 90), shifts=True)).to(device)
    template = model.templates[1, 0].detach().cpu().numpy()
    patch = np.zeros((14, 16), np.float32)
    patch[2:11, 6:15] = np.rot90(template)
    best = model.match([patch])
    assert [v.item() for v in (best.template, best.rotation, best.x, best.y)] == [1, 90, 10, 6]
    np.testing.assert_allclose(model.align([patch])[0, 0].cpu(), template, atol=1e-5)


@pytest.mark.parametrize("case", ["no pose", "nose"])
@pytest.mark.parametrize("value", [0, 0.1, 255, 1e4 + 0.3])
def test_flat_patches_score_finite_and_low(case, value, device):
    model = random_model(6, (7, 8), CASES[case][0]).to(device)
    flat = torch.full((1, 7, 8), float(value), requires_grad=True)
    score = model(flat)
    assert_matches(score, oracle.log_ratios(model, flat.detach().numpy()))
    assert score < 0
    assert torch.autograd.grad(score, flat)[0].isfinite().all()


@pytest.mark.parametrize("chunk_size", [None, 1])
@pytest.mark.parametrize("poses", [Poses(), Poses((0.9, 1), (0, 20), True, 1)])
def test_gradients_match_finite_differences(poses, chunk_size):
    model = random_model(7, (5, 5), poses, n_templates=2).double()
    patches = torch.tensor(np.random.default_rng(0).normal(size=(2, 5, 5)), requires_grad=True)

    def score(templates, patches):
        return torch.func.functional_call(model, {"templates": templates}, (patches, chunk_size))

    assert torch.autograd.gradcheck(score, (model.templates.detach().requires_grad_(), patches))


def test_forward_is_pure_and_ignores_the_templates_norm(device):
    model = random_model(8, (7, 8)).to(device)
    patches = torch.tensor(np.stack(photo_patches([(7, 8)])), device=device)
    scores, original = model(patches), patches.clone()
    with torch.no_grad():
        model.templates.mul_(3).add_(1)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    torch.testing.assert_close(model(patches[:, None]), scores)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(patches, original)


@pytest.mark.parametrize(
    ("patches", "words"),
    [
        (torch.zeros(8), "N, H, W"),
        (torch.zeros(2, 2, 7, 8), "channels"),
        (torch.zeros(2, 9, 9), "read_patches.size"),
        (torch.zeros(2, 7, 8, dtype=torch.complex64), "real numbers"),
        ("folder", "read_patches"),
    ],
)
def test_unusable_patches_are_refused(patches, words):
    with pytest.raises(mlgen.InputError, match=words):
        mlgen.TemplateMixture(2, (7, 8))(patches)
