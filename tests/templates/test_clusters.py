"""Sorting a pile of images."""

import numpy as np
import pytest
import torch
from planted import blobs, is_sorted, pile
from sklearn.datasets import load_digits
from sklearn.metrics import adjusted_rand_score

import mlgen
from mlgen.data.letters import render_letters


@pytest.mark.parametrize("count", [3, 7])
def test_auto_finds_planted_clusters_and_new_images_are_assigned(count, device):
    things = blobs(count, count)
    images, labels, _ = pile(0, things, 30 * count, 10, 0.1)
    model = mlgen.cluster(images, device=device)
    fresh, truth, _ = pile(1, things, 3 * count, 10, 0.1)
    assert len(model.templates) == count
    assert is_sorted(model.match(np.concatenate([images, fresh])).cluster, [*labels, *truth])


def test_real_digits_are_sorted():
    images, labels = (digits := load_digits()).images[:700], digits.target[:700]
    assert adjusted_rand_score(labels, mlgen.cluster(images, 10).match(images).cluster) > 0.75


def test_things_of_any_size_place_and_colour_are_sorted_at_any_angle():
    images, labels, _ = pile(0, blobs(0, 2), 48, noise=0.03)
    tints, rng = np.array([[1, 0.1, 0.1], [0.1, 0.1, 1]]), np.random.default_rng(0)
    coloured = [tints[n // 2 % 2, :, None, None] * image for n, image in enumerate(images)]
    coloured = [
        np.roll(np.pad(own, ((0, 0), (4, 4), (4, 4))), rng.integers(-4, 5, 2), (1, 2))
        for own in coloured
    ]
    coloured[::5] = [np.kron(own, np.ones((2, 2))) for own in coloured[::5]]
    model = mlgen.cluster(coloured, 4, mlgen.Poses(circle=True))
    assert is_sorted(model.match(coloured).cluster, labels + 2 * (np.arange(48) // 2 % 2))


def test_images_that_are_mostly_noise_are_sorted_by_their_pixels():
    images, labels, _ = pile(0, blobs(1, 3), 90, noise=1.0)
    model = mlgen.cluster(images, 3, mlgen.Poses(circle=True))
    assert model.front_end is None
    assert is_sorted(model.match(images).cluster, labels)


@pytest.mark.parametrize(("count", "clusters"), [(1, 1), (2, 2), (5, 2), (9, 9)])
def test_a_tiny_pile_with_copies_and_a_blank_is_no_trouble(faces, count, clusters):
    images = [*faces[:count], faces[0], np.zeros((25, 25))]
    best = mlgen.cluster(images, clusters).match(images)
    assert best.log_ratio.isfinite().all()
    assert best.cluster[0] == best.cluster[-2]


def test_a_state_dict_holds_the_clusters(faces):
    first, second = (mlgen.cluster(own, 2) for own in (faces[:30], faces[30:60]))
    second.load_state_dict(first.state_dict())
    assert torch.equal(first(faces[:5]), second(faces[:5]))
    assert first.sample(2).isfinite().all()
    with pytest.raises(mlgen.InputError, match="cannot scan"):
        first.detect(faces[:1], top_k=1)


def test_a_cluster_s_picture_is_as_sharp_as_its_members():
    letters = np.stack([render_letters(side=48, jitter_seed=seed)[25] for seed in range(40)])
    model = mlgen.cluster(letters, 1)
    rows = np.corrcoef(torch.cat([model.pictures, model.align(letters)]).detach().flatten(1))
    assert np.median(rows[0, 1:]) > 0.99
