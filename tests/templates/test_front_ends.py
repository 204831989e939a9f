"""Front ends of the user's own, from Python."""

import copy

import numpy as np
import oracle
import pytest
import torch
from own_parts import Edges, Stripes
from planted import random_model
from skimage import data
from torch import nn

import mlgen
from mlgen import InputError, Poses, TemplateMixture
from mlgen.backgrounds import GRF, IID
from mlgen.front_ends import Gradients

ONE_POSE = {"min_scale": 1, "max_scale": 1, "rotations": [0]}


@pytest.fixture(scope="module")
def model(faces):
    torch.manual_seed(0)
    model = TemplateMixture(2, (12, 12), front_end=Edges())
    mlgen.fit(model, faces[:60, :24, :24], GRF(1), device="cpu")
    model.calibrate_([data.gravel()[:120, :120]])
    return model


def test_it_trains_and_tells_faces_from_other_things(model, faces):
    assert model.templates.shape == (2, 4, 12, 12)
    others = model(data.lfw_subset()[100:, :24, :24])
    assert (model(faces[60:, :24, :24])[:, None] > others).float().mean() > 0.9  # the AUC


def test_the_score_is_the_oracle_s_on_the_front_end_s_maps(faces):
    front_end, poses = Edges(), Poses((1, 1.2), (0, 10), True, 1)
    plain = random_model(0, (5, 6), poses, channels=4)
    model = TemplateMixture(3, (5, 6), poses, front_end=front_end)
    model.set_parameters(plain.get_parameters())
    patches = [faces[0, :16, :18], faces[1, :15, :17], faces[2, :16, :18]]
    units = [torch.tensor((p - p.min()) / np.ptp(p)).float()[None, None] for p in patches]
    units[1] = units[1][..., :14, :16]  # whole cells only
    maps = [front_end(unit)[0].detach() for unit in units]
    np.testing.assert_allclose(model(patches).detach(), oracle.log_ratios(plain, maps), atol=1e-3)


def test_a_scan_finds_a_planted_face_in_pixels(model, faces):
    scene = data.grass()[:90, :130] // 4 + 90
    scene[30:54, 52:76] = faces[:60, :24, :24].mean(0)
    (found,) = model.detect(scene, 100, **ONE_POSE)
    torch.testing.assert_close(found.boxes[0], torch.tensor([52.0, 30, 76, 54]).double())
    (tiled,) = model.detect(scene, 100, tile=9, **ONE_POSE)
    torch.testing.assert_close(tiled.log_ratio, found.log_ratio, atol=1e-3, rtol=1e-4)


def test_poses_are_in_the_patches_pixels(model, faces):
    shifting = TemplateMixture(
        2, (12, 12), Poses(shifts=True, refine=False), front_end=model.front_end
    )
    shifting.set_parameters(model.get_parameters())
    patch = np.pad(faces[:60, :24, :24].mean(0), ((2, 6), (8, 2)), "edge")
    best = shifting.match(patch)
    assert (float(best.x), float(best.y)) == (8 + 11.5, 2 + 11.5)
    np.testing.assert_allclose(shifting.align(patch)[0, 0], faces[:60, :24, :24].mean(0), atol=1e-3)


def test_gradients_reach_its_parameters(model, faces):
    model, patches = copy.deepcopy(model).double(), faces[60:64, :24, :24]
    weight, step = model.front_end.convolution.weight, 1e-6
    (gradient,) = torch.autograd.grad(before := model(patches).sum(), weight)
    with torch.no_grad():
        weight[1, 0, 2, 1] += step
        slope = (model(patches).sum() - before) / step
    assert float(gradient[1, 0, 2, 1]) == pytest.approx(float(slope), rel=1e-3)


