"""The PCA model, the coarse front end and the variance component."""

import numpy as np
import oracle
import pytest
import torch
from planted import random_model, textures
from scipy import stats
from scipy.special import logsumexp

import mlgen
from mlgen.backgrounds import GRF, IID, Background, BackgroundSample, Natural
from mlgen.templates.models.copula import GaussianCopula
from mlgen.templates.sphere import correlations, standardize


def copula_log_density(copula, values):
    knots, widths, correlation = (t.cpu().double().numpy() for t in copula.state_dict().values())
    bumps = stats.logistic(knots, widths[:, None])
    z = stats.norm.ppf(bumps.cdf(values[..., None]).mean(2).clip(1e-12, 1 - 1e-12))
    marginals = np.log(bumps.pdf(values[..., None]).mean(2)) - stats.norm.logpdf(z)
    return stats.multivariate_normal(cov=correlation).logpdf(z) + marginals.sum(1)


def test_pca_matches_numpy_and_scipy(faces, device):
    model = mlgen.PrincipalTemplates(4, (25, 25)).to(device)
    mlgen.fit(model, faces[:80], GRF(), device=device)
    rows = stats.zscore(faces.reshape(100, -1).astype(float), axis=1) / 25
    directions = np.linalg.eigh(rows[:80].T @ rows[:80])[1][:, :-5:-1].T
    templates = model.templates.detach().cpu().flatten(1).double().numpy()
    np.testing.assert_allclose(np.abs(templates @ directions.T), np.eye(4), atol=1e-5)
    s = rows[80:] @ templates.T
    expected = copula_log_density(model.feature_density, s)
    expected -= copula_log_density(model.background_density, s)
    for patches in (faces[80:], faces[80:] + np.float32(10_000), faces[80:] * np.float32(1e-9)):
        np.testing.assert_allclose(model(patches).detach().cpu(), expected, atol=1e-3)
    assert -100 < model(np.ones((1, 25, 25))) < 0


def test_pca_is_differentiable():
    model = mlgen.PrincipalTemplates(2, (4, 4)).double()
    patches = torch.tensor(textures(np.random.default_rng(0), 40, (4, 4)))
    mlgen.fit(model, patches, IID())

    def score(templates, patches):
        return torch.func.functional_call(model, {"templates": templates}, (patches,))

    inputs = (model.templates.detach().requires_grad_(), patches[:3].requires_grad_())
    assert torch.autograd.gradcheck(score, inputs)


def test_pca_needs_enough_different_patches(faces):
    with pytest.raises(mlgen.InputError, match="different patches"):
        mlgen.fit(mlgen.PrincipalTemplates(4, (25, 25)), faces[:2].repeat(9, axis=0), IID())


def test_a_copula_is_a_density_and_samples_like_its_data():
    normal = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.7], [0.7, 1]], 3000)
    values = np.stack([0.4 * stats.norm.cdf(normal[:, 0]) ** 2, 0.1 * normal[:, 1]], 1)
    copula = GaussianCopula(2)
    copula.fit_(torch.tensor(values))
    axis = torch.linspace(-1, 1, 201, dtype=torch.float64)
    assert copula(torch.cartesian_prod(axis, axis)).exp().sum() * 0.01**2 == pytest.approx(
        1, abs=0.01
    )
    drawn = copula.sample(3000, torch.Generator().manual_seed(0)).numpy()
    assert stats.spearmanr(drawn).statistic == pytest.approx(
        stats.spearmanr(values).statistic, abs=0.04
    )
    np.testing.assert_allclose(np.median(drawn, 0), np.median(values, 0), atol=0.015)
    np.testing.assert_allclose(drawn.std(0), values.std(0), rtol=0.1)


def test_a_coarse_model_scores_block_means_at_any_resolution(faces, device):
    plain = random_model(0, (10, 10), sigmas=(0.2, 0.4))
    coarse = mlgen.TemplateMixture(3, (10, 10), front_end=mlgen.Downsample((10, 10))).to(device)
    coarse.load_state_dict(plain.state_dict())
    doubled = faces[:3].repeat(2, 1).repeat(2, 2)
    expected = oracle.log_ratios(plain, doubled.reshape(3, 10, 5, 10, 5).mean((2, 4)))
    mixed = [doubled[0], faces[1] + 1e4, faces[2].repeat(3, 1)]
    np.testing.assert_allclose(coarse(mixed).detach().cpu(), expected, atol=1e-4)
    best = coarse.match(mixed)
    assert (best.x.tolist(), best.y.tolist()) == ([24.5, 12, 37], [24.5, 12, 12])
    with pytest.raises(mlgen.InputError, match="below the model's resolution"):
        coarse(faces[:2, :9])


