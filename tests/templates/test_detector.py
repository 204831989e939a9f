"""The detector under plain EM; the exact M step; and choosing the number of templates."""

import copy
import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from planted import plant, textures
from planted_things import tensors
from skimage import data
from torchvision.ops import box_iou

import mlgen
from mlgen.backgrounds import GRF, Clutter, Natural
from mlgen.core.images.resizing import resize
from mlgen.templates.backgrounds.photographs import bundled_photographs
from mlgen.templates.backgrounds.simple import DrawnOnce
from mlgen.templates.scanning import calibration
from mlgen.templates.scanning.layers import as_image
from mlgen.templates.sphere import correlations, standardize

# The left halves are the background, and the right halves test it.
HALVES = [np.array_split(photograph, 2, 1) for photograph in bundled_photographs()[1:]]


@pytest.fixture(scope="module", autouse=True)
def quick_calibration():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(calibration, "PIXELS", 300_000)
        yield


@pytest.fixture(scope="module")
def detector(faces):
    model = mlgen.Detector(size=(25, 25))
    mlgen.fit(model, faces[:50], Clutter([left for left, _ in HALVES]), schedule="exact")
    return model


@pytest.fixture(scope="module")
def scene(faces):
    """Unseen faces of three sizes on a photograph, and their boxes."""
    image, boxes = Image.fromarray(data.grass()[:150, :220] // 2 + 60), []
    for face, side, left, top in zip(
        faces[60:], (25, 35, 48), (20, 70, 140), (100, 20, 70), strict=False
    ):
        image.paste(Image.fromarray(face).resize((side, side), Image.BICUBIC), (left, top))
        boxes.append([left, top, left + side, top + side])
    return np.array(image), torch.tensor(boxes).double()


def test_it_tells_unseen_faces_from_other_patches_at_any_size(detector, faces):
    others = detector(data.lfw_subset()[100:]).detach()
    larger = [
        np.array(Image.fromarray(face).resize((60, 60), Image.BICUBIC)) for face in faces[50:]
    ]
    for patches in (faces[50:], larger):
        assert (detector(patches) > others.max()).float().mean() >= 0.94
    torch.testing.assert_close(detector(faces[:5] + 1e4), detector(faces[:5]), atol=0.01, rtol=0)
    assert -10 < detector(np.ones((1, 25, 25))).item() < 0


def test_it_is_differentiable_in_the_patches(detector, faces):
    patches = torch.tensor(np.stack([faces[0], 0 * faces[0]])).float().requires_grad_()
    (gradient,) = torch.autograd.grad(detector(patches).sum(), patches)
    assert gradient.isfinite().all()
    assert detector(patches + 0.3 * gradient.sign())[0] > detector(patches)[0]


def test_it_finds_faces_and_nothing_else(detector, scene, device):
    image, truth = scene
    (found,) = copy.deepcopy(detector).to(device).detect([image], false_alarms=10)
    assert len(found) == 3
    assert box_iou(truth, found.boxes).amax(1).min() > 0.7


@pytest.mark.parametrize("kind", ["detector", "correlation"])
def test_tiled_and_untiled_scans_agree(detector, faces, scene, kind):
    model = detector
    if kind == "correlation":
        mlgen.fit(model := mlgen.TemplateMixture(3, (25, 25)), faces, GRF())
    image, scans = as_image(scene[0], "scene"), [mlgen.Scan(0.8, tile=side) for side in (9999, 23)]
    whole, tiled = (model.scanner().detect(image, scan, -np.inf)[0][:20] for scan in scans)
    assert len(whole) == 20
    torch.testing.assert_close(tensors(tiled), tensors(whole), atol=5e-3, rtol=0)


def test_flat_regions_and_tiny_images_give_no_boxes(detector, scene):
    half_flat = np.hstack([scene[0], np.full((150, 400), 77, np.uint8)])
    blank, tiny, half = detector.detect([np.full((90, 90), 0.1), np.eye(3), half_flat], 1e6)
    assert (len(blank), len(tiny)) == (0, 0)
    assert len(half) > 20
    assert (half.boxes[:, 0] < 220 + 0.6 * half.width).all()


def test_the_false_alarm_rate_holds_on_unseen_photographs(detector):
    images = [right[100:280, :180] for _, right in HALVES]
    boxes = sum(map(len, detector.detect(images, false_alarms=100)))
    assert 100 / 3 < boxes / (len(images) * 180**2 / 1e6) < 100 * 3


def test_a_scan_names_the_device_of_every_new_tensor(detector, scene):
    """One that did not would land on the meta device here, and on the CPU beside a GPU."""
    image, plain = torch.tensor(scene[0][:80, :80]), mlgen.TemplateMixture(2, (5, 5))
    with torch.device("meta"):
        for model in (detector, plain):
            found, _ = model.scanner().detect(as_image(image, "scene"), mlgen.Scan(), -np.inf)
            assert len(found) > 0
            assert found.corners.is_cpu


def test_a_checkpoint_holds_it_all(detector, faces, scene, tmp_path):
    mlgen.save(detector, tmp_path / "model.pt")
    loaded = mlgen.load(tmp_path)
    assert isinstance(loaded, mlgen.Detector)
    torch.testing.assert_close(loaded(faces), detector(faces))
    (bare := mlgen.Detector(size=(25, 25))).load_state_dict(detector.state_dict())
    torch.testing.assert_close(bare(faces), detector(faces))
    assert loaded.threshold(3.0) == detector.threshold(3.0)
    mean_face = resize(torch.tensor(faces.mean(0))[None, None], (36, 36))
    assert correlations(loaded.pictures, mean_face).min() > 0.7
    samples = loaded.sample(40)
    assert samples.shape == (40, 1, 36, 36)
    assert loaded(samples).median() > loaded(data.lfw_subset()[100:]).max()


def test_boxes_are_in_the_pixels_that_the_crops_were_saved_with(command, face_folder, faces):
    Image.fromarray(np.pad(faces[0], ((30, 9), (40, 9)), constant_values=128)).save("scene.png")
    settings = [f"data.path={face_folder}", "data.size=[16,16]", "background=iid"]
    command("train", *settings, "model.n_templates=20", "hydra.run.dir=run")
    command(
        "detect", "checkpoint=run", "data.path=scene.png", "false_alarms=200", "hydra.run.dir=found"
    )
    best = next(csv.DictReader(Path("found/detections.csv").read_text().splitlines()))
    assert [float(best[key]) for key in ("x", "y", "width")] == pytest.approx([52, 42, 25], abs=1.5)


def test_detections_can_be_a_library_s_primitives(command):
    rng = np.random.default_rng(0)
    parts, offsets = textures(rng, 3, (9, 9)), np.array([[0, 0], [16, 4], [5, 18]])
    images = 0.1 * rng.normal(size=(12, 50, 50))
    for image, corner in zip(images, rng.integers(2, 20, (12, 2)), strict=True):
        for part, (x, y) in zip(parts, corner + offsets, strict=True):
            image[y : y + 9, x : x + 9] += part
    np.save("images.npy", images)
    model = mlgen.TemplateMixture(3, (9, 9))
    model.templates.data = torch.tensor(parts).float()[:, None]
    mlgen.save(model, "parts.pt")
    settings = [
        "primitives=templates",
        "primitives.checkpoint=parts.pt",
        "primitives.threshold=0.8",
    ]
    quick = ["learn.spare_iterations=2", "learn.repair_iterations=2"]
    command("compose", "data.path=images.npy", *settings, *quick, "hydra.run.dir=run")
    Path("parts.pt").unlink()
    command("parse", "checkpoint=run", "data.path=images.npy", "overlays=1", "hydra.run.dir=parsed")

    (layer,) = mlgen.load("run").layers
    order = layer.types[0, :3].argmax(1).argsort()
    np.testing.assert_allclose(layer.offsets[0, order], offsets - offsets.mean(0), atol=0.3)
    parses = json.loads(Path("parsed/parses.json").read_text())
    assert {len(entry["trees"][0]["root"]["children"]) for entry in parses} == {3}


@pytest.mark.parametrize("poses", [mlgen.Poses(), mlgen.Poses(shifts=True)])
def test_the_exact_step_ends_where_the_true_likelihood_is_stationary(faces, poses):
    """The reference differentiates the score, with sigma written as a function of the template."""
    patches = faces[:40, ::2, ::2] if poses.shifts else faces[:40, ::3, ::3]
    model = mlgen.TemplateMixture(2, (9, 9), poses).double()
    options = mlgen.FitOptions(schedule="exact", shrinkage=0.5, tol=1e-9, max_iter=300)
    em = mlgen.EM(model, patches, GRF(2), options)
    curve = em.finish().history[-1].log_ratios
    background = em.data.background_sample.patches.flatten(1).double()
    moment = 0.5 * background.T @ background / len(background) + 0.5 * torch.eye(81) / 81

    def slope(templates):
        templates = standardize(templates.detach()).requires_grad_()
        units = standardize(templates).flatten(1)
        sigmas = ((units @ moment) * units).sum(1).sqrt()
        scores = torch.func.functional_call(
            model, {"templates": templates, "sigmas": sigmas}, patches
        )
        return torch.autograd.grad(scores.mean(), templates)[0].norm(), sigmas

    at_end, sigmas = slope(model.templates)
    torch.testing.assert_close(model.sigmas, sigmas)
    assert at_end < 0.01 * slope(em.history[0].parameters.templates)[0]
    assert curve[-1] > curve[0]


def test_auto_finds_the_planted_number():
    truth = [2, 3, 4, 5, 6, 7, 8, 2, 5, 8]
    model, background, found = mlgen.TemplateMixture(1, (8, 8)), DrawnOnce(Natural()), []
    for seed, count in enumerate(truth):
        patches = plant(seed, count, (8, 8), [(8, 8)], mlgen.Poses(), noise=0.7).patches
        options = mlgen.FitOptions(seed=seed, tol=0.01)
        found.append(mlgen.choose_n_templates(model, patches, background, options).n_templates)
    assert np.equal(found, truth).sum() >= 8, found


def test_auto_from_the_command_line_survives_resuming(command):
    np.save("three.npy", plant(0, 3, (8, 8), [(8, 8)], mlgen.Poses(), count=60).patches)
    settings = ["data.path=three.npy", "background=iid", "model.n_templates=auto"]
    assert "Taking 3." in command("train", *settings, "hydra.run.dir=run")
    assert "Taking" not in command("train", "resume=run", "fit.n_init=2", "hydra.run.dir=more")
    assert len(mlgen.load("more").templates) == 3
