"""Components of a rank above 1, and the re-seeding of useless ones."""

import numpy as np
import oracle
import pytest
import torch
from planted import is_sorted, random_model, textures
from scipy import stats
from scipy.optimize import minimize
from scipy.special import logsumexp

import mlgen
from mlgen import Poses, TemplateMixture
from mlgen.backgrounds import GRF, IID


def subspace_model(size=(7, 8), poses=None, **settings):
    plain, generator = random_model(0, size, poses, 2, sigmas=(0.1, 0.2)), torch.manual_seed(0)
    model = TemplateMixture(2, size, poses, rank=3, **settings)
    model.load_state_dict(plain.state_dict(), strict=False)
    model.one_sided = settings.get("one_sided", True)
    model.spreads.copy_(1.2 + torch.rand(2, 2, generator=generator))
    model.direction_sigmas.copy_(0.08 + 0.05 * torch.rand(2, 2, generator=generator))
    return model.project_()


def in_cone(point):
    """The squared length of the projection, found by a general solver."""
    within = {"type": "ineq", "fun": lambda v: v[0] * np.tan(np.radians(55)) - v[1]}
    target, bounds = [point[0], np.linalg.norm(point[1:])], [(0, None)] * 2
    found = minimize(
        lambda v: ((v - target) ** 2).sum(), [1, 0], bounds=bounds, constraints=within, tol=1e-14
    )
    return found.x @ found.x


def by_densities(model, patch):
    p, terms = {k: v.double().numpy() for k, v in model.state_dict().items()}, []
    for m in range(2):
        for a, degrees in enumerate(model.poses.rotations):
            warps = [oracle.warp(d, 1, degrees) for d in (p["templates"][m], *p["directions"][m])]
            support = warps[0][1]
            rows = np.stack([pixels[0][support] for pixels, _ in warps])
            q, r = np.linalg.qr((rows - rows.mean(1, keepdims=True)).T)
            windows = np.lib.stride_tricks.sliding_window_view(patch, support.shape)[..., support]
            sigmas = np.r_[p["sigmas"][m], p["direction_sigmas"][m]] * np.sqrt(56 / support.sum())
            rate, places = p["rates"][m], windows.reshape(-1, support.sum())
            for window in places:
                s = np.array([oracle.correlation(d, window) for d in (q * np.sign(r.diagonal())).T])
                term = np.log(rate / (2 * np.sinh(rate))) + rate * s[0]
                term += stats.norm.logpdf(s[1:], 0, sigmas[1:] * p["spreads"][m]).sum()
                term -= stats.norm.logpdf(s, 0, sigmas).sum()
                if model.one_sided:
                    u = s / sigmas * np.r_[1, np.sqrt(1 - p["spreads"][m] ** -2)]
                    term += (in_cone(u) - u @ u) / 2
                terms.append(
                    term + np.log(p["weights"][m] * p["rotation_priors"][m, a] / len(places))
                )
    return logsumexp(terms)


@pytest.mark.parametrize("one_sided", [True, False])
def test_scores_are_the_ratio_of_the_densities(one_sided, faces, device):
    model = subspace_model(poses=Poses(rotations=(0, 20), shifts=True), one_sided=one_sided)
    patches = faces[:2, 6:16, 5:16].astype(float)
    expected = [by_densities(model, patch) for patch in patches]
    np.testing.assert_allclose(model.to(device)(patches).detach().cpu(), expected, atol=1e-3)
    np.testing.assert_allclose(
        mlgen.Scorer(model, (10, 11))(torch.tensor(patches[:, None])), expected, atol=1e-3
    )


def test_a_scan_gives_the_same_scores(faces):
    model = subspace_model()
    image = faces[0, 3:20, 3:20]
    (found,) = model.detect([image], top_k=1, min_scale=1, max_scale=1, rotations=[0])
    left, top = found.boxes[0, :2].long()
    assert found.log_ratio.item() == pytest.approx(
        model(image[top : top + 7, left : left + 8]).item(), abs=1e-2
    )


