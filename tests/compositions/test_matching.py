"""The composition learner's inference against brute force."""

from dataclasses import replace

import area_oracle
import numpy as np
import pytest
import torch
from scipy.linalg import block_diag

from mlgen.compositions.inference import matching, top_down
from mlgen.compositions.inference.grouping import Areas, areas_of, group
from mlgen.compositions.inference.matching import greedy_pairs, match
from mlgen.compositions.inference.top_down import move_nodes
from mlgen.compositions.learning.em import explain, m_step
from mlgen.compositions.learning.search import LearnOptions, Search, pruned
from mlgen.compositions.model.layer import Layer, Scale
from mlgen.compositions.model.sampling import sample_points
from mlgen.compositions.model.trees import unroll
from mlgen.compositions.primitives import elements as elements_module
from mlgen.compositions.primitives.draws import Draws
from mlgen.compositions.primitives.elements import Elements
from mlgen.core.devices import sum_into

CPU = torch.device("cpu")
N_TYPES = 4


def random_layer(seed, size=3, children=3, reach=3.0, branches=2):
    torch.manual_seed(seed)
    layer = Layer.blank(Scale(3 * reach, 4.0, reach, reach / 3), size, N_TYPES, CPU)
    layer.presence[:, :children] = 0.5 + 0.45 * torch.rand(size, children)
    shares, kinds = torch.rand(size, children, N_TYPES).topk(branches)
    layer.types[:, :children].scatter_(2, kinds, shares / shares.sum(2, keepdim=True))
    layer.offsets[:, :children] = reach * torch.randn(size, children, 2)
    factors = reach / 6 * torch.randn(size, children, 2, 2)
    layer.covariances[:, :children] = factors @ factors.mT + (reach / 5) ** 2 * torch.eye(2)
    layer.priors += 0.9 / size
    return layer


def as_areas(tables, most=6, moved_roots=0.0):
    """Soft evidence about each point's type, and a root of its own for each type."""
    tables = [rows for rows in tables if 0 < len(rows) <= most]
    rows = torch.cat([torch.full((len(table),), index) for index, table in enumerate(tables)])
    xy, kinds = torch.cat(tables)[:, :2], torch.cat(tables)[:, 2].long()
    evidence = 3 * torch.eye(N_TYPES)[kinds] + 0.3 * torch.rand(len(kinds), N_TYPES)
    points = Elements.of_points(rows, len(tables), xy, evidence)
    roots = points.roots
    if moved_roots:
        roots = roots + moved_roots * torch.randn(*points.evidence.shape, 2)
    return Areas(points.present.sum(1), points.present, points.centres, points.evidence, roots)


def for_oracle(areas, index):
    count = int(areas.counts[index])
    values = (areas.places, areas.evidence, areas.roots)
    return count, *(value[index, :count].double().numpy() for value in values)


def moved(areas, device):
    return Areas(*(value.to(device) for value in vars(areas).values()))


@pytest.mark.parametrize("moved_roots", [0.0, 0.5], ids=["primitives", "instances"])
@pytest.mark.parametrize("seed", range(3))
def test_an_area_s_likelihood_matches_the_oracle(seed, moved_roots, device):
    layer = random_layer(seed, children=2 + 3 * seed)
    tables = sample_points([layer], 15, True, Draws(CPU, seed, "test"))
    areas = as_areas(tables, 10, moved_roots)
    found = match(layer.changed().to(device), moved(areas, device))
    assert (found.members >= 0).any()
    for a, c in np.ndindex(*found.log_ratios.shape):
        members = found.members[a, c].tolist()
        assert len({m for m in members if m >= 0}) == sum(m >= 0 for m in members)
        expected = area_oracle.log_ratio(layer, c, for_oracle(areas, a), members)
        assert float(found.log_ratios[a, c]) == pytest.approx(expected, rel=1e-4, abs=1e-4)


def test_matching_finds_the_brute_force_winner_and_never_beats_it():
    agreed = []
    for seed in range(4):
        layer = random_layer(seed)
        areas = as_areas(sample_points([layer], 30, True, Draws(CPU, seed, "test")), 5, 0.3)
        for a, found in enumerate(match(layer, areas).log_ratios.numpy()):
            best = np.array([area_oracle.best(layer, c, for_oracle(areas, a)) for c in range(3)])
            assert (found <= best + 1e-4).all()
            agreed.append(found[best.argmax()] >= best.max() - 1e-3)
    assert len(agreed) > 90
    assert np.mean(agreed) >= 0.95, np.mean(agreed)


