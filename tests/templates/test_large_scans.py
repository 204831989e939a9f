"""What makes a scan fast or small must not change what it finds."""

import numpy as np
import pytest
import tifffile
import torch
from planted_things import scenes, tensors
from skimage import data

import mlgen
from mlgen.core.images import outliers


@pytest.fixture(scope="module")
def detector():
    images, boxes = scenes(0, 2)
    mlgen.fit(model := mlgen.Detector(), images, boxes=boxes)
    return model


def test_a_glance_never_passes_an_image_with_bad_pixels():
    rng, passed = np.random.default_rng(0), 0
    for _ in range(150):
        image = data.camera()[rng.integers(400) :, rng.integers(400) :][:90, :90] ** rng.uniform(
            0.3, 3
        )
        image[*rng.integers(90, size=(2, 2))] += (
            np.ptp(image) * rng.uniform(-3, 3) * rng.integers(2)
        )
        if plain := outliers.plain_range(image[None]):
            assert not outliers.bad_pixels(image).any()
            assert plain == outliers.ordinary_range(image)
            passed += 1
    assert 30 < passed < 140


def test_a_range_of_scales_keeps_the_detector_s_own_steps(detector):
    own = detector.head.scales
    scales = mlgen.Scan(0.41, 2.9).table(detector.head.table()).axes[0]
    assert scales[0] == 0.41
    assert scales[-1] == 2.9
    assert np.isclose(np.c_[own], scales).any(1).all()


def test_trying_every_window_finds_the_same_boxes(detector, monkeypatch):
    image = scenes(6, 1)[0]
    quick = tensors(detector.detect(image)[0])
    monkeypatch.setattr("mlgen.templates.scanning.scanner.LEAST_ROW", 10**9)
    assert len(quick["x"]) == 6
    torch.testing.assert_close(quick, tensors(detector.detect(image)[0]), atol=2e-2, rtol=0)


def test_scales_that_share_a_pass_do_not_depend_on_the_tiles(detector):
    image = scenes(5, 1)[0]
    whole, tiled = (tensors(detector.detect(image, tile=tile)[0]) for tile in (None, 13))
    assert len(whole["x"]) == 6
    torch.testing.assert_close(tiled, whole, atol=2e-2, rtol=0)


@pytest.mark.parametrize(
    "layout",
    [
        {"tile": (64, 80), "compression": "zlib"},
        {"rowsperstrip": 50},
        {"tile": (64, 64), "planarconfig": "separate"},
    ],
)
def test_a_tiff_too_large_to_hold_gives_each_thing_once(detector, layout, tmp_path, monkeypatch):
    images = scenes(3, 4)[0]
    image = np.vstack([np.hstack(images[:2]), np.hstack(images[2:])])
    saved = np.moveaxis(image, 2, 0) if "planarconfig" in layout else image
    tifffile.imwrite(tmp_path / "a.tif", saved, photometric="rgb", **layout)
    monkeypatch.setattr("mlgen.data.images.MAX_IMAGE_PIXELS", 1000)
    monkeypatch.setattr("mlgen.templates.scanning.blocks.BLOCK_SIDE", 100)
    monkeypatch.setattr("mlgen.templates.scanning.blocks.GLANCES", 2)
    (found,), (expected,) = detector.detect(mlgen.ImageFolder(tmp_path)), detector.detect([image])
    assert len(found) == len(expected) == 24
    assert torch.cdist(expected.upright, found.upright).amin(1).max() < 5
    assert found.picture().size == (640, 480)
