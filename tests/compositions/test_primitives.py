import math

import numpy as np
import pytest
import torch
from skimage import data

import mlgen
from mlgen.compositions.primitives.elements import MAX_POINTS
from mlgen.data.letters import render_letters


def points_of(primitives, image, copies=1, device="cpu"):
    images = primitives.read([image])
    (batch,) = primitives.fitted(images).batches(images, copies, 0, torch.device(device))
    points = batch.points
    return [
        (
            points.centres[row][points.present[row]].cpu(),
            points.evidence[row][points.present[row]].cpu(),
        )
        for row in range(copies)
    ]


def step_edge(degrees, side=60):
    y, x = np.mgrid[:side, :side] - (side - 1) / 2
    return np.tanh(x * math.cos(math.radians(degrees)) + y * math.sin(math.radians(degrees)))


@pytest.mark.parametrize("spacing", [1.5, 3.0, 6.0])
@pytest.mark.parametrize("kind", range(8))
@pytest.mark.parametrize(("source", "step"), [(mlgen.GradientEdgels, 45), (mlgen.GaborEdges, 22.5)])
def test_edgels_lie_on_the_edge_with_its_direction(source, step, kind, spacing):
    ((xy, evidence),) = points_of(source(spacing), step_edge(step * kind))
    inner = (xy - 29.5).abs().amax(1) < 18
    angle = math.radians(step * kind)
    off_edge = (xy[inner] - 29.5) @ torch.tensor([math.cos(angle), math.sin(angle)])
    assert inner.sum() >= 18 / spacing
    assert off_edge.abs().max() < spacing / 3
    assert (evidence[inner].argmax(1) == kind).all()
    assert torch.pdist(xy[inner]).min() >= 0.9 * spacing


def test_copies_are_thinned_differently_and_keep_both_sides_of_a_thin_line(device):
    image = np.zeros((40, 40))
    image[:, 20] = 1
    first, second = points_of(mlgen.GradientEdgels(3.0), image, 2, device)
    assert set(first[1].argmax(1).tolist()) == {0, 4}
    assert set(map(tuple, first[0].tolist())) != set(map(tuple, second[0].tolist()))


@pytest.mark.parametrize("source", [mlgen.GradientEdgels, mlgen.GaborEdges])
def test_offset_and_gain_do_not_matter(source):
    image = render_letters()[0].double()
    (plain,) = points_of(source(2.5), image)
    for changed in (image + 10_000, image * 2**-30, image.to(torch.uint8)):
        torch.testing.assert_close(points_of(source(2.5), changed)[0], plain, atol=1e-3, rtol=0)


def test_a_large_image_keeps_its_edges_everywhere():
    image = np.tile(render_letters()[0], (10, 10))
    ((few, _),), ((xy, _),) = (
        points_of(mlgen.GradientEdgels(2.5), own) for own in (image[:64, :64], image)
    )
    counts = np.histogram2d(*xy.T, 10, [(0, 640)] * 2)[0]
    assert len(xy) > 2 * MAX_POINTS
    assert abs(counts / len(few) - 1).max() < 0.25


def test_photographs_get_finer_and_fainter_edges_than_drawings_even_noisy_ones():
    def fitted(images):
        return mlgen.GradientEdgels().fitted(mlgen.GradientEdgels().read(images))

    noisy = render_letters() + 25 * torch.randn(26, 64, 64, generator=torch.manual_seed(0))
    photographs = fitted(data.camera().reshape(4, 128, 4, 128).swapaxes(1, 2).reshape(-1, 128, 128))
    assert (fitted(noisy).fills_frame, photographs.fills_frame) == (False, True)
    assert photographs.threshold < fitted(noisy).threshold


def test_the_spacing_follows_the_shapes_and_not_the_canvas():
    def spacing(images):
        return mlgen.GradientEdgels().fitted(mlgen.GradientEdgels().read(images)).spacing

    small = render_letters()
    assert spacing(render_letters(side=150)) == pytest.approx(spacing(small) * 150 / 64, rel=0.05)
    assert spacing(torch.nn.functional.pad(small, [50] * 4, value=255)) == spacing(small)


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ([np.zeros((4, 2))], "rows of x, y, type"),
        ([np.zeros((2, 3)), [[0, 0, 0], [1, 1, 0.5]]], "patch 1 has an unknown type"),
        ([[[0, 0, -1]]], "unknown type"),
        ([[[np.nan, 0, 1]]], "NaN"),
        ([np.zeros((2**18 + 1, 3))], "over 262,144 points"),
        ([np.ones((5, 3))], "one place"),
        ([[], [[0, 0, 0]]], "hardly any"),
        ([], "no images"),
    ],
)
def test_bad_points_are_refused(tables, message):
    with pytest.raises(mlgen.InputError, match=message):
        mlgen.compose(tables, mlgen.OwnPoints())
