import numpy as np
import pytest
import torch
from planted import pair_up, random_model
from scipy import stats

import mlgen
from mlgen.backgrounds import GRF, IID, Natural
from mlgen.templates.models.sampling import project
from mlgen.templates.sphere import correlations


def feature_distribution(rate):
    """1 - s is an exponential, cut off at 2."""
    return lambda s: stats.truncexpon(2 * rate, scale=1 / rate).sf(1 - s)


def assert_standardized(samples):
    rows = samples.flatten(1)
    assert rows.mean(1).abs().max() < 1e-6
    assert (rows.norm(dim=1) - 1).abs().max() < 1e-5


@pytest.mark.parametrize("rate", [0.3, 4, 200])
def test_iid_samples_are_standardized_and_their_correlations_follow_the_density(rate, device):
    model = random_model(0, (12, 10), n_templates=1).to(device)
    model.rates.fill_(rate)
    samples = model.sample(4000, seed=1)
    assert samples.shape == (4000, 1, 12, 10)
    assert_standardized(samples)
    s = correlations(samples, model.templates.detach())[:, 0].cpu()
    assert stats.kstest(s, feature_distribution(rate)).pvalue > 0.01
    assert stats.kstest(s, feature_distribution(1.5 * rate)).pvalue < 0.001


def test_what_the_template_leaves_is_uniform_on_its_sphere():
    model = random_model(0, (6, 6), n_templates=1)
    template, samples = model.templates.detach().flatten(), model.sample(4000).flatten(1)
    rest = torch.nn.functional.normalize(samples - (samples @ template)[:, None] * template)
    spectrum = torch.linalg.eigvalsh(rest.T @ rest / 4000)
    np.testing.assert_allclose(spectrum[2:], 1 / 34, rtol=0.25)


@pytest.mark.parametrize("seed", range(3))
def test_a_model_fitted_to_its_samples_is_recovered(seed):
    truth = random_model(seed, (20, 20))
    truth.weights.copy_(torch.tensor([0.5, 0.3, 0.2]))
    truth.rates.copy_(torch.tensor([5.0, 8.0, 12.0]))
    model = mlgen.TemplateMixture(3, (20, 20))
    mlgen.fit(model, truth.sample(4000, seed), IID(), seed=seed)
    partner, agreement = pair_up(model, truth.templates.detach().numpy())
    assert agreement.min() > 0.999
    np.testing.assert_allclose(model.weights[partner], truth.weights, atol=0.025)
    np.testing.assert_allclose(model.rates[partner], truth.rates, rtol=0.1)


def test_projection_meets_several_correlations_with_skewed_templates():
    generator = torch.Generator().manual_seed(0)
    patches, templates = torch.randn(2, 3, 1, 6, 6, generator=generator).double()
    templates[1] += templates[0]
    wanted = torch.tensor([[0.5, 0.4, -0.2]] * 3).double()
    torch.testing.assert_close(
        correlations(project(patches, templates[None], wanted), templates), wanted
    )


MODELS = {
    "plain": lambda: mlgen.TemplateMixture(2, (25, 25)),
    "posed": lambda: mlgen.TemplateMixture(2, (22, 22), mlgen.Poses(shifts=True)),
    "coarse": lambda: mlgen.TemplateMixture(2, (10, 10), front_end=mlgen.Downsample((10, 10))),
    "variance": lambda: mlgen.TemplateMixture(2, (25, 25), variance=True),
    "pca": lambda: mlgen.PrincipalTemplates(4, (25, 25)),
}


@pytest.mark.parametrize("kind", MODELS)
def test_every_model_saves_scores_and_samples_from_its_checkpoint_alone(
    faces, kind, command, device
):
    model = MODELS[kind]()
    mlgen.fit(model, faces, Natural(), max_iter=5, device=device)
    mlgen.save(model, "model.pt")
    loaded = mlgen.load("model.pt")
    assert torch.equal(loaded(faces), model(faces))
    torch.testing.assert_close(loaded.to(device)(faces).cpu(), model(faces), rtol=1e-3, atol=1e-3)

    command("sample", "checkpoint=model.pt", "n=300", "seed=4", "device=cpu", "hydra.run.dir=out")
    samples = torch.from_numpy(np.load("out/samples.npy"))
    assert torch.equal(samples, model.sample(300, seed=4)[:, 0])
    assert not torch.equal(samples, model.sample(300, seed=5)[:, 0])
    assert samples.shape[1:] == ((22, 22) if kind == "posed" else (25, 25))
    assert_standardized(samples)
    roughness = samples.diff(dim=2).square().sum((1, 2)).median()
    assert roughness < 0.4  # white noise has 2, so the smooth background was kept


def test_a_random_field_is_kept_by_its_bandwidth(faces, tmp_path):
    model = MODELS["plain"]()
    mlgen.fit(model, faces, GRF(np.float64(2.5)))
    mlgen.save(model, tmp_path / "model.pt")
    assert mlgen.load(tmp_path / "model.pt").background == GRF(2.5)


def test_coarse_samples_have_the_drawn_correlations_at_full_resolution(faces):
    model = mlgen.TemplateMixture(1, (10, 10), front_end=mlgen.Downsample((10, 10)))
    mlgen.fit(model, faces, GRF())
    s = model.match(model.sample(2000)).correlation
    assert stats.kstest(s, feature_distribution(model.rates.item())).pvalue > 0.01


@pytest.mark.parametrize("n", [0, 10**9])
def test_impossible_counts_are_refused(n):
    with pytest.raises(mlgen.InputError, match=f"n={n}"):
        MODELS["plain"]().sample(n)
