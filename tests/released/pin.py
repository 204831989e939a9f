"""Checkpoints of every kind as one release saves them, with that release's results.

Run it once for a release, with that release installed, and never change what it wrote:

    scripts/run python tests/released/pin.py

The faces are the Labeled Faces in the Wild crops that ship with scikit-image.
"""

import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from skimage import data

import mlgen
from mlgen import Poses, TemplateMixture
from mlgen.backgrounds import GRF, IID, Clutter, Natural, Recorded
from mlgen.templates.front_ends.gradients import Gradients

HERE = Path(__file__).parent
# A run on the bundled faces, so that its state names no path. It is pinned short, and as it ends
# when it is taken further.
RUN = """data.size=[15,15] model.size=[9,12] model.n_templates=2 background=grf poses=shifts
    poses.rotations=[-180,0,90,180] fit.tol=0 device=cpu""".split()  # noqa: SIM905
SHORT, LONGER = "fit.max_iter=2", "fit.max_iter=4"


def make_inputs():
    rng = np.random.default_rng(0)
    faces = (255 * data.lfw_subset()[:100]).round().astype(np.uint8)
    # Faces, other things, and negatives, on which the formulas differ.
    mixed = np.concatenate([faces[80:86], 255 * data.lfw_subset()[100:103], 255 - faces[86:89]])
    scene = data.grass()[:90, :130] // 4 + 90
    scene[12:37, 20:45], scene[50:75, 85:110] = faces[3], faces[11]
    shapes = []
    for index in range(6):
        page = Image.new("L", (192, 192), 230)
        corners = (96, 96, 60 + 4 * index), 3 + index % 2
        ImageDraw.Draw(page).regular_polygon(*corners, outline=30, width=14)
        shapes.append(np.asarray(page.reduce(4)))
    shapes += [np.asarray(Image.fromarray(data.camera()).resize((48, 48)))]
    points = np.array([[0, 0, 0], [5, 0, 1], [2, 6, 2]]) + rng.normal(size=(9, 3, 3)) * [
        0.2,
        0.2,
        0,
    ]
    small = mixed.astype(np.uint8)[:, ::2, ::2]
    return faces, {
        "patches": mixed.astype(np.uint8),
        "small": small,
        "two_channels": np.stack([small, small.swapaxes(1, 2)], 1),
        "colour": np.stack([small, small[..., ::-1], small // 2], 1),
        "scene": scene,
        "shapes": np.stack(shapes),
        "points": points,
        "scenes": np.stack([np.roll(scene, 3 * shift, 1) for shift in range(4)]),
    }


def make_models(faces, inputs):
    """Yields each model's name, the model, and the name of its input."""
    small, turns = faces[:60, ::2, ::2], Poses(rotations=(-180, 0, 90, 180), shifts=True)
    coarse = TemplateMixture(2, (8, 8), front_end=mlgen.Downsample((8, 8)))
    variance = TemplateMixture(2, (9, 9), Poses(shifts=True), variance=True)
    plain, mirror = TemplateMixture(3, (25, 25)), Poses(shifts=True, mirror=True)
    for name, model, patches, background, key in (
        ("plain", plain, faces[:60], IID(), "patches"),
        ("posed", TemplateMixture(3, (9, 10), Poses.nose()), small, GRF(), "small"),
        ("turned", TemplateMixture(2, (9, 12), turns), small, IID(), "small"),
        ("centred", TemplateMixture(2, (9, 9)).double(), small, IID(), "small"),
        ("channels", TemplateMixture(2, (13, 13), channels=2), None, IID(), "two_channels"),
        ("colour", TemplateMixture(2, (9, 9), mirror, channels=3), None, Natural(), "colour"),
        (
            "gradients",
            TemplateMixture(2, (8, 8), front_end=Gradients()),
            faces[:60],
            GRF(1),
            "patches",
        ),
        ("coarse", coarse, faces[:60], GRF(), "patches"),
        ("circle", TemplateMixture(2, (13, 13), Poses(circle=True)), small, IID(), "small"),
        ("subspaces", TemplateMixture(2, (9, 9), mirror, rank=3), small, IID(), "small"),
        ("variance", variance, small, Natural(), "small"),
        ("pca", mlgen.PrincipalTemplates(3, (13, 13)), small, IID(), "small"),
        ("detector", mlgen.Detector(2, (25, 25)), faces[:60], Clutter(), "patches"),
    ):
        options = {"device": "cpu", "schedule": "exact" if name == "detector" else None}
        mlgen.fit(model, inputs[key] if patches is None else patches, background, **options)
        if isinstance(model.background, Recorded):  # to keep the file small
            model.background = Recorded(model.background.patches[:8].clone())
        if name == "plain":
            model.calibrate_([data.gravel()[:200, :200]])
        yield name, model, key

    yield "clusters", mlgen.cluster(faces[:60], 2, device="cpu"), "patches"

    scenes = list(inputs["scenes"])
    boxes = [np.add([[20, 12, 45, 37], [85, 50, 110, 75]], [3 * n, 0] * 2) for n in range(4)]
    mlgen.fit(learned := mlgen.Detector(), scenes, boxes=boxes, device="cpu")
    learned.background = Recorded(learned.background.patches[:8].clone())
    yield "from_boxes", learned, "patches"

    quick = {"areas": 100, "spare_iterations": 3, "repair_iterations": 2, "device": "cpu"}
    for name, primitives, key in (
        ("gradient", mlgen.GradientEdgels(), "shapes"),
        ("gabor", mlgen.GaborEdges(), "shapes"),
        ("points", mlgen.OwnPoints(), "points"),
        ("features", mlgen.FeatureParts(n_types=8), "scenes"),
        ("templates", mlgen.TemplateDetections(plain, 0.3), "scenes"),
    ):
        library = mlgen.compose(list(inputs[key]), primitives, max_compositions=8, **quick)
        yield f"library_{name}", library, key


@torch.no_grad()
def results(model, name, inputs, key):
    """What later releases must reproduce. A box's place is pinned, and its threshold is not."""
    if isinstance(model, mlgen.CompositionLibrary):
        return {"features": model(list(inputs[key]))}
    best = model.match(inputs[key])
    found = {"scores": model(inputs[key]), "places": torch.stack([best.x, best.y], 1)}
    if name in ("plain", "detector", "from_boxes"):
        (boxes,) = model.detect([inputs["scene"]], 1000, min_scale=1, max_scale=1, rotations=[0])
        found["boxes"] = boxes.boxes[:2]
    return found


def train(folder, *settings):
    command = [sys.executable, "-m", "mlgen", "train", *RUN, *settings, f"hydra.run.dir={folder}"]
    subprocess.run(command, check=True)
    return Path(folder)


def main():
    folder = HERE / version("mlgen")
    folder.mkdir()
    faces, inputs = make_inputs()
    outputs = {}
    for name, model, key in make_models(faces, inputs):
        mlgen.save(model, folder / f"{name}.pt")
        found = results(mlgen.load(folder / f"{name}.pt"), name, inputs, key)
        outputs[name] = {"input": key, "results": found}
    with tempfile.TemporaryDirectory() as scratch:
        (folder / "state.pt").write_bytes((train(f"{scratch}/a", SHORT) / "state.pt").read_bytes())
        longer = mlgen.load(train(f"{scratch}/b", LONGER)).templates.detach()
    np.savez_compressed(folder / "inputs.npz", **inputs)
    torch.save({"models": outputs, "longer": longer}, folder / "outputs.pt")


if __name__ == "__main__":
    main()
