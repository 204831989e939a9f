import re
import shlex
from pathlib import Path

import numpy as np
from pages import ROOT, blocks
from PIL import Image
from planted import write_face_set
from skimage import data

from mlgen.data.faces.parts import PARTS, cut_parts
from mlgen.data.faces.sets import read_faces
from mlgen.data.letters import render_letters


def test_the_python_examples_run_and_tell_eyes_from_mouths(command, faces, face_folder, tmp_path):
    face_folder.rename("crops")
    Path("photos").mkdir()
    Image.fromarray(data.camera()).save("photos/camera.png")
    # The landmarks are the mean face's, so they hold only for faces that are posed like it.
    likeness = np.corrcoef(faces.mean(0).ravel(), faces.reshape(len(faces), -1))[0, 1:]
    faces = faces[likeness > np.quantile(likeness, 0.25)]
    root = write_face_set(tmp_path / "training", faces[:50])
    for line in "".join(blocks("docs/python.md", "sh")).splitlines():
        command(*shlex.split(line)[1:], f"data.root={root}")

    Path("unknown").mkdir()
    unseen = read_faces(write_face_set(tmp_path / "unseen", faces[50:]), ["mouth"]).faces
    for part in ("eyes", "mouths"):
        for index, patch in enumerate(cut_parts(unseen, PARTS[part].resized((30, 40))).patches):
            Image.fromarray(patch[0].numpy()).save(f"unknown/{part}{index}.tif")

    names = {}
    for block in blocks("docs/python.md", "python"):
        exec(block, names)
    truth = np.array([name.startswith("eyes") for name in names["unknown"].names])
    right = names["is_eye"].numpy() == truth
    assert min(right[truth].mean(), right[~truth].mean()) > 0.8

    exec(blocks("README.md", "python")[-1], {})


def test_the_composition_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("shapes").mkdir()
    for index, letter in enumerate(render_letters()[[8, 11]]):
        Image.fromarray(letter.numpy()).save(f"shapes/{index}.png")
    names = {}
    for block in blocks("docs/compositions.md", "python"):
        exec(block, names)
    assert names["own"].layers[0].n_children.max() == 3


def test_the_sorting_example_runs(face_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    face_folder.rename("pile")
    exec(blocks("docs/sorting.md", "python")[0], names := {})
    assert len(names["aligned"]) == len(names["images"])


def test_links_lead_to_pages_and_headings_that_exist():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
                assert anchor in slugs, (page, anchor)


def test_the_examples_of_own_parts_run(command, face_folder, monkeypatch):
    face_folder.rename("crops")
    monkeypatch.syspath_prepend(Path.cwd())
    front_end, usage, background = blocks("docs/extending.md", "python")
    Path("my_parts.py").write_text(front_end + background)
    names = "front_end/filters.yaml", "experiment/mine.yaml"
    for name, text in zip(names, blocks("docs/extending.md", "yaml"), strict=True):
        Path("conf", name).parent.mkdir(parents=True)
        Path("conf", name).write_text(text)
    exec(usage, {})
    for line in "".join(blocks("docs/extending.md", "sh")).splitlines():
        command(*shlex.split(line)[1:], *["fit.max_iter=2"] * (" train " in line))
    assert len(list(Path("outputs").glob("*/*/model.pt"))) == 2
