"""Learning libraries, and using them from Python."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from planted import posed
from planted_parts import PlantedParts
from skimage import data
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torchvision.transforms.functional import center_crop as crop

import mlgen
from mlgen.compositions.inference import matching, top_down
from mlgen.compositions.inference.appearance import extent_of
from mlgen.compositions.inference.grouping import areas_of, group
from mlgen.compositions.model import trees
from mlgen.data.letters import render_letters
from mlgen.templates.sphere import correlations

QUICK = {"spare_iterations": 4, "repair_iterations": 6, "areas": 150, "max_compositions": 14}
SOME = [ord(letter) - ord("a") for letter in "kosuwz"]


@pytest.fixture(scope="module")
def letters():
    return render_letters()[SOME]


@pytest.fixture(scope="module")
def library(letters):
    return mlgen.compose(letters, **QUICK)


def learned(seed):
    world = PlantedParts(seed)
    return world, mlgen.compose(world.draw(300)[0], mlgen.OwnPoints(), seed=seed)


@pytest.fixture(scope="module")
def planted():
    return [learned(seed) for seed in range(2)]


def models(parses):
    return [parse.trees[0].root.type for parse in parses]


def test_a_planted_library_is_recovered(planted):
    assert max(max(world.errors(found)) for world, found in planted) < 0.3


@pytest.mark.slow
def test_a_planted_library_is_recovered_from_nearly_any_seed():
    errors = np.array([world.errors(found) for world, found in map(learned, range(8))])
    assert (errors.max(1) < 0.3).sum() >= 7, errors


def test_parses_name_the_planted_objects_and_parts(planted):
    world, found = planted[0]
    tables, labels = world.draw(60)
    parses = found.parse(tables)
    assert len(set(zip(labels, models(parses), strict=True))) == len(set(models(parses))) == 4
    for table, parse in zip(tables, parses, strict=True):
        root = parse.trees[0].root
        leaves = torch.tensor([[n.x, n.y, n.type] for n in root.walk() if n.layer == 0]).double()
        assert [part.layer for part in root.children] == [1] * 3
        assert torch.cdist(leaves, table).amin(1).max() < 1e-3
        assert len(leaves.unique(dim=0)) == len(leaves) >= 0.6 * len(table)


def test_objects_far_apart_and_far_from_zero_get_a_tree_each(planted):
    world, found = planted[0]
    first, second = world.draw(2)[0]
    far = torch.tensor([1e8, -1e8, 0], dtype=torch.float64)
    (both,) = found.parse([torch.cat([first, second + torch.tensor([300, 0, 0])]) + far])
    roots = sorted((tree.root for tree in both.trees), key=lambda root: root.x)
    alone = [parse.trees[0].root for parse in found.parse([first, second])]
    assert [root.type for root in roots] == [root.type for root in alone]
    assert [root.x - 1e8 for root in roots] == pytest.approx(
        [alone[0].x, alone[1].x + 300], abs=0.1
    )


def test_letters_get_three_layers_and_their_own_models(library, letters, device):
    library = mlgen.CompositionLibrary(library.primitives, [x.changed() for x in library.layers])
    clean = library.to(device).parse(letters)
    fresh = library.parse(torch.cat([render_letters(jitter_seed=n)[SOME] for n in range(5)]))
    assert len(library.layers) == 3
    assert len(set(models(clean))) == len(SOME)
    assert np.mean(np.equal(models(fresh), models(clean) * 5)) >= 0.85
    asked, known = (torch.stack([parse.features for parse in each]) for each in (fresh, clean))
    assert torch.cdist(asked, known).argmin(1).tolist() == list(range(len(SOME))) * 5
    torch.testing.assert_close(library(letters).cpu(), known)


@pytest.mark.parametrize("side", [28, 150])
def test_the_defaults_follow_the_size(library, side):
    learner = mlgen.Learner(render_letters(side=side)[SOME])
    next(iter(learner))
    expected = library.layers[0].scale.radius * side / 64
    assert learner.layers[0].scale.radius == pytest.approx(expected, rel=0.25)


def test_an_image_s_result_does_not_depend_on_its_company(library, letters):
    company = [np.zeros((30, 20)), letters[2], torch.rand(64, 64), letters[0]]
    parses, (alone,) = library.parse(company), library.parse(letters[:1])
    torch.testing.assert_close(parses[3].features, alone.features, atol=1e-4, rtol=0)
    assert parses[3].trees[0].log_ratio == pytest.approx(alone.trees[0].log_ratio, abs=0.01)
    assert library([]).shape == (0, sum(library.feature_counts))


@pytest.mark.parametrize("image", [np.zeros((64, 64)), np.full((40, 9), 0.3), np.ones((1, 1))])
def test_a_blank_image_parses_to_nothing(library, image):
    (parse,) = library.parse([image])
    assert (parse.trees, len(parse.points)) == ((), 0)
    assert torch.equal(parse.features, torch.zeros(sum(library.feature_counts)))


def test_a_crowded_image_loses_nothing_and_a_huge_one_is_refused(library, letters):
    page = torch.nn.functional.pad(letters[0], [16] * 4, value=255).repeat(7, 7)
    (parse,), (alone,) = library.parse(page), library.parse(letters[0])
    roots = np.array([(tree.root.x, tree.root.y) for tree in parse.trees])
    assert len(parse.points) > 2048
    assert (np.histogram2d(*roots.T, 7, [(0, 672)] * 2)[0] == 1).all()
    assert np.mean([tree.root.type == alone.trees[0].root.type for tree in parse.trees]) > 0.8
    with pytest.raises(mlgen.InputError, match="crop it"):
        library(torch.zeros(1, 4000, 4000))


def test_each_thing_gets_its_own_scale_rotation_and_mirror(library, letters):
    padded = np.pad(letters.numpy().astype(float), ((0, 0), (16, 16), (16, 16)), "edge")
    page = np.hstack([posed(padded[0], 1.41, 30), posed(padded[2], 1, 0, 5, -4, True)])
    search = {"max_scale": 1.41, "rotations": (0, 30), "mirror": True}
    trees = sorted(library.parse([page], **search)[0].trees, key=lambda tree: tree.root.x)
    assert [(tree.rotation, tree.mirrored) for tree in trees] == [(30, False), (0, True)]
    assert trees[0].scale == 1.41
    assert trees[1].scale < 1.2  # parts give a little, so a neighbouring step can fit as well
    rows, columns = np.nonzero(page[:, 96:] < 128)
    ink = 96 + columns.min(), rows.min(), 97 + columns.max(), 1 + rows.max()
    assert trees[1].box == pytest.approx(ink, abs=3)
    assert torch.cdist(library([page[:, :96]], **search), library(letters)).argmin() == 0


def test_pictures_show_the_parts_and_the_top_layer_is_tight(library, letters):
    top = library.layers[-1]
    side = round(extent_of(library.layers))
    cuts = torch.nn.functional.interpolate(
        crop(letters, [side] * 2)[:, None].float(), 32, mode="area"
    )
    pictures = library.means[-len(top) :][models(library.parse(letters))]
    assert correlations(pictures, cuts).argmax(1).tolist() == list(range(len(SOME)))
    variances = top.covariances.diagonal(0, 2, 3)[top.presence > 0]
    assert variances.mean() < top.scale.looseness


def test_parts_are_learned_over_a_front_end(faces, tmp_path):
    images = [*faces[:15], *(255 * data.lfw_subset()[100:115])]
    brief = {"spare_iterations": 1, "repair_iterations": 1, "areas": 60, "max_compositions": 4}
    mlgen.save(
        mlgen.compose(images, mlgen.FeatureParts(None, 12, 3), **brief), tmp_path / "library.pt"
    )
    loaded = mlgen.load(tmp_path)
    known, asked = loaded(images), loaded([*faces[50:70], *(255 * data.lfw_subset()[150:170])])
    assert loaded.feature_counts[0] == 12 * 12**2
    assert (
        (torch.cdist(asked, known).argmin(1) < 15) == (torch.arange(40) < 20)
    ).float().mean() > 0.85
    other = mlgen.load(tmp_path)
    other.primitives.model.templates.data.neg_()
    other.load_state_dict(loaded.state_dict())
    assert torch.equal(other(images), known)


def test_a_saved_library_opens_whole(library, letters, tmp_path):
    mlgen.save(library, tmp_path / "library.pt")
    assert torch.load(tmp_path / "library.pt", weights_only=True)["kind"] == "composition_library"
    loaded = mlgen.load(tmp_path)
    network = torch.nn.Sequential(loaded, torch.nn.Linear(sum(loaded.feature_counts), 2))
    network(letters).sum().backward()
    assert network[1].weight.grad.abs().sum() > 0
    assert [p.trees for p in loaded.parse(letters)] == [p.trees for p in library.parse(letters)]
    assert all(map(torch.equal, loaded.sample(3, seed=1), library.sample(3, seed=1)))
    assert loaded.double()(letters).dtype == torch.float64


def test_learning_continues_from_any_iteration_to_the_same_library():
    tables = PlantedParts(0).draw(40)[0]
    options = mlgen.LearnOptions(**QUICK, device="cpu")
    whole = mlgen.Learner(tables, mlgen.OwnPoints(), options)
    states = [(whole.library.layers, whole.search, whole.steps) for _ in whole]
    ends = [at for at, (_, search, _) in enumerate(states) if search.stage == "done"]
    assert len(ends) == 3
    for at in (0, ends[0] - 1, *ends, ends[1] + 2):
        resumed = mlgen.Learner(tables, mlgen.OwnPoints(), options, *states[at])
        assert list(resumed) == whole.steps[at + 1 :]
        torch.testing.assert_close(
            resumed.library.state_dict(), whole.library.state_dict(), atol=0, rtol=0
        )


@pytest.mark.parametrize(
    "tables",
    [
        [[[0, 0, 0], [3, 0, 1]]],
        [[[0, 0, 0], [0, 0, 0], [3, 0, 0], [3, 0, 0]]] * 3 + [[]],
        [[[x, 0, 0] for x in range(30)], [[5, 5, 0]]],
    ],
    ids=["one pair", "doubles", "a line"],
)
def test_degenerate_data_gives_a_finite_library(tables):
    found = mlgen.compose(tables, mlgen.OwnPoints(), **QUICK)
    assert all(value.isfinite().all() for value in found.state_dict().values())
    assert found.parse(tables)[0].trees


def test_every_new_tensor_names_its_device(letters):
    """One that did not would land on the meta device here, and on the CPU beside a GPU."""
    options = {"spare_iterations": 0, "repair_iterations": 4, "areas": 40, "max_compositions": 3}
    images = mlgen.GaborEdges().read(letters[:2])
    with torch.device("meta"):
        found = mlgen.compose(images, mlgen.GaborEdges(3.0), device="cpu", **options)
        results = [found(images), found.parse(images)[0].points, *found.sample(2, clutter=True)]
    assert {result.device.type for result in results} == {"cpu"}


def test_matching_and_repair_run_off_the_cpu_without_waiting(library, letters):
    (batch,) = library.primitives.batches(
        library.primitives.read(letters), 1, 0, torch.device("cpu")
    )
    points = batch.points
    areas = areas_of(points, group(points, 100.0, torch.arange(points.width)[None]))
    levels = [
        level[torch.zeros(len(areas), dtype=torch.long)] for level in trees.unroll(library.layers)
    ]

    def on_meta(record):
        return type(record)(*(value.to("meta") for value in vars(record).values()))

    with FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True):
        layer = library.layers[0]
        layer = layer.changed(**{name: value.to("meta") for name, value in layer.named_buffers()})
        areas = on_meta(areas)
        instances = matching.match_chunk(layer, areas, 4)
        fit = top_down.fit_trees(
            library.layers, list(map(on_meta, levels)), areas, areas.places[:, 0]
        )
    assert instances.log_ratios.device.type == fit.log_ratios.device.type == "meta"


def test_the_parsing_benchmark_runs(library, tmp_path, monkeypatch):
    scripts = Path(__file__).parents[2] / "scripts"
    mlgen.save(library, tmp_path / "library.pt")
    options = ["parsing", "--library", tmp_path, "--patches", 52, "--json", tmp_path / "times.json"]
    monkeypatch.syspath_prepend(scripts)
    monkeypatch.setattr("sys.argv", ["benchmark", *map(str, options)])
    runpy.run_path(str(scripts / "benchmark.py"), run_name="__main__")
    assert json.loads((tmp_path / "times.json").read_text())["parsing"][0]["seconds"]["parses"] > 0


def test_the_caller_s_autocast_does_not_reach_a_parse(library, letters):
    expected = library(letters)
    with torch.autocast("cpu", torch.bfloat16):
        results = library(letters), torch.stack([p.features for p in library.parse(letters)])
    for features in results:
        assert torch.equal(features, expected)
