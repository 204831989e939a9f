"""model=clusters and mlgen align, with the files of electron microscopy."""

from pathlib import Path

import mrcfile
import numpy as np
import pandas
import pytest
import starfile
from PIL import Image
from planted import blobs, is_sorted, pile
from scipy.ndimage import affine_transform

import mlgen


def test_a_folder_is_sorted_as_score_sorts_it(command, refusal):
    images, labels, _ = pile(0, blobs(0, 3), 60, 10, 0.05)
    Path("pile").mkdir()
    for index, image in enumerate(images):
        Image.fromarray((128 + 40 * image).clip(0, 255).astype(np.uint8)).save(
            f"pile/={index:02}\t.png"
        )
    assert "Taking 3 clusters" in command(
        "train", "model=clusters", "data.path=pile", "hydra.run.dir=pile"
    )
    command("score", "checkpoint=pile", "data.path=pile", "hydra.run.dir=scores")
    clusters, scores = pandas.read_csv("pile/clusters.csv"), pandas.read_csv("scores/scores.csv")
    assert clusters.equals(scores[["name", "cluster"]])
    assert clusters["name"][0] == "'=00\t.png"
    assert is_sorted(clusters["cluster"], labels)
    assert pandas.read_table("pile/00000/clusters/metadata.tsv").shape == (60, 2)
    assert Image.open("pile/clusters.png").height > 3 * 80
    assert "model.n_clusters" in refusal(
        "train", "model=clusters", "model.n_templates=3", "data.path=pile"
    )


@pytest.mark.parametrize(("side", "pixels"), [(24, 24), (25, 16)])
def test_relion_s_conventions_give_the_aligned_stack(command, side, pixels):
    images, labels, _ = pile(0, blobs(1, 2, side), 30, noise=0.02)
    Path("stacks").mkdir()
    for number, some in enumerate(np.split(images, 2)):
        mrcfile.write(f"stacks/{number}.mrcs", some, voxel_size=1.5)
    own = "poses=circle", "model.n_templates=2", f"model.resolution=[{pixels},{pixels}]"
    command("train", "data.path=stacks", *own, "hydra.run.dir=run")
    command("align", "checkpoint=run", "data.path=stacks", "hydra.run.dir=out")
    aligned, rows = np.load("out/aligned.npy"), starfile.read("out/particles.star")["particles"]
    assert mrcfile.validate("out/aligned.mrcs")
    np.testing.assert_array_equal(mrcfile.read("out/aligned.mrcs"), aligned)
    assert is_sorted(rows.rlnClassNumber, labels)
    np.testing.assert_allclose(
        np.load("out/averages.npy")[0], aligned[rows.rlnClassNumber == 1].mean(0), atol=1e-5
    )
    for row, expected in zip(rows.itertuples(), aligned, strict=True):
        number, _, path = row.rlnImageName.partition("@")
        cos, sin = np.cos(np.radians(row.rlnAnglePsi)), np.sin(np.radians(row.rlnAnglePsi))
        back, origin = (
            np.array([[cos, -sin], [sin, cos]]),
            np.array([row.rlnOriginYAngst, row.rlnOriginXAngst]) / 1.5,
        )
        offset = side // 2 - origin - back @ [side // 2, side // 2]
        found = affine_transform(
            mrcfile.read(path)[int(number) - 1], back, offset, order=1, mode="nearest"
        )
        np.testing.assert_allclose(found, expected, atol=2e-3)
    assert aligned[labels == 0].std(0).mean() < 0.2 * images[labels == 0].std(0).mean()


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.float16, ">f4"])
def test_an_mrc_file_is_a_stack_whatever_its_shape(tmp_path, dtype):
    images = np.random.default_rng(0).integers(0, 100, (3, 9, 3)).astype(dtype)
    mrcfile.write(path := tmp_path / "a.MRC", images)
    for source in (path, tmp_path):
        np.testing.assert_array_equal(mlgen.read_patches(source, colour=True).stack()[:, 0], images)
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(mlgen.InputError, match=r"a\.MRC .*cut short"):
        mlgen.read_patches(path)
