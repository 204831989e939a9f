import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from planted import textures, write_face_set
from scipy import stats
from scipy.special import logsumexp
from skimage import data
from sklearn.metrics import roc_auc_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mlgen.cli.main import config_folder
from mlgen.cli.schema import owner_of
from mlgen.experiments.coarse_faces import search
from mlgen.experiments.gaussian_mixture import TiedGaussians
from mlgen.experiments.roc_curves import Curve, folds_by_person, outscored

LONDON = Path(__file__).parents[3] / "shared" / "data" / "london"
EXPERIMENTS = {path.stem for path in (config_folder() / "experiment").iterdir()}
SMALL_ROC = "experiment=roc data.size=[9,12] model.n_templates=2 study.n_negatives=200"
SMALL = {
    "eyes": "data.size=[15,20]",
    "roc": SMALL_ROC.removeprefix("experiment=roc") + " study.folds=3",
    "likelihoods": "",
    "noses": "data.count=40 model.n_templates=2 fit.max_iter=3",
    "coarse_faces": "",
    "natural_patches": "data.count=400 model.n_templates=4 fit.max_iter=5",
    "mouths": "data.size=[12,20]",
    "pca": "",
}


@pytest.fixture
def root(tmp_path, faces):
    return write_face_set(tmp_path / "set", faces[:30])


def metrics(folder="run"):
    return json.loads(Path(folder, "metrics.json").read_text())


@pytest.mark.parametrize("name", sorted(name for name in EXPERIMENTS if owner_of(name) == "train"))
def test_a_small_version_of_every_experiment(command, root, face_folder, name, device):
    faces = [] if name == "natural_patches" else [f"data.root={root}"]
    settings = [*faces, *SMALL[name].split(), f"device={device}"]
    command("train", f"experiment={name}", *settings, "hydra.run.dir=run")
    assert np.asarray(Image.open(f"run/{name}.png")).std() > 10
    assert EventAccumulator("run").Reload().Images(f"final/{name}")
    command("sample", "checkpoint=run", "hydra.run.dir=samples")
    command(
        "score",
        "checkpoint=run",
        "data.path=samples/samples.npy" if faces else f"data.path={face_folder}",
    )

    found = metrics()
    if name == "likelihoods":
        assert found["feature_min_correlation"] > 0.99 > found["data_max_correlation"]
    if name == "coarse_faces":
        assert found["median_change_at_80x80"] < 0.1
    if name == "natural_patches":
        assert 0.01 < found["null_weight"] < 0.99
    if name == "roc":
        assert (found["n_people"], found["n_positives"], len(found["roc"])) == (15, 60, 9)
        for result in found["roc"].values():
            low, high = result["auc_interval"]
            assert 0.6 < low < result["auc"] < high


@pytest.mark.skipif(not LONDON.is_dir(), reason="needs the London faces")
def test_rotations_of_real_noses_are_inferred(command):
    command(
        "train", "experiment=noses", f"data.root={LONDON}", "fit.max_iter=10", "hydra.run.dir=run"
    )
    assert metrics()["rotation_correlation"] > 0.8


def test_roc_from_one_set_to_another(command, refusal, root, tmp_path, faces):
    other = write_face_set(tmp_path / "other", faces[30:38])
    settings = ["train", *SMALL_ROC.split(), f"data.root={root}"]
    command(*settings, f"study.test_root={other}", "hydra.run.dir=run")
    assert [metrics()[key] for key in ("folds", "n_people", "n_positives")] == [1, 4, 16]
    assert "shares faces" in refusal(*settings, f"study.test_root={root}")
    assert "study.folds" in refusal(*settings, "study.folds=16")


def test_roc_refuses_test_photographs_that_the_background_uses(refusal, root):
    for path in ("background/a.png", "negatives/renamed.bmp"):
        Path(path).parent.mkdir()
        Image.fromarray(data.camera()).save(path)
    settings = ["train", *SMALL_ROC.split(), f"data.root={root}"]
    for paths in (["background.path=background"], ["study.negatives=negatives"]):
        assert "also the background's" in refusal(*settings, *paths)  # camera is a bundled one
    both = ["background.path=background", "study.negatives=negatives"]
    assert "also the background's" in refusal(*settings, *both)


def test_folds_keep_each_person_whole():
    people = np.random.default_rng(0).integers(0, 23, 200)
    folds = folds_by_person(people, 10, seed=1)
    assert set(folds) == set(range(10))
    assert all(len(set(folds[people == person])) == 1 for person in people)


def test_auc_and_miss_rate_match_their_definitions():
    rng = np.random.default_rng(0)
    positives, negatives = rng.normal(2, 1, 300).round(2), rng.normal(0, 1, 2000).round(2)
    photographs = rng.integers(0, 20, 2000)
    found = Curve(
        outscored(positives, negatives, photographs), np.arange(300), photographs
    ).summary(0)
    truth = np.arange(2300) < 300
    assert found["auc"] == pytest.approx(roc_auc_score(truth, np.r_[positives, negatives]))
    missed = (positives < np.quantile(negatives, 0.99)).mean()
    assert found["miss_rate"] == pytest.approx(missed, abs=0.01)


def test_intervals_count_people_and_not_patches():
    rng = np.random.default_rng(0)
    positives, negatives = rng.normal(1, 1, 20).repeat(10), rng.normal(0, 1, 2000)
    photographs = np.arange(2000) % 100
    counts = outscored(positives, negatives, photographs)
    low, high = Curve(counts, np.arange(20).repeat(10), photographs).summary(0)["auc_interval"]
    error = stats.norm.cdf(positives).std() / 20**0.5
    assert high - low == pytest.approx(2 * 1.96 * error, rel=0.2)


def test_the_gaussian_baseline_matches_scipy():
    rng = np.random.default_rng(0)
    patches = textures(rng, 2, (4, 5)).repeat([30, 60], 0) + 0.3 * rng.normal(size=(90, 4, 5))
    mixture = TiedGaussians.fit(torch.tensor(patches)[:, None], 2, 0.5, seed=0)
    rows = stats.zscore(patches.reshape(90, -1), axis=1) / 20**0.5
    groups = rows[:30], rows[30:]
    within = sum(len(group) * np.cov(group.T, bias=True) for group in groups) / 90
    covariance = 0.5 * within + 0.5 * np.trace(within) / 20 * np.eye(20)
    terms = [
        np.log(len(g) / 90) + stats.multivariate_normal(g.mean(0), covariance).logpdf(rows)
        for g in groups
    ]
    np.testing.assert_allclose(
        mixture.log_density(torch.tensor(patches)[:, None]), logsumexp(terms, 0)
    )


def test_the_library_search_finds_a_planted_window_and_meets_its_targets():
    template = textures(np.random.default_rng(0), 1, (10, 10))
    photograph = data.camera().astype(float)
    photograph[60:120, 120:180] = 128 + 30 * np.kron(template[0], np.ones((6, 6)))
    templates, targets = (
        torch.tensor(template).expand(2, 1, 10, 10),
        torch.tensor([1, 0.3]).double(),
    )
    windows, reached = search([data.coins(), photograph], templates, targets, (40, 40))
    np.testing.assert_allclose(reached, targets, atol=1e-3)
    for window, target in zip(windows, targets.tolist(), strict=True):
        coarse = window.view(10, 4, 10, 4).mean((1, 3)).flatten()
        assert np.corrcoef(coarse, template.ravel())[0, 1] == pytest.approx(target, abs=1e-3)
