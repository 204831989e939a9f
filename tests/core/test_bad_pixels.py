"""A bad pixel spoils only the windows that hold it."""

import csv
import json
from itertools import product

import numpy as np
import pytest
import tifffile
import torch
from planted import random_model
from planted_things import tensors
from released.pin import HERE
from skimage import data

import mlgen
from mlgen.backgrounds import Clutter
from mlgen.core.images.outliers import bad_pixels
from mlgen.templates.backgrounds.photographs import bundled_photographs
from mlgen.templates.scanning.layers import as_image

RELEASED = HERE / "0.2.0"
INPUTS = dict(np.load(RELEASED / "inputs.npz"))
VALUES = [np.nan, np.inf, -9999, 65535, -3.4e38]
SPECKS, STRIPS = [np.s_[2, 3], np.s_[1:4, 1:4]], [np.s_[:, 0], np.s_[-3:]]
ONE_POSE = {"min_scale": 1, "max_scale": 1, "rotations": [0]}


def spoiled(image, value, *places):
    image = image.astype(np.float32)
    for place in places:
        image[place] = value
    return image


def scan(model, image, **poses):
    return model.scanner().detect(as_image(image, "image"), mlgen.Scan(**poses), -np.inf)


@pytest.mark.parametrize("value", VALUES)
@pytest.mark.parametrize("name", ["plain", "detector"])
@pytest.mark.parametrize(
    "places",
    [[np.s_[20, 48]], [np.s_[:, 66]], [np.s_[44:, :70], np.s_[:40, 62:]]],
    ids=["beside a face", "a column", "most of the image"],
)
def test_the_faces_are_found_as_before(name, places, value, device):
    model = mlgen.load(RELEASED / f"{name}.pt").to(device)
    clean, found = (
        scan(model, image, min_scale=0.8, max_scale=1.25)[0]
        for image in (INPUTS["scene"], spoiled(INPUTS["scene"], value, *places))
    )
    torch.testing.assert_close(found.boxes[:2], clean.boxes[:2], atol=1e-12, rtol=0)
    # The detector's features look some pixels past a box, into what was filled in.
    tolerance = 0.03 if name == "detector" else 1e-3
    torch.testing.assert_close(found.log_ratio[:2], clean.log_ratio[:2], rtol=tolerance, atol=0)


@pytest.mark.parametrize("tile", [None, 16])
@pytest.mark.parametrize("degrees", [0, 90])
def test_exactly_the_windows_with_a_missing_pixel_are_left_out(degrees, tile):
    model, image = random_model(0, (9, 12)), data.camera()[100:160, 200:280]
    poses = ONE_POSE | {"rotations": [degrees], "tile": tile}
    every = scan(model, image, **poses)[1]
    assert scan(model, spoiled(image, np.nan, (30, 40)), **poses)[1] == every - 9 * 12
    assert scan(model, spoiled(image, 1e6, (30, 40)), **poses)[1] == every
    assert scan(model, np.full((30, 30), np.nan), **poses)[1] == 0


def test_a_rare_bright_thing_is_not_taken_for_bad_pixels():
    model = random_model(0, (9, 9), n_templates=1)
    image = np.random.default_rng(0).normal(size=(200, 200))
    image[50:59, 70:79] += 1e5 * model.templates[0, 0].detach().numpy()
    image[150, 20] = -3e38
    best = scan(model, image, **ONE_POSE)[0][:1]
    assert (float(best.x), float(best.y)) == (74, 54)
    assert best.correlation > 0.999


@pytest.mark.parametrize("value", VALUES)
@pytest.mark.parametrize(
    ("name", "place"),
    # Templates are found in the grass up to the scene's edge, where a strip would be in their way.
    [*product(["gradient", "gabor"], SPECKS + STRIPS), *product(["templates"], SPECKS)],
)
def test_a_library_sees_what_it_saw(name, place, value):
    library = mlgen.load(RELEASED / f"library_{name}.pt")
    image = INPUTS["scene"] if name == "templates" else INPUTS["shapes"][0]
    clean, found = library([image, spoiled(image, value, place)], groupings=2)
    assert clean.norm() > 0
    assert (found - clean).norm() < 0.05 * clean.norm()