def test_a_coarse_models_deviations_are_those_of_reduced_background_patches(faces):
    model = mlgen.TemplateMixture(2, (5, 5), front_end=mlgen.Downsample((5, 5)))
    mlgen.fit(model, faces, GRF(3))
    fine = GRF(3).sample(8000, (1, 25, 25), torch.Generator().manual_seed(9)).patches
    s = correlations(model.templates.detach(), torch.nn.functional.avg_pool2d(fine, 5))
    np.testing.assert_allclose(model.sigmas, s.square().mean(1).sqrt(), rtol=0.05)


def test_the_variance_component_matches_a_loop(faces, device):
    plain = random_model(0, (6, 6), mlgen.Poses(shifts=True), sigmas=(0.2, 0.4))
    model = mlgen.TemplateMixture(3, (6, 6), plain.poses, variance=True).to(device)
    model.load_state_dict(plain.state_dict() | {"null": torch.tensor([0.3, 0.05, 5, 1.5])})
    patches = [faces[0, :9, :8], faces[1, :8, :8] // 12, np.full((7, 7), 9, np.uint8)]
    feature, background = stats.expon(scale=20), stats.lognorm(1.5, scale=np.exp(5))
    floor, own = background.ppf(0.01), []
    for patch in patches:
        v = np.lib.stride_tricks.sliding_window_view(patch, (6, 6)).var((2, 3)).ravel()
        ratios = [
            feature.pdf(x) / background.pdf(x) if x > floor else feature.cdf(floor) / 0.01
            for x in v
        ]
        own.append(np.log(0.3 * np.mean(ratios)))
    expected = logsumexp([own, np.log(0.7) + oracle.log_ratios(plain, patches)], axis=0)
    np.testing.assert_allclose(model(patches).detach().cpu(), expected, atol=1e-3)
    posterior = model.posterior(patches)
    np.testing.assert_allclose(posterior.null.cpu(), np.exp(own - expected), atol=1e-4)
    np.testing.assert_allclose((posterior.templates.sum(1) + posterior.null).cpu(), 1, atol=1e-5)
    assert (model.match(patches).template == -1).tolist() == [False, True, True]


class Contrasty(Background):
    def sample(self, count, shape, generator):
        patches = standardize(torch.randn(count, *shape, generator=generator))
        return BackgroundSample(
            patches, variances=(6 + 1.5 * torch.randn(count, generator=generator)).exp()
        )


def test_a_planted_variance_component_is_recovered(device):
    rng = np.random.default_rng(0)
    noise = stats.zscore(rng.normal(size=(1400, 100)), axis=1).reshape(-1, 10, 10)
    quiet = noise * np.sqrt(rng.exponential(25, (1400, 1, 1)))
    things = 20 * textures(rng, 1, (10, 10)) + 5 * rng.normal(size=(600, 10, 10))
    model = mlgen.TemplateMixture(1, (10, 10), variance=True)
    mlgen.fit(model, 128 + np.concatenate([quiet, things]), Contrasty(), tol=1e-6, device=device)
    assert model.null[0].item() == pytest.approx(0.7, abs=0.02)
    assert 1 / model.null[1].item() == pytest.approx(25, rel=0.1)


@pytest.mark.parametrize("schedule", ["distinct", "paper", "features"])
def test_likelihood_never_falls_with_a_variance_component(faces, schedule):
    patches = faces[:60, 5:17, 5:17] // np.arange(1, 61, dtype=np.uint8)[:, None, None]
    model = mlgen.TemplateMixture(3, (8, 8), mlgen.Poses(shifts=True), variance=True).double()
    report = mlgen.fit(model, patches, Natural(), schedule=schedule, tol=0, max_iter=10)
    assert all(np.diff(stage.log_ratios).min() > -1e-9 for stage in report.history)


@pytest.mark.parametrize("gain", [1 / 255, 257])
def test_the_variance_component_refuses_other_units(faces, gain):
    with pytest.raises(mlgen.InputError, match="0 to 255"):
        mlgen.TemplateMixture(2, (25, 25), variance=True)(faces * float(gain))


def test_the_feature_likelihood_is_equation_4_1(faces):
    model = mlgen.TemplateMixture(3, (25, 25))
    report = mlgen.fit(model, faces, IID(), schedule="features", max_iter=3)
    s, rates = correlations(torch.tensor(faces)[:, None], model.templates.detach()), model.rates
    terms = model.weights * rates / (1 - (-2 * rates).exp()) * (-rates * (1 - s)).exp()
    assert report.log_ratio == pytest.approx(terms.sum(1).log().mean().item(), abs=1e-5)


def test_templates_can_be_given_as_a_start_or_held_fixed(faces):
    start = torch.tensor(faces[:3, None]).float()
    for schedule, moves in (("fixed", False), ("distinct", True)):
        model = mlgen.TemplateMixture(3, (25, 25))
        mlgen.fit(model, faces, GRF(), start=start, schedule=schedule)
        assert (correlations(model.templates.detach(), start).diagonal().min() < 0.999) == moves