def test_it_is_saved_without_its_code_and_loads_into_a_module_like_it(model, faces, tmp_path):
    mlgen.save(model, path := tmp_path / "a.pt")
    loaded, patches = mlgen.load(path, front_end=Edges()), faces[60:, :24, :24]
    assert torch.equal(loaded(patches), model(patches))
    assert torch.equal(loaded.sample(3), model.sample(3))
    scores = (
        mlgen.Scorer(loaded, (24, 24)).export().module()(torch.tensor(patches)[:, None].float())
    )
    torch.testing.assert_close(scores, model(patches), atol=1e-2, rtol=1e-4)

    class Changed(Edges):
        def forward(self, images):
            return super().forward(images).abs()

    with pytest.raises(InputError, match=r"Edges.*load\(front_end"):
        mlgen.load(path)
    for other in (Edges(5), Changed(), nn.Linear(2, 2)):
        with pytest.raises(InputError, match="differs from the saved Edges"):
            mlgen.load(path, front_end=other)
    mlgen.save(TemplateMixture(2, (5, 5)), path)
    with pytest.raises(InputError, match="needs no"):
        mlgen.load(path, front_end=Edges())
    with pytest.raises(InputError, match="Edges"):
        TemplateMixture(2, (12, 12), channels=4).load_state_dict(model.state_dict(), strict=False)


def test_a_score_does_not_depend_on_its_batch(faces):
    front_end = nn.Sequential(Edges(), nn.BatchNorm2d(4), nn.Dropout())
    front_end.stride, front_end.margin = 2, 1
    model = TemplateMixture(2, (12, 12), front_end=front_end)
    nn.Sequential(model).train()
    torch.testing.assert_close(model(faces[:9])[:2], model(faces[:2]))


def test_a_front_end_for_colour_gets_grey_images_as_rgb(faces):
    model = TemplateMixture(2, (12, 12), front_end=Edges(channels=3))
    mlgen.fit(model, faces[:20], IID(), max_iter=2)
    assert torch.equal(model(faces[:4]), model(faces[:4, :, :, None].repeat(3, 3)))


def test_a_detector_takes_one_too(faces):
    detector = mlgen.Detector(2, (25, 25), front_end=Edges())
    mlgen.EM(detector, faces[:30], GRF(1), mlgen.FitOptions(max_iter=3)).finish(calibrate=False)
    assert detector(faces[60:]).median() > detector(data.lfw_subset()[100:]).quantile(0.95)


def test_gradients_in_a_plain_mixture_come_back_with_what_they_learned(faces, tmp_path):
    model = TemplateMixture(2, (8, 8), front_end=Gradients())
    blank = copy.deepcopy(model)
    mlgen.fit(model, faces[:20], GRF(1), max_iter=2)
    assert not torch.equal(model.front_end.whitening, blank.front_end.whitening)
    mlgen.save(model, tmp_path / "a.pt")
    blank.load_state_dict(model.state_dict())
    for again in (mlgen.load(tmp_path / "a.pt"), blank):
        assert torch.equal(again(faces[20:25]), model(faces[20:25]))


def test_a_background_need_not_standardize_its_patches(faces):
    model = TemplateMixture(1, (25, 25))
    mlgen.fit(model, faces[:20], Stripes())
    patches = Stripes().sample(4000, (1, 25, 25), torch.Generator().manual_seed(5)).patches
    template = model.templates.detach().numpy().ravel()
    measured = [oracle.correlation(template, patch.numpy().ravel()) for patch in patches]
    assert float(model.sigmas) == pytest.approx(np.std(measured), rel=0.05)


def changed(module, **attributes):
    vars(module).update(attributes)
    return module


@pytest.mark.parametrize(
    ("front_end", "poses", "words"),
    [
        (nn.Conv2d(1, 2, 1), None, "stride, 1 or more"),
        (changed(Edges(), stride=3), None, "promises 12x12 cells"),
        (Edges(channels=2), None, "fails on 1 and on 3"),
        (torch.sqrt, None, "give an nn.Module"),
        (Gradients(), Poses(rotations=(0, 90)), "within 22.5 degrees"),
        (Edges(), Poses(mirror=True), "leave `mirror` out"),
    ],
)
def test_what_cannot_work_is_refused(front_end, poses, words):
    with pytest.raises(InputError, match=words):
        TemplateMixture(2, (6, 6), poses, front_end=front_end)
