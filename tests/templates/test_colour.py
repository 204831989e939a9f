"""Colour, and any other number of channels."""

import csv
import io
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from planted import textures
from skimage import color, data

import mlgen
from mlgen.backgrounds import IID, Clutter, Natural

LUMA = np.array([0.299, 0.587, 0.114])
# Two tints that add no brightness.
RED = np.array([1, -0.299 / 0.587, 0])
HUES = 70 * np.stack([RED, np.array([-0.114 / 0.299, 0, 1])])


def discs(count, seed=0):
    """(N, 16, 16, 3) bytes: a disc of class ``index % 2``'s hue on a grey texture."""
    y, x = np.mgrid[:16, :16] - 7.5
    grey = 128 + 12 * textures(np.random.default_rng(seed), count, (16, 16))
    tints = (np.hypot(y, x) < 5)[..., None] * HUES[np.arange(count) % 2][:, None, None]
    return (grey[..., None] + tints).round().astype(np.uint8)


def write(folder, images):
    Path(folder).mkdir()
    for index, image in enumerate(images):
        Image.fromarray(image).save(f"{folder}/{index:02d}.png")
    return folder


def agreement(folder):
    with Path(folder, "scores.csv").open() as file:
        found = np.array([int(row["template"]) for row in csv.DictReader(file)])
    same = (found == np.arange(len(found)) % 2).mean()
    return max(same, 1 - same)


def test_classes_that_differ_only_in_hue_are_told_apart_and_sampled_in_their_colours(command):
    assert abs(HUES @ LUMA).max() < 1e-9
    write("seen", discs(40)), write("new", discs(60, seed=1))
    for run, colour in (("grey", "false"), ("colour", "true")):
        settings = "data.path=seen", "model.n_templates=2", f"data.colour={colour}"
        command("train", *settings, f"hydra.run.dir={run}")
        command("score", f"checkpoint={run}", "data.path=new", f"hydra.run.dir={run}")
    assert agreement("grey") < 0.7
    assert agreement("colour") == 1

    command("sample", "checkpoint=colour", "n=40", "hydra.run.dir=colour")
    samples = torch.tensor(np.load("colour/samples.npy"))
    tints = samples[:, :, 6:10, 6:10].mean((2, 3)) - samples[:, :, [0, -1]].mean((2, 3))
    hues = torch.tensor(HUES).float()
    cosines = torch.cosine_similarity(tints[:, None], hues, dim=2)
    assert cosines.amax(1).median() > 0.95
    assert 10 <= cosines.argmax(1).sum() <= 30
    for name in ("templates", "samples"):
        pixels = np.asarray(Image.open(f"colour/{name}.png"), float)
        assert (pixels[..., 0] - pixels[..., 1] > 100).any()
        assert (pixels[..., 2] - pixels[..., 0] > 100).any()


def test_a_model_converts_its_input_as_it_was_trained(tmp_path):
    folder, images = write(tmp_path / "a", discs(8)), discs(8)
    coloured, grey = (
        mlgen.TemplateMixture(2, (16, 16), channels=3),
        mlgen.TemplateMixture(2, (16, 16)),
    )
    kept = mlgen.read_patches(folder, colour=True)
    assert torch.equal(kept.stack(), torch.tensor(images).permute(0, 3, 1, 2))
    forms = (
        kept,
        mlgen.read_patches(folder),
        mlgen.ImageFolder(folder),
        [*map(Image.fromarray, images)],
    )
    for model in (coloured, grey):
        for form in forms:
            torch.testing.assert_close(model(form), model(images), atol=1e-3, rtol=1e-4)
    assert torch.equal(coloured(images[..., 0]), coloured(images[..., [0, 0, 0]]))
    with pytest.raises(mlgen.InputError, match="channels=3"):
        mlgen.fit(grey, kept, IID())


def test_every_kind_of_file_gives_the_same_colours(tmp_path):
    image = data.astronaut()[100:132, 200:240]
    picture, planes = Image.fromarray(image), image.transpose(2, 0, 1)
    picture.save(tmp_path / "plain.png")
    picture.convert("RGBA").save(tmp_path / "opaque.png")
    picture.convert("CMYK").save(tmp_path / "cmyk.tif")
    picture.convert("YCbCr").save(tmp_path / "ycbcr.tif")
    picture.quantize(256).save(tmp_path / "palette.tif")
    tifffile.imwrite(tmp_path / "planar.tif", planes, photometric="rgb", planarconfig="separate")
    tifffile.imwrite(tmp_path / "imagej.tif", planes, imagej=True, metadata={"mode": "composite"})
    tifffile.imwrite(tmp_path / "turned.tif", np.rot90(image), extratags=[(274, "H", 1, 6)])
    lab = (color.rgb2lab(image) * [2.55, 1, 1]).round().astype(int).astype(np.uint8)
    tifffile.imwrite(tmp_path / "lab.tif", lab, photometric="cielab")
    patches = mlgen.read_patches(tmp_path, colour=True)
    for name, found in zip(patches.names, patches, strict=True):
        assert found.shape == planes.shape, name
        error = found.double().numpy() - planes
        assert abs(error).mean() < {"lab.tif": 3, "palette.tif": 3, "ycbcr.tif": 2}.get(
            name, 1e-3
        ), name


