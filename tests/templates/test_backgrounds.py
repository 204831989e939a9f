import numpy as np
import pytest
import torch
from planted import textures
from scipy.ndimage import gaussian_filter
from skimage import data

import mlgen
from mlgen.backgrounds import GRF, IID, Clutter, Natural
from mlgen.templates.backgrounds.photographs import window_roughness
from mlgen.templates.sphere import correlations

SHAPE = (1, 12, 14)
TEMPLATES = torch.tensor(textures(np.random.default_rng(0), 4, SHAPE[1:], blur=2))[:, None]


def draw(background, count=4000):
    return background.sample(count, SHAPE, torch.Generator().manual_seed(0))


def roughness(patch):
    down, across = np.diff(patch, axis=0)[:, :-1], np.diff(patch, axis=1)[:-1]
    return np.hypot(down, across).max() / patch.std()


@pytest.mark.parametrize("background", [IID(), GRF(), Natural(), Clutter()], ids=lambda b: b.name)
def test_patches_are_standardized(background):
    patches = draw(background).patches.flatten(1)
    assert len(patches) == 4000
    torch.testing.assert_close(patches.sum(1), torch.zeros(4000), atol=1e-3, rtol=0)
    torch.testing.assert_close(patches.norm(dim=1), torch.ones(4000))


def test_iid_deviation_is_one_over_root_n():
    np.testing.assert_allclose(draw(IID()).sigmas(TEMPLATES), (12 * 14) ** -0.5, rtol=0.05)


def test_grf_is_blurred_noise():
    noise = np.random.default_rng(1).normal(size=(4000, 1, 44, 46))
    blurred = torch.tensor(gaussian_filter(noise, (0, 0, 3, 3))[..., 16:-16, 16:-16])
    expected = correlations(TEMPLATES, blurred).square().mean(1).sqrt()
    np.testing.assert_allclose(draw(GRF(3)).sigmas(TEMPLATES), expected, rtol=0.06)


def test_roughness_matches_a_loop_over_windows():
    image = data.camera()[200:230, 200:236] / 255
    pixels = torch.tensor(image)[None, None]
    found = window_roughness(pixels, torch.zeros_like(pixels, dtype=torch.bool), (12, 14), 3)
    expected = [
        [roughness(image[y : y + 12, x : x + 14]) for x in range(0, 23, 3)] for y in range(0, 19, 3)
    ]
    np.testing.assert_allclose(found[0, 0], expected, rtol=1e-8)


def test_natural_patches_are_within_the_eta_that_is_reported_and_clutter_is_not():
    smooth, clutter = draw(Natural(), 500), draw(Clutter(), 500)
    assert max(map(roughness, smooth.patches[:, 0].numpy())) < smooth.eta * 1.01
    assert np.median(list(map(roughness, clutter.patches[:, 0].numpy()))) > 1.5 * smooth.eta


def test_photographs_are_turned_and_neither_fill_nor_flat_windows_get_in():
    ramp = np.tile(np.arange(90.0), (80, 1))
    patches = draw(Clutter([ramp, np.ones((80, 80))]), 2000).patches[:, 0]
    assert patches.flatten(1).norm(dim=1).min() > 0.99
    assert patches.diff(n=2, dim=1).abs().max() < 1e-4  # every one is a plane
    angles = torch.atan2(patches.diff(dim=1)[:, 0, 0], patches.diff(dim=2)[:, 0, 0])
    assert angles.histc(4, -np.pi, np.pi).min() > 100


@pytest.mark.parametrize(
    ("background", "words"),
    [
        (Natural(eta=0.01), "`eta=0.01`"),
        (Natural([np.ones((99, 99))]), "flat"),
        (Clutter([np.eye(8)]), "too small"),
        (Clutter([np.ones((50, 50, 2))]), "grey"),
    ],
)
def test_unusable_photographs_are_refused(background, words):
    with pytest.raises(mlgen.InputError, match=words):
        draw(background)
