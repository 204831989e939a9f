"""Scanning whole images, against float64 and planted truth."""

import numpy as np
import oracle
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view
from planted import random_model, textures
from scipy.special import logsumexp
from skimage import data

import mlgen
from mlgen.core.guest import plain_torch
from mlgen.templates.scanning.calibration import Calibration
from mlgen.templates.scanning.layers import as_image
from mlgen.templates.scoring.correlator import Correlator

ONE_POSE = mlgen.Scan(min_scale=1, max_scale=1, rotations=[0])


def exact_correlations(image, templates):
    windows = sliding_window_view(image.astype(np.float64), templates.shape[1:])
    windows = windows - windows.mean((2, 3), keepdims=True)
    norms = np.sqrt((windows**2).sum((2, 3)))
    units = templates - templates.mean((1, 2), keepdims=True)
    units /= np.linalg.norm(units, axis=(1, 2), keepdims=True)
    return np.einsum("yxhw,mhw->myx", windows, units) / np.where(norms > 0, norms, np.inf)


@pytest.mark.parametrize("fft", [False, True])
@pytest.mark.parametrize(("offset", "gain"), [(0, 1), (10_000, 1), (0, 1e-9)])
def test_correlations_match_float64_beside_flat_regions(fft, offset, gain, device):
    image = data.camera()[20:170, 150:330].astype(np.float64)  # smooth sky, and black hair
    image[:50, :70], image[20, 30] = 255, 254
    templates = textures(np.random.default_rng(0), 3, (30, 40), blur=3)
    correlator = Correlator(torch.tensor(templates, device=device)[:, None], fft)
    with plain_torch():
        pixels = as_image(((image + offset) * gain).astype(np.float32), "image").to(device)
        found = torch.mul(*correlator(pixels))
    np.testing.assert_allclose(found.cpu(), exact_correlations(image, templates), atol=1e-3)


def test_a_box_has_the_model_s_own_score(device):
    model = random_model(0, (9, 12), sigmas=(0.2, 0.4))
    image = data.camera()[100:160, 200:280]
    found, tried = model.to(device).scanner().detect(as_image(image, "image"), ONE_POSE, -np.inf)
    assert tried == (60 - 9 + 1) * (80 - 12 + 1)
    s = exact_correlations(image, model.templates.detach().cpu().double().numpy()[:, 0])
    weights, rates, sigmas = (
        v.cpu().double().numpy()[:, None, None] for v in (model.weights, model.rates, model.sigmas)
    )
    feature = np.log(rates / (1 - np.exp(-2 * rates))) - rates * (1 - s)
    terms = (
        np.log(weights)
        + feature
        + s.clip(0) ** 2 / (2 * sigmas**2)
        + np.log(2 * np.pi * sigmas**2) / 2
    )
    rows, columns = (found.y - 4).long(), (found.x - 5.5).long()
    assert len(found) > 10
    np.testing.assert_allclose(found.log_ratio, logsumexp(terms, 0)[rows, columns], atol=2e-3)
    assert terms.max(0)[rows[0], columns[0]] == terms.max()
    assert found.template.tolist() == terms.argmax(0)[rows, columns].tolist()


@pytest.mark.parametrize(("scale", "degrees"), [(1, 0), (0.5, -15), (2, 15), (2**0.5, 90)])
def test_a_planted_template_is_found_with_its_pose(scale, degrees, device):
    rng = np.random.default_rng(1)
    model = mlgen.TemplateMixture(2, (24, 32))
    model.templates.data = torch.tensor(textures(rng, 2, (24, 32), blur=2.5)).float()[:, None]
    pixels, support = oracle.warp(model.templates[1].detach().double().numpy(), scale, degrees)
    image, (height, width) = 0.2 * pixels.std() * rng.normal(size=(130, 150)), support.shape
    image[30 : 30 + height, 50 : 50 + width][support] += pixels[0][support]
    scan = mlgen.Scan(rotations=(-15, 0, 15, 90))
    best = model.to(device).scanner().detect(as_image(image, "image"), scan, 0)[0][:1]
    assert (int(best.template), float(best.rotation)) == (1, degrees)
    assert [float(best.height), float(best.width)] == pytest.approx([24 * scale, 32 * scale])
    centre = [50 + (width - 1) / 2, 30 + (height - 1) / 2]
    assert [float(best.x), float(best.y)] == pytest.approx(centre, abs=0.75 * scale)
    reach = (best.corners[0].amax(0) - best.corners[0].amin(0)).tolist()
    assert reach == pytest.approx([width, height], abs=3)


@pytest.mark.parametrize("one_sided", [True, False])
def test_a_negative_is_not_the_thing(one_sided):
    model = random_model(0, (12, 12), n_templates=1, one_sided=one_sided)
    template = model.templates[0, 0].detach().numpy()
    # Alone it is the only window, and so a peak.
    assert not model.scanner().detect(as_image(-template, "image"), ONE_POSE, -np.inf)[0]
    # Nor does a negative's term add to that of a template that matches.
    both = random_model(0, (12, 12), n_templates=2, one_sided=one_sided)
    both.templates.data = torch.cat([-model.templates, model.templates]).detach()
    both.rates[:], both.weights[:] = 1e-3, 0.5
    (score,) = both.scanner().detect(as_image(template, "image"), ONE_POSE, -np.inf)[0].log_ratio
    both.one_sided = True
    assert score == pytest.approx(float(both(template).detach()), abs=1e-2)


def test_thresholds_follow_the_scores_and_then_their_tail():
    # Exponential quantiles: exp(-t) of the windows are above t.
    windows = 100_000
    calibration = Calibration(-torch.log((torch.arange(4096) + 1) / windows), windows)
    for share in (1e-2, 1e-3, 1e-5, 1e-6):
        assert calibration.threshold(share) == pytest.approx(-np.log(share), abs=0.3)


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        (np.zeros(40), {}, "N, H, W"),
        ([np.zeros((40, 40, 2))], {}, "grey"),
        ([np.zeros((0, 40))], {}, "shape"),
        (["a.png"], {}, "no array"),
        ([], {"false_alarms": 0}, "false_alarms"),
        ([], {"min_scale": 3}, "`min_scale`"),
        ([], {"rotations": []}, "`rotations`"),
    ],
)
def test_bad_input_is_refused(images, options, message):
    model = random_model(0, (8, 8))
    model.calibration = Calibration(torch.linspace(9, 0, 50), 1000)
    with pytest.raises(mlgen.InputError, match=message):
        model.detect(images, **options)
