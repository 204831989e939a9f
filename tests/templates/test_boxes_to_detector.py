"""A detector that is learned from boxes or from one crop, against planted truth."""

import copy
import math

import numpy as np
import pytest
import torch
from PIL import Image
from planted_things import scenes, thing
from skimage import data
from torchvision.ops import box_iou, nms

import mlgen
from mlgen.core.boxes import Ranking, assign
from mlgen.templates.scanning.suppression import suppress

KINDS = ("arrow", "ring")


@pytest.fixture(scope="module")
def fitted():
    images, boxes = scenes(0, 3, KINDS)
    return (model := mlgen.Detector()), mlgen.fit(model, images, boxes=boxes)


def test_two_classes_are_found_and_counted(fitted, device):
    model, report = fitted
    images, boxes = scenes(1, 2, KINDS)
    metrics = copy.deepcopy(model).to(device).evaluate(images, boxes).metrics()
    assert (metrics["f1"], metrics["count_error"]) == (1, 0)
    assert report.evaluation.metrics()["f1"] > 0.9
    found = model.detect(images[:1])[0]
    best = box_iou(boxes.corners[:6], found.upright).max(1)
    assert best.values.min() > 0.75
    assert [found.labels[k] for k in found.label[best.indices]] == list(boxes.labels[:6])


def test_the_threshold_can_be_overridden_and_a_near_miss_is_kept(fitted):
    model, (images, _) = fitted[0], scenes(1, 1, KINDS)
    (usual,), (more,) = model.detect(images), model.detect(images, top_k=9)
    assert (len(usual), len(more)) == (6, 9)
    (none,) = model.detect(images, threshold=1e4)
    assert len(none) == 0
    assert none.nearest.log_ratio == usual.log_ratio[0]
    with pytest.warns(UserWarning, match="cannot be met"):
        model.threshold(1e-9)


def test_the_score_map_is_high_on_the_things_alone(fitted):
    images, boxes = scenes(1, 1, KINDS)
    scores = fitted[0].score_map(images[0])
    x, y = ((boxes.corners[:, :2] + boxes.corners[:, 2:]) / 2).long().T
    assert scores.shape == (180, 240)
    assert scores[y, x].min() > scores[75:85].max()


def test_checkpoints_and_state_dicts_hold_it_all(fitted, tmp_path):
    model, (images, _) = fitted[0], scenes(1, 1, KINDS)
    mlgen.save(model, tmp_path / "model.pt")
    (bare := mlgen.Detector()).load_state_dict(model.state_dict())
    for other in (mlgen.load(tmp_path), bare):
        assert other.thresholds() == model.thresholds()
        torch.testing.assert_close(other.detect(images)[0].upright, model.detect(images)[0].upright)
    assert mlgen.load(tmp_path).sample(2).shape[:2] == (2, 3)


def test_changed_templates_get_a_new_calibration_and_new_deviations(fitted):
    model = copy.deepcopy(fitted[0])
    assert model.refresh_().calibration is not None
    model.templates.data = torch.randn(model.templates.shape, generator=torch.manual_seed(0))
    assert model.refresh_().calibration is None
    assert not torch.allclose(model.sigmas, fitted[0].sigmas, rtol=0.01)


def test_things_that_nobody_boxed_do_not_raise_the_threshold():
    boxes = [[131, 29, 180, 74], [245, 95, 297, 144], [84, 107, 122, 145], [80, 174, 125, 218]]
    boxes += [[143, 236, 202, 288], [335, 248, 382, 289]]
    mlgen.fit(model := mlgen.Detector(), [data.coins()], boxes=[boxes])
    assert len(model.detect([data.coins()])[0]) == 24