@pytest.mark.parametrize("seed", range(4))
def test_the_compiled_match_is_torch_s(seed, monkeypatch):
    layer = random_layer(seed, size=5, children=2 + 2 * seed, branches=1 + seed)
    layer.presence[0, 1:] = 0
    areas = as_areas(sample_points([layer], 150, True, Draws(CPU, seed, "test")), 10, seed % 2 / 2)
    compiled = match(layer, areas)
    monkeypatch.setattr(matching, "is_compiled", lambda values: False)
    plain = match(layer, areas)
    same = (compiled.members == plain.members).all(2)
    assert same.float().mean() > 0.98  # torch stops matching after four rounds
    for found, expected in zip(vars(compiled).values(), vars(plain).values(), strict=True):
        torch.testing.assert_close(found[same], expected[same], atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("depth", [1, 3])
def test_the_compiled_repair_is_torch_s(depth, monkeypatch):
    layers = [random_layer(n, N_TYPES, 3, 2.0 * 2**n) for n in range(depth)]
    areas = as_areas(sample_points(layers, 12, True, Draws(CPU, 0, "test")), 500)
    levels = [level[torch.arange(len(areas)) % N_TYPES] for level in unroll(layers)]
    given = layers, levels, areas, torch.randn(len(areas), 2)
    compiled = vars(top_down.fit_trees(*given))
    monkeypatch.setattr(top_down, "is_compiled", lambda values: False)
    plain = vars(top_down.fit_trees(*given))
    used = plain["explained"] > 0.01
    assert (compiled.pop("leaves") == plain.pop("leaves"))[used].all()
    torch.testing.assert_close(compiled, plain, atol=5e-3, rtol=1e-3)


def test_a_variant_goes_and_a_rare_thing_stays():
    joint = torch.zeros(100, 4)
    joint[:70, :2], joint[70:95, :2] = torch.tensor([50.0, 40]), torch.tensor([40.0, 50])
    joint[95:, 2] = 50
    given = random_layer(0), Search(iteration=9, born=(0, 1, 2)), joint, torch.zeros(3)
    assert pruned(*given, LearnOptions())[1].born == (0, 1, 2)
    assert pruned(*given, LearnOptions(), novelty=0.45)[1].born == (0, 2)


def test_chunks_do_not_change_a_match(monkeypatch):
    monkeypatch.setattr(matching, "is_compiled", lambda values: False)
    layer = random_layer(0)
    areas = as_areas(sample_points([layer], 40, True, Draws(CPU, 0, "test")))
    whole = match(layer, areas)
    monkeypatch.setattr(matching, "chunk_numbers", lambda device: 100)
    torch.testing.assert_close(vars(match(layer, areas)), vars(whole))


def test_tied_pairs_are_still_one_to_one():
    taken = greedy_pairs(torch.ones(4, 3, 1))[:, 0]
    assert sorted(taken.tolist()) == [-1, 0, 1, 2]


@pytest.mark.parametrize("seed", range(3))
def test_a_grouping_is_a_partition_that_follows_clusters(seed, device):
    torch.manual_seed(seed)
    clusters = torch.randint(9, (60,))
    xy = 20.0 * torch.stack([clusters // 3, clusters % 3], 1) + 4 * torch.rand(60, 2)
    rows = torch.arange(60) // 45
    points = Elements.of_points(rows.to(device), 3, xy.to(device), torch.ones(60, 1, device=device))
    grouping = group(points, 8.0, Draws(torch.device(device), seed, "test").permutations(3, 45))
    assert torch.equal(grouping.owns.sum(1), points.present.long())
    owners = grouping.owns.int().argmax(1)[points.present].cpu() + 100 * rows
    truth = clusters + 100 * rows
    assert torch.equal(owners[:, None] == owners, truth[:, None] == truth)
    assert areas_of(points, grouping, most=2).counts.sum() == 60


def test_message_passing_equals_a_dense_solve():
    layers = [random_layer(n, N_TYPES, 2, 2.0 * 2**n).double() for n in range(3)]
    levels = [level[torch.tensor([1])] for level in unroll(layers)]
    n_leaves = levels[-1].weights.shape[1]
    information = torch.rand(1, n_leaves, 1, 1).double() * torch.tensor([[1, 0.3], [0.3, 2]])
    pull = torch.randn(1, n_leaves, 2).double()
    parents, count = levels[-1].parents, levels[-2].weights.shape[1]
    messages = (sum_into(own, parents, count) for own in (information, pull))
    moves, cost = move_nodes(levels, *messages, root_spread=5.0)

    # Unknowns: each inner node's own move. A leaf moves by the sum over its ancestors.
    ancestors, sums = np.arange(n_leaves), []
    for level, above in zip(levels[::-1], [*levels[-2::-1], None], strict=True):
        ancestors = level.parents[0].numpy()[ancestors]
        sums.insert(0, np.eye(above.weights.shape[1] if above else 1)[ancestors])
    design = np.kron(np.hstack(sums), np.eye(2))
    prior = block_diag(25 * np.eye(2), *levels[0].covariances[0], *levels[1].covariances[0])
    precision = np.linalg.inv(prior) + design.T @ block_diag(*information[0]) @ design
    own = np.linalg.solve(precision, design.T @ pull.flatten().numpy())
    np.testing.assert_allclose(moves[-1][0, parents[0]].flatten(), design @ own, atol=1e-9)
    expected = own @ np.linalg.solve(prior, own) + np.linalg.slogdet(prior @ precision)[1]
    assert float(cost) == pytest.approx(expected / 2)


def test_em_recovers_the_layer_that_was_sampled_with_its_or_branches():
    truth = random_layer(1, size=1)
    truth.offsets[0, :3] = torch.tensor([[-5.0, 0], [5, -2], [0, 5]])
    truth.types[0, :3] = torch.tensor([[0.6, 0.4, 0, 0], [0, 0, 1, 0], [0.3, 0, 0, 0.7]])
    areas = as_areas(sample_points([truth], 3000, False, Draws(CPU, 0, "test")))
    areas.evidence.copy_(N_TYPES * (areas.evidence > 1))
    first = torch.eye(N_TYPES)[truth.types.argmax(2)]
    layer = truth.changed(presence=0.7 * (truth.presence > 0), types=0.9 * first + 0.025)
    for _ in range(3):
        layer = m_step(layer, explain(layer, areas), branches=2)
    torch.testing.assert_close(layer.types[0, :3], truth.types[0, :3], atol=0.04, rtol=0)
    torch.testing.assert_close(layer.presence, truth.presence, atol=0.04, rtol=0)
    torch.testing.assert_close(layer.offsets, truth.offsets, atol=0.15, rtol=0)
    plain = m_step(layer, explain(layer, areas), branches=1)
    assert torch.equal(plain.types[0, :3], first[0, :3])


def test_samples_have_the_model_s_counts():
    layers = [random_layer(0, N_TYPES), random_layer(1, reach=9.0)]
    for clutter in (False, True):
        below = layers[0].presence.sum(1) + clutter * layers[0].clutter_rates
        usual = below @ layers[0].priors / layers[0].priors.sum()
        each = (layers[1].presence * (layers[1].types @ below)).sum(1)
        expected = float((each + clutter * layers[1].clutter_rates * usual).mean())
        samples = sample_points(layers, 4000, clutter, Draws(CPU, 0, "test"))
        assert np.mean([len(rows) for rows in samples]) == pytest.approx(expected, rel=0.03)


def test_batches_bound_the_pairwise_distances(monkeypatch):
    monkeypatch.setattr(elements_module, "chunk_numbers", lambda device: 10_000)
    rows = torch.arange(40).repeat_interleave(100)
    points = Elements.of_points(rows, 40, torch.rand(4000, 2), torch.ones(4000, 1))
    assert [len(batch) for batch in points.batches(multiple=3)] == [6] * 6 + [4]


def test_a_shortlist_seldom_loses_the_winner():
    layer = random_layer(0, size=30)
    areas = as_areas(sample_points([layer], 300, True, Draws(CPU, 0, "test")))
    every = match(layer, areas).log_ratios
    layer.scale = replace(layer.scale, shortlist=8)
    best, winners = match(layer, areas).log_ratios.max(1)
    torch.testing.assert_close(best, every.gather(1, winners[:, None])[:, 0])
    assert (winners == every.argmax(1)).float().mean() > 0.95  # 8 at random would give 0.27