def test_many_hot_pixels_change_no_default():
    rng, shapes = np.random.default_rng(0), INPUTS["shapes"][:6]
    clean = shapes.repeat(3, 1).repeat(3, 2) + rng.normal(0, 2, (6, 144, 144))
    hot = np.where(rng.random(clean.shape) < 0.003, rng.uniform(900, 65535, clean.shape), clean)
    primitives = mlgen.GradientEdgels()
    spacings = [primitives.fitted(primitives.read(images)).spacing for images in (clean, hot)]
    assert spacings[1] == pytest.approx(spacings[0], rel=0.01)


def test_many_hot_pixels_leave_the_windows_between_them_alone():
    model, scene = mlgen.load(RELEASED / "detector.pt"), INPUTS["scene"].astype(np.float32)
    hot = scene.copy()
    hot[60::7, :70:7] = np.random.default_rng(0).uniform(1e4, 1e6, (5, 10))
    clean, found = (scan(model, image, **ONE_POSE)[0][:2] for image in (scene, hot))
    torch.testing.assert_close(tensors(found), tensors(clean), rtol=0.01, atol=0)


def sparse_page(noise):
    page = 255 - np.random.default_rng(0).integers(0, noise, (200, 200))
    page[50, 40:90], page[60:63, 60:63] = 0, 0
    return page


@pytest.mark.parametrize(
    "image",
    [
        *bundled_photographs(),
        sparse_page(1),
        sparse_page(3),
        np.pad(np.eye(3), 20),
        np.ones((1, 1)),
    ],
)
def test_a_clean_image_has_no_bad_pixels(image):
    assert not bad_pixels(np.asarray(image)).any()


@pytest.mark.parametrize("value", VALUES)
def test_a_background_is_drawn_from_the_other_windows(value):
    ramp = spoiled(np.add.outer(np.arange(60), np.arange(60)) + 9, value, (30, 30), np.s_[:, :9])
    found = Clutter([ramp]).sample(4000, (1, 24, 24), torch.manual_seed(0))
    assert len(found.patches) > 100
    assert found.patches.diff(n=2, dim=2).abs().max() < 1e-4  # every one is a plane
    np.testing.assert_allclose(found.variances, 2 * np.arange(24).var(), rtol=1e-3)


def test_a_variance_model_s_units_do_not_follow_one_pixel(faces):
    model, patches = mlgen.load(RELEASED / "variance.pt"), faces[:9, ::2, ::2]
    torch.testing.assert_close(model(spoiled(patches, 65535, (0, 0, 0)))[1:], model(patches)[1:])
    with pytest.raises(mlgen.InputError, match="grey levels"):
        model(spoiled(patches / 255, 200, (0, 0, 0)))


def test_the_commands_take_a_tiff_s_no_data_value(command, tmp_path):
    for name, image in (("scenes", INPUTS["scene"]), ("shapes", INPUTS["shapes"][0].repeat(2, 0))):
        (tmp_path / name).mkdir()
        tifffile.imwrite(tmp_path / name / "clean.tif", image)
        marked = spoiled(image, 1, np.s_[:4, :9]).astype(np.uint8)
        tifffile.imwrite(tmp_path / name / "marked.tif", marked, extratags=[(42113, "s", 0, "1")])
    detect = ("detect", f"checkpoint={RELEASED}/detector.pt", "data.path=scenes")
    command(*detect, "scan.min_scale=1", "scan.max_scale=1", "hydra.run.dir=found")
    rows = list(csv.DictReader((tmp_path / "found" / "detections.csv").open()))
    places = [[(r["x"], r["y"]) for r in rows if r["name"][0] == first] for first in "cm"]
    assert places[0] == places[1] != []
    parse = ("parse", f"checkpoint={RELEASED}/library_gradient.pt", "data.path=shapes")
    command(*parse, "data.size=[48,48]", "hydra.run.dir=parsed")
    clean, marked = json.loads((tmp_path / "parsed" / "parses.json").read_text())
    assert clean["n_primitives"] == marked["n_primitives"] > 0