def test_thin_things_at_any_angle_get_their_angles_and_shapes():
    images, boxes = scenes(0, 3, ["bar"], turned=True)
    report = mlgen.fit(model := mlgen.Detector(), images, boxes=boxes)
    assert report.classes["bar"].poses == "any angle"
    assert model.evaluate(*scenes(1, 2, ["bar"], turned=True)).metrics()["ap50"] > 0.9
    scene = Image.fromarray(data.gravel()[:120, :120] // 2 + 50).convert("RGB")
    scene.paste(bar := thing("bar", side=46).rotate(35, Image.BICUBIC), (40, 40), bar)
    (found,) = model.detect([scene], top_k=1)
    assert float(found.rotation) % 180 == pytest.approx(35, abs=8)
    assert found.width > 2.5 * found.height


def test_one_icon_is_found_in_its_own_colour_and_when_it_is_cut():
    mlgen.fit(model := mlgen.Detector(), [red := thing()])
    scene, corners = Image.fromarray(data.coffee()[:200, :300]), [(33, 41), (200, 120), (120, -7)]
    for own, corner in zip(
        [red] * 3 + [thing(colour=(40, 141, 60))], [*corners, (100, 110)], strict=True
    ):
        scene.paste(own, corner, own)
    found, absent = model.detect([scene, data.colorwheel()[100:300, 100:300]])
    assert (len(found), len(absent)) == (3, 0)
    apart = torch.cdist(torch.tensor(corners).double() + 19.5, torch.stack([found.x, found.y], 1))
    assert (apart.amin(1) < torch.tensor([0.2, 0.2, 3])).all()


def test_a_backbone_from_a_folder_goes_into_the_checkpoint(tmp_path):
    import timm

    torch.manual_seed(0)
    timm.models._hub.save_for_hf(
        timm.create_model("test_resnet"), tmp_path / "net", None, None, True
    )
    model = mlgen.Detector(front_end=mlgen.front_ends.Pretrained(backbone=str(tmp_path / "net")))
    images, boxes = scenes(0, 2)
    mlgen.fit(model, images, boxes=boxes)
    mlgen.save(model, tmp_path / "model.pt")
    (tmp_path / "net").rename(tmp_path / "gone")
    images, boxes = scenes(1, 1)
    found = mlgen.load(tmp_path).detect(images, top_k=6)[0]
    torch.testing.assert_close(found.log_ratio, model.detect(images, top_k=6)[0].log_ratio)
    assert box_iou(boxes.corners, found.upright).amax(1).min() > 0.5


def detections(rows, angle=0.0):
    x, y, width, height = rows.T
    zeros = torch.zeros(len(rows), dtype=torch.long)
    score, ones = torch.arange(len(rows), 0, -1).double(), torch.ones_like(x)
    fields = score, zeros, ones, angle * ones, x, y, width, height, ones, zeros.bool(), zeros
    return mlgen.Detections(*fields, torch.zeros(len(rows), 4).double())


@pytest.mark.parametrize("angle", [0, 60])
def test_suppression_is_torchvision_s_however_the_scene_is_turned(angle):
    rows = torch.rand(300, 4, generator=torch.manual_seed(0)).double()
    rows = rows * torch.tensor([99, 99, 40, 8]) + 3
    upright = detections(rows)
    expected = upright.log_ratio[nms(upright.boxes, upright.log_ratio, 0.3)]
    centres = torch.view_as_complex(rows[:, :2].contiguous()) * np.exp(-1j * math.radians(angle))
    turned = detections(torch.cat([torch.view_as_real(centres), rows[:, 2:]], 1), angle)
    kept = suppress(turned, torch.ones(300, dtype=torch.bool), 0.3, math.inf, votes=False)
    assert kept.log_ratio.tolist() == expected.tolist()


def test_a_ranking_has_the_figures_that_are_worked_out_by_hand():
    truth = torch.tensor([[0.0, 0, 10, 10], [20, 0, 30, 10]])
    hits = assign(truth[[0, 0, 1]] + 1, truth) >= 0  # the second is a duplicate
    summary = Ranking(torch.tensor([3.0, 2, 1]), hits, 2).summary(1.5)
    ap = (51 + 50 * 2 / 3) / 101
    expected = {"ap50": ap, "precision": 0.5, "recall": 0.5, "f1": 0.5, "best_f1": 0.8}
    assert summary == pytest.approx(expected)


def test_crops_are_held_out_however_many_there_are(faces):
    report = mlgen.fit(mlgen.Detector(), faces[:80])  # every fourth is aligned, and folds are four
    assert report.classes["thing"].is_validated
