"""The compiled loops of a scan, against the torch code that other devices run."""

import numpy as np
import pytest
import torch
from torch.nn.functional import interpolate, max_pool2d

import mlgen
from mlgen.templates.compiled import windows
from mlgen.templates.front_ends.colour_gradients import ColourGradients
from mlgen.templates.front_ends.extractor import Extractor
from mlgen.templates.front_ends.projection import Projection
from mlgen.templates.scanning.features import ScanFeatures
from mlgen.templates.scanning.layers import Layer
from mlgen.templates.scanning.resampling import by_products, resampled
from mlgen.templates.scanning.tiles import Tiler
from mlgen.templates.scanning.views import View
from mlgen.templates.scoring.correlator import Correlator


def random_projection(inputs):
    projection = Projection(inputs, 10, 1)
    projection.weight.normal_()
    projection.bias.normal_()
    return projection


@pytest.mark.parametrize("size", [(1, 2), (13, 150), (97, 61), (200, 33)])
@pytest.mark.parametrize("channels_last", [False, True])
def test_resampling_is_torch_s(size, channels_last, device):
    values = torch.rand(3, 97, 130, generator=torch.manual_seed(0)).to(device)
    values = values.movedim(0, 2).contiguous().movedim(2, 0) if channels_last else values
    down, across = (
        (np.arange(n) + 0.5) * own / n - 0.5 for n, own in zip(size, (97, 130), strict=True)
    )
    for smooth in (False, True):
        expected = interpolate(values[None], size, mode="bilinear", antialias=smooth)[0]
        for method in (resampled, by_products):
            found = method(values, down, across, smooth)
            torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_resampling_repeats_the_edges_of_any_shape():
    random = np.random.default_rng(0)
    for _ in range(200):
        values = torch.from_numpy(random.random(random.integers(1, 24, 3), np.float32))
        values = values.movedim(2, 0) if random.integers(2) else values
        down, across = (
            random.uniform(-30, 30) + random.uniform(0.2, 6) * np.arange(random.integers(1, 20))
            for _ in range(2)
        )
        given = values, down, across, bool(random.integers(2))
        torch.testing.assert_close(resampled(*given), by_products(*given))


@pytest.mark.parametrize("channels", [1, 2, 3, 5])
def test_the_compiled_gradients_are_the_module_s(channels):
    front_end, random = ColourGradients(channels), np.random.default_rng(channels)
    for size in [(4, 4), *(4 * random.integers(1, 22, (8, 2)))]:
        images = torch.from_numpy(random.random((2, channels, *size), np.float32))
        images[1, :, : size[0] // 2] = 0.5
        torch.testing.assert_close(front_end.compiled(images), front_end(images), atol=1e-4, rtol=0)


def test_a_network_s_maps_and_the_gradients_add_up_to_the_whole():
    torch.manual_seed(0)
    front_end, images = mlgen.front_ends.Pretrained(weights=False), torch.rand(2, 3, 40, 56)
    projection = random_projection(front_end(images).shape[1])
    features = ScanFeatures(extractor := Extractor.probed(front_end, None, 3, projection))
    whole = features.shared(images) + features.own(images)
    torch.testing.assert_close(whole, extractor.dense(images), atol=1e-3, rtol=0)


@pytest.mark.parametrize("seed", range(6))
def test_the_search_finds_the_peaks_of_every_window(seed):
    torch.manual_seed(seed)
    depth, count = 4 + 3 * seed, 1 + seed

    def smooth(n, *size):  # as feature maps are
        values = interpolate(
            torch.randn(n, depth, *(side // 3 for side in size)), size, None, "bicubic"
        )
        return values - values.mean(1, keepdim=True)

    templates, maps, usable = smooth(count, 9, 10), smooth(1, 60, 71)[0], torch.ones(52, 62) > 0
    planted = [(5, 6), (20, 31), (41, 12), (34, 49)]  # of every parity
    for number, (y, x) in enumerate(planted):
        maps[:, y : y + 9, x : x + 10] += 3 * templates[number % count]
    usable[30:, 45:] = False
    correlator = Correlator(templates, False, has_floor=True)
    exact = torch.mul(*correlator(maps))
    best = exact.amax(0) * usable
    expected = ((best == max_pool2d(best[None], 3, 1, 1)[0]) & (best > 0.8)).nonzero().tolist()
    assert expected == [list(place) for place in sorted(planted[:3])]

    rows = windows.in_vectors(correlator.templates.permute(0, 2, 3, 1).flatten(2).numpy())
    given = maps.movedim(0, 2).contiguous().numpy(), usable.numpy(), (seed % 2, 0), rows
    places, correlations = windows.peaks(*given, 0.8, 0.0)
    y, x = np.divmod(places, 71)
    assert sorted(np.column_stack([y, x]).tolist()) == expected
    np.testing.assert_allclose(correlations, exact[:, y, x].T, atol=1e-5)
    assert len(windows.peaks(*given, 1.5, 0.0)[0]) == 1  # the nearest miss


def test_tiles_are_made_and_correlated_without_waiting_for_the_device():
    """A meta tensor has no values, so any wait for one raises."""
    like, projection = torch.empty(0, device="meta"), random_projection(16)
    extractor = Extractor(ColourGradients(3), None, 3, like, projection).to("meta")
    correlator = Correlator(like.new_empty(2, 10, 6, 7), has_floor=True)
    pixels, tiler = like.new_empty(3, 200, 300), Tiler(extractor, (6, 7), 0.3, 30)
    view = View(pixels, (200, 300), (0.7, 0.7), is_whole=True)
    tiles = list(tiler(Layer(pixels), view, {0: 0.8, 1: 1.25}))
    assert len(tiles) == 8
    assert all(correlator(tile.maps)[0].shape[1:] == tile.usable.shape for tile in tiles)