def test_grey_files_among_colour_ones_become_colour(tmp_path):
    folder = write(tmp_path / "a", [*discs(2), discs(1)[0, :, :, 0]])
    stack = mlgen.read_patches(folder, colour=True).stack()
    assert stack.shape == (3, 3, 16, 16)
    assert np.array_equal(stack[2, 1], discs(1)[0, :, :, 0])


@pytest.mark.parametrize("channels", [2, 5])
@pytest.mark.parametrize("last", [False, True])
def test_any_number_of_channels_is_kept(channels, last, tmp_path):
    stack = np.random.default_rng(0).normal(size=(6, channels, 12, 14))
    np.save(tmp_path / "a.npy", np.moveaxis(stack, 1, 3) if last else stack)
    np.testing.assert_array_equal(
        mlgen.read_patches(tmp_path / "a.npy", colour=True).stack(), stack
    )


def test_five_channels_train_scan_and_sample_with_the_defaults(command):
    rng = np.random.default_rng(0)
    thing = textures(rng, 5, (12, 14), blur=1.5)
    np.save("crops.npy", thing + 0.3 * rng.normal(size=(12, 5, 12, 14)))
    scene = textures(rng, 5, (60, 70), blur=1.5)
    scene[:, 20:32, 30:44] = thing
    np.save("scene.npy", scene[None])
    command(
        "train", "data.path=crops.npy", "data.colour=true", "model.n_templates=1", "hydra.run.dir=a"
    )
    model = mlgen.load("a")
    assert model.sample(2).shape == (2, 5, 12, 14)
    model.calibrate_([textures(rng, 5, (80, 80))])
    mlgen.save(model, "b.pt")
    command(
        "detect", "checkpoint=b.pt", "data.path=scene.npy", "false_alarms=100", "hydra.run.dir=b"
    )
    best = next(csv.DictReader(Path("b/detections.csv").read_text().splitlines()))
    assert (float(best["x"]), float(best["y"]), float(best["scale"])) == (36.5, 25.5, 1)


@pytest.mark.parametrize("kind", [Natural, Clutter])
def test_a_photographic_background_has_its_photographs_colours(kind, tmp_path):
    reddish = (data.grass()[:150, :150, None] * [0.5, 0.1, 0.1] + [120, 20, 20]).astype(np.uint8)
    photographs = mlgen.ImageFolder(write(tmp_path / "a", [reddish]))
    patches = kind(photographs).sample(50, (3, 8, 8), torch.Generator()).patches
    assert (patches[:, 0] > patches[:, 1:].amax(1)).all()


def test_a_colour_detector_finds_its_hue_and_shows_it_in_a_notebook():
    crops = discs(24)[::2].repeat(2, 1).repeat(2, 2)
    detector = mlgen.Detector(1, (32, 32), channels=3)
    mlgen.EM(detector, crops, IID()).finish(calibrate=False)
    detector.calibrate_([data.coffee()[:150, :150]])
    red, blue = discs(2, seed=3).repeat(2, 1).repeat(2, 2)
    scene = np.pad(np.hstack([blue, red]), ((15, 15), (15, 15), (0, 0)), constant_values=128)
    (found,) = detector.detect(scene, 100, min_scale=1, max_scale=1, rotations=[0])
    assert abs(float(found.x[0]) - 62.5) < 3

    shown = np.asarray(Image.open(io.BytesIO(found[:1]._repr_png_())), int)
    is_lime = (shown == [0, 255, 0]).all(2)
    left, top, right, bottom = found.boxes[0].round().long().tolist()
    assert is_lime[top - 1 : top + 1, left + 2 : right - 2].any(0).all()
    assert not is_lime[:, : left - 2].any()
    assert not is_lime[bottom + 2 :].any()
    assert shown[31, 31, 2] - shown[31, 31, 0] > 60  # the blue disc is still blue
    assert Image.open(io.BytesIO(detector._repr_png_())).mode == "RGB"


def test_a_library_and_a_model_show_themselves_in_a_notebook():
    library = mlgen.load(Path(__file__).parents[1] / "released/0.3.0/library_gradient.pt")
    model = mlgen.TemplateMixture(3, (2, 600))
    model.weights[:] = torch.tensor([0.5, 0.3, 0.2])
    assert model.captions() == ["0: 50%", "1: 30%", "2: 20%"]
    for shown in (library, model):
        assert np.ptp(Image.open(io.BytesIO(shown._repr_png_())).convert("L")) > 200
