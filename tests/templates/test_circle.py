"""Every angle, and poses between the steps of their grid."""

from dataclasses import replace

import numpy as np
import oracle
import pytest
import torch
from planted import blobs, is_sorted, pile, posed
from scipy.special import logsumexp

import mlgen
from mlgen import Poses, TemplateMixture
from mlgen.backgrounds import IID
from mlgen.templates.front_ends.colour_gradients import ColourGradients

CIRCLE = Poses(circle=True)
DISC = np.hypot(*np.mgrid[:24, :24] - 11.5) < 12


def with_templates(things, poses, **settings):
    model = TemplateMixture(len(things), things.shape[-2:], poses, **settings)
    model.templates.data = torch.tensor(things).float().view_as(model.templates)
    return model


def test_the_score_is_that_of_turning_the_pixels(device):
    things = blobs(0, 2)
    model = with_templates(things, replace(CIRCLE, mirror=True)).to(device)
    images = pile(0, things, 2, noise=1.5, mirror=True)[0]
    turned = [posed(t, 1, a, mirrored=m)[DISC] for t in things for _, a, m in model.poses.warps]
    shifts = [(y, x) for y in range(-2, 3) for x in range(-2, 3) if np.hypot(y, x) <= 0.09 * 24]
    for image, found in zip(images, model(images).tolist(), strict=True):
        padded = np.pad(image.astype(float), 2, "reflect")
        windows = [padded[2 + y : 26 + y, 2 + x : 26 + x][DISC] for y, x in shifts]
        s, k = np.array([[oracle.correlation(t, w) for t in turned] for w in windows]), DISC.sum()
        terms = s - np.log(2 * np.sinh(1)) + np.log(2 * np.pi / k) / 2 + k * s.clip(0) ** 2 / 2
        assert found == pytest.approx(logsumexp(terms) - np.log(s.size), rel=0.01)


def test_colour_and_a_patch_s_company_and_size_change_nothing():
    things = blobs(1, 3)
    model = with_templates(things[None], CIRCLE, channels=3)
    image = np.stack([posed(own, 1, 77, 1, -1) for own in things])
    larger = np.pad(image, ((0, 0), (4, 4), (3, 3)))
    best = model.match([image * 50 + 1e4, larger, np.zeros((3, 24, 24))], chunk_size=2)
    np.testing.assert_allclose(best.rotation[:2], 77, atol=0.5)
    np.testing.assert_allclose(
        torch.stack([best.x, best.y], 1)[:2], [[12.5, 10.5], [15.5, 14.5]], atol=0.1
    )
    assert best.correlation[0] > 0.99
    assert best.log_ratio[2] < 0
    assert best.log_ratio[0].item() == pytest.approx(model(image).item(), rel=1e-4)
    posterior = model.posterior(image)
    assert posterior.joint.sum() == pytest.approx(1)
    assert posterior.x[posterior.shifts[0].sum(0).argmax()] == 12.5


@pytest.mark.parametrize("mirror", [False, True])
def test_classes_come_back_centred_and_in_register(mirror, device, tmp_path):
    images, labels, truth = pile(0, blobs(2, 4), 160, noise=0.5, mirror=mirror)
    model = TemplateMixture(4, (24, 24), replace(CIRCLE, mirror=mirror))
    report = mlgen.fit(model, images, device=device, tol=0, max_iter=4)
    assert np.diff(report.history[0].log_ratios).min() > -1e-3
    mlgen.save(model, tmp_path / "model.pt")
    best = mlgen.load(tmp_path).match(images)
    assert is_sorted(best.template, labels)
    assert np.median(np.hypot(best.x - 11.5 - truth[:, 2], best.y - 11.5 - truth[:, 3])) < 0.25
    for label in range(4):
        average = model.align(images[labels == label]).mean(0)[0].numpy()
        template = model.templates[best.template[label], 0].detach().numpy()
        assert oracle.correlation(average[DISC], template[DISC]) > 0.97


@pytest.mark.parametrize(
    "poses",
    [Poses((0.85, 1, 1.18), circle=True), Poses((0.85, 1, 1.18), (-16, -8, 0, 8, 16), True)],
)
def test_poses_are_found_between_the_steps_and_no_scale_is_preferred(poses):
    thing = np.pad(blobs(3, 1, 32), ((0, 0), *[(0 if poses.circle else 4,) * 2] * 2))
    images, _, truth = pile(1, thing, 90, 15, noise=0.3, scales=(0.87, 1.15))
    mlgen.fit(model := TemplateMixture(1, (32, 32), poses), images, IID(), max_iter=10)
    best = model.match(images)
    turns, ratios = (
        (best.rotation.numpy() - truth[:, 1] + 180) % 360,
        best.scale.numpy() / truth[:, 0],
    )
    assert np.median(abs(turns - np.median(turns))) < 1
    assert np.median(abs(ratios / np.median(ratios) - 1)) < 0.02
    assert model.scale_priors.max() < 0.75


def test_the_paper_s_rule_prefers_the_largest_scale(faces):
    face = np.kron(faces[:75].mean(0), np.ones((2, 2)))
    images = np.stack([posed(face, scale)[13:37, 13:37] for scale in (0.9, 1, 1.1)])
    for paper_scales, expected in ((False, [0.9, 1, 1.1]), (True, [1.1] * 3)):
        poses = Poses((0.9, 1, 1.1), shifts=True, refine=False, paper_scales=paper_scales)
        model = with_templates(face[None, 16:34, 16:34], poses)
        assert model.match(images).scale.tolist() == expected


def test_a_circle_works_behind_a_front_end():
    images, labels, _ = pile(0, blobs(4, 3), 60, noise=0.05)
    model = TemplateMixture(3, (6, 6), CIRCLE, front_end=ColourGradients())
    report = mlgen.fit(model, images, tol=0, max_iter=3)
    assert np.diff(report.history[0].log_ratios).min() > -1e-3
    assert is_sorted(model.match(images).template, labels)


@pytest.mark.parametrize(
    ("size", "settings", "words"),
    [((24, 20), {}, "square"), ((200, 200), {}, "128"), ((24, 24), {"variance": True}, "variance")],
)
def test_what_a_circle_cannot_do_is_refused(size, settings, words):
    with pytest.raises(mlgen.InputError, match=words):
        TemplateMixture(2, size, CIRCLE, **settings)
