"""Images as users hold them in Python give the results of a plain grey stack."""

import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from planted import random_model
from skimage import data
from torch.utils.data import DataLoader, TensorDataset

import mlgen
from mlgen.backgrounds import IID, Clutter
from mlgen.core.images.patches import as_patches
from mlgen.templates.scanning.calibration import Calibration

COLOUR = np.stack([data.astronaut()[top : top + 24, 200:230] for top in (60, 90, 120, 150)])
GREY = COLOUR @ [0.299, 0.587, 0.114]
FIRST = torch.from_numpy(COLOUR).permute(0, 3, 1, 2)
FOUR = np.concatenate([COLOUR, COLOUR[:, ::-1, :, :1]], 3)
LABELLED = TensorDataset(FIRST, torch.arange(4))


def unzipped(batch):
    return tuple(zip(*batch, strict=True))


MANY = {
    "channels first": FIRST,
    "channels last": COLOUR,
    "a fourth band": FOUR,
    "list, first": list(FIRST),
    "list, last": list(FOUR),
    "PIL": [Image.fromarray(image) for image in COLOUR],
    "dataset": LABELLED,
    "loader": DataLoader(LABELLED, 3),
    "loader of grey, three at a time": DataLoader(torch.tensor(GREY), 3),
    "loader without batches": DataLoader(LABELLED, None),
    "loader of lists": DataLoader(LABELLED, 2, collate_fn=list),
    "loader of tuples": DataLoader(LABELLED, 3, collate_fn=unzipped),
}
ONE = {
    "grey": GREY[0],
    "colour": COLOUR[0],
    "four bands": FOUR[0],
    "PIL": Image.fromarray(COLOUR[0]),
}


@pytest.fixture(scope="module")
def uses():
    """Everything that takes images, as a function to a tensor with a row for each."""
    torch.manual_seed(0)
    mixture, pca = (
        random_model(0, (20, 20), mlgen.Poses(shifts=True)),
        mlgen.PrincipalTemplates(2, (24, 30)),
    )
    mixture.calibration = Calibration(torch.linspace(-90, -99, 50), 1000)
    library = mlgen.load(mlgen.__path__[0] + "/../tests/released/0.2.0/library_gradient.pt")

    def detect(images):
        found = mixture.detect(images, 1e6, min_scale=1, max_scale=1, rotations=[0])
        return torch.stack([boxes.log_ratio.sum() for boxes in found])

    return [mixture, mixture.align, pca.features, mlgen.Detector(2, (24, 30)), detect, library]


@pytest.mark.parametrize("name", MANY)
def test_a_set_in_any_form(uses, name):
    for use in uses:
        torch.testing.assert_close(use(MANY[name]), use(GREY), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("name", ONE)
def test_one_image_in_any_form(uses, name):
    for use in uses:
        torch.testing.assert_close(use(ONE[name]), use(GREY[:1]), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("name", ["channels last", "PIL", "loader"])
def test_fitting_and_backgrounds_take_them_too(name):
    models = [mlgen.TemplateMixture(2, (24, 30)) for _ in range(2)]
    for model, images in zip(models, (MANY[name], GREY), strict=True):
        mlgen.fit(model, images, IID())
    torch.testing.assert_close(*(model.templates for model in models), atol=1e-5, rtol=0)
    windows = (
        Clutter(images).sample(9, (1, 6, 6), torch.manual_seed(0)).patches
        for images in (MANY[name], GREY)
    )
    torch.testing.assert_close(*windows, atol=1e-4, rtol=0)


def test_gradients_reach_each_colour_by_its_share_of_luma():
    images = FIRST.double().requires_grad_()
    random_model(0, (24, 30))(images).sum().backward()
    assert images.grad.abs().max() > 0
    torch.testing.assert_close(images.grad[:, 0] / 299, images.grad[:, 2] / 114)


def test_a_colour_model_keeps_its_channels():
    model = random_model(0, (24, 30), channels=3)
    for name in ("channels last", "PIL", "loader"):
        torch.testing.assert_close(model(MANY[name]), model(FIRST))
    torch.testing.assert_close(model(FIRST[0]), model(FIRST[:1]))


def test_patches_that_are_as_narrow_as_their_model_are_a_stack():
    assert random_model(0, (6, 3))(np.random.default_rng(0).random((7, 6, 3))).shape == (7,)


def test_an_opened_stack_is_not_taken_for_its_first_frame(tmp_path):
    first, *others = MANY["PIL"]
    first.save(tmp_path / "a.tif", save_all=True, append_images=others)
    with Image.open(tmp_path / "a.tif") as image, pytest.raises(mlgen.InputError, match="frames"):
        random_model(0, (24, 30))(image)


@pytest.mark.parametrize("held", [0, 2**25], ids=["on disk", "in memory"])
@pytest.mark.parametrize("name", ["folder", "a.npy", "a.pt"])
def test_patches_from_files_pickle_at_any_size(tmp_path, monkeypatch, name, held):
    monkeypatch.setattr(mlgen.core.images.storage, "HELD_BYTES", held)
    (tmp_path / "folder").mkdir()
    for index, image in enumerate(MANY["PIL"]):
        image.save(tmp_path / "folder" / f"{index}.png")
    np.save(tmp_path / "a.npy", COLOUR)
    torch.save(FIRST, tmp_path / "a.pt")
    files = mlgen.read_patches(tmp_path / name)
    copy, part = pickle.loads(pickle.dumps((files, files.take(np.array([1, 3])))))
    np.testing.assert_allclose(torch.cat(list(DataLoader(copy, 3)))[:, 0], GREY, atol=1e-4)
    np.testing.assert_allclose(part.stack()[:, 0], GREY[1::2], atol=1e-4)
    assert (copy.names, part.describe(1)) == (files.names, files.describe(3))
    if name != "folder" and not held:
        assert len(pickle.dumps(files)) < COLOUR.size / 4


@pytest.mark.parametrize(("length", "count"), [(2000, 1024), (30, 16), (5, 9)])
def test_spread_patches_come_from_the_whole_set(length, count):
    chosen = as_patches(torch.zeros(length, 2, 2)).spread(count).nonzero()[:, 0]
    assert len(chosen) == min(length, count)
    assert np.diff([-1, *chosen.tolist(), length]).max() <= -(-length // count)