def test_samples_follow_the_density():
    model = subspace_model()
    model.weights.copy_(torch.tensor([1, 0]))
    bases = model.get_parameters().bases[0].detach().flatten(1)
    found, rng, rate = (
        (model.sample(3000).flatten(1) @ bases.T).numpy(),
        np.random.default_rng(0),
        float(model.rates[0]),
    )
    first = 1 - stats.truncexpon(2 * rate, scale=1 / rate).rvs(30_000, rng)
    deviations = (model.spreads * model.direction_sigmas)[0].numpy()
    drawn = np.c_[first, rng.normal(0, deviations, (len(first), 2))]
    drawn = drawn[np.linalg.norm(drawn, axis=1) < 1]
    assert min(stats.ks_2samp(a, b).pvalue for a, b in zip(found.T, drawn.T, strict=True)) > 0.005


@pytest.mark.parametrize("poses", [Poses(), Poses((1, 1.1), (-8, 0), True), Poses(circle=True)])
def test_the_likelihood_never_falls(faces, poses, device):
    patches = np.concatenate([faces[:40, 1::2, 1::2], 255 - faces[40:44, 1::2, 1::2]])
    model = TemplateMixture(2, (12, 12) if poses.circle else (10, 10), poses, rank=3)
    report = mlgen.fit(model, patches, GRF(1), max_iter=8, tol=0, device=device)
    assert min(np.diff(stage.log_ratios).min() for stage in report.history) > -1e-3
    assert report.history[0].log_ratios[-1] > report.history[0].log_ratios[0] + 0.05


def test_planted_subspaces_come_back_with_their_spreads(tmp_path):
    rng = np.random.default_rng(0)
    bases = np.linalg.qr(textures(rng, 6, (12, 12)).reshape(6, -1).T)[0].T.reshape(2, 3, -1)
    labels, along = np.arange(400) % 2, rng.normal([1, 0, 0], [0, 0.45, 0.25], (400, 3))
    patches = (
        np.einsum("nr,nrd->nd", along, bases[labels]) + rng.normal(0, 0.06, (400, 144))
    ).reshape(-1, 12, 12)
    mlgen.fit(model := TemplateMixture(2, (12, 12), rank=3), patches, IID())
    mlgen.save(model, tmp_path / "model.pt")
    best, learned = (
        mlgen.load(tmp_path).match(patches).template,
        model.get_parameters().bases.detach(),
    )
    assert is_sorted(best, labels)
    assert abs(learned[best[0]].flatten(1).numpy() * bases[0]).sum(1).min() > 0.9
    own = torch.tensor(patches[::2]).float().flatten(1)
    seen = (torch.nn.functional.normalize(own) @ learned[best[0], 1:].flatten(1).T).std(0)
    torch.testing.assert_close(
        (model.spreads * model.direction_sigmas)[best[0]], seen, rtol=0.08, atol=0
    )
    assert model.picture().height > 2 * 128


def test_photographic_negatives_score_below_the_background(faces):
    scores = []
    for one_sided in (True, False):
        model = TemplateMixture(1, (25, 25), rank=6, one_sided=one_sided)
        mlgen.fit(model, faces[:75], IID())
        scores.append(model(255 - faces[75:]).detach())
    assert scores[0].median() < 0 < scores[1].min()


def test_merged_and_emptied_templates_are_seeded_anew(monkeypatch):
    rng, labels = np.random.default_rng(0), np.arange(90) % 3
    things = textures(rng, 3, (10, 10))
    patches = things[labels] + rng.normal(0, 0.4, (90, 10, 10))
    poor = torch.tensor(np.stack([things[0], things[0], things[1] + things[2], -things.sum(0)]))
    for count in (3, 4):  # the twin, and then the template that fits nothing too
        monkeypatch.setattr(
            "mlgen.templates.fitting.registration.Registrar.reframe",
            lambda *_, n=count: poor[:n, None],
        )
        report = mlgen.fit(model := TemplateMixture(count, (10, 10)), patches, IID())
        assert report.history[-1].round > 0
        assert not report.diagnosis.emptied
        assert len(set(zip(model.match(patches).template.tolist(), labels, strict=True))) == count


def test_what_a_subspace_cannot_do_is_refused(faces):
    with pytest.raises(mlgen.InputError, match="overhang"):
        TemplateMixture(2, (9, 9), Poses.nose(), rank=2)
    for options in ({"batch_size": 10}, {"schedule": "exact"}, {"kernel": "fused"}):
        with pytest.raises(mlgen.InputError, match="rank"):
            mlgen.fit(TemplateMixture(2, (25, 25), rank=2), faces, GRF(), **options)
