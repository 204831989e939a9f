import subprocess
import sys

import numpy as np
import pytest
import torch
from planted import random_model

import mlgen
from mlgen.backgrounds import GRF

# Importing mlgen is made to fail, as it would where it is not installed.
ELSEWHERE = """
import sys
sys.modules["mlgen"] = None
import numpy as np, onnxruntime, torch
for name in sys.argv[1:]:
    patches = np.load(name + ".npy")
    program = torch.export.load(name + ".pt2").module()
    session = onnxruntime.InferenceSession(name + ".onnx")
    scores = program(torch.from_numpy(patches)), session.run(None, {"patches": patches})[0]
    np.save(name + ".npy", np.stack(scores))
"""


@pytest.fixture(scope="module")
def models(faces):
    detector = mlgen.Detector(2, (25, 25))
    mlgen.EM(detector, faces[:20], GRF(1)).finish(calibrate=False)
    coarse = mlgen.TemplateMixture(2, (10, 10), front_end=mlgen.Downsample((10, 10)))
    for model in (plain := mlgen.TemplateMixture(3, (25, 25)), coarse):
        mlgen.fit(model, faces, GRF())
    posed = random_model(0, (21, 23), mlgen.Poses.nose())
    return {"detector": detector, "plain": plain, "coarse": coarse, "posed": posed}


@pytest.fixture(scope="module")
def patches(faces):
    patches = faces[:7, None].astype(np.float32)
    patches[0], patches[1], patches[2] = 5, patches[1] + 10_000, patches[2] * 1e-9
    patches[3, :, 2:] = 0
    return torch.from_numpy(patches)


@pytest.mark.parametrize("name", ["detector", "plain", "coarse", "posed"])
def test_a_scorer_gives_the_model_s_scores(models, patches, name):
    scores = mlgen.Scorer(models[name], (25, 25))(patches)
    torch.testing.assert_close(scores, models[name](patches), atol=1e-3, rtol=1e-4)


def test_exported_scorers_run_without_mlgen(models, patches, tmp_path):
    pytest.importorskip("onnxscript")
    pytest.importorskip("onnxruntime")
    names = ["detector", "posed"]
    for name in names:
        program = mlgen.Scorer(models[name], (25, 25)).export()
        torch.export.save(program, tmp_path / f"{name}.pt2")
        torch.onnx.export(program, f=tmp_path / f"{name}.onnx", external_data=False, verbose=False)
        np.save(tmp_path / f"{name}.npy", patches)
    subprocess.run([sys.executable, "-c", ELSEWHERE, *names], cwd=tmp_path, check=True)
    for name in names:
        for scores in np.load(tmp_path / f"{name}.npy"):
            np.testing.assert_allclose(scores, models[name](patches).detach(), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("name", ["detector", "coarse", "posed"])
def test_an_exported_scorer_moves_between_devices(models, patches, name, tmp_path, device):
    torch.export.save(mlgen.Scorer(models[name], (25, 25)).export(), tmp_path / "a.pt2")
    program = torch.export.load(tmp_path / "a.pt2")
    assert not [node for node in program.graph.nodes if "device" in node.kwargs]
    scores = program.module().to(device)(patches.to(device)).cpu()
    torch.testing.assert_close(scores, models[name](patches), atol=0.05, rtol=1e-3)
    assert program.module().to("meta")(patches.to("meta")).is_meta


def test_what_cannot_be_exported_is_refused():
    with pytest.raises(mlgen.InputError, match="only a mixture"):
        mlgen.Scorer(mlgen.PrincipalTemplates(2, (8, 8)), (8, 8))
    with pytest.raises(mlgen.InputError, match="8x8"):
        mlgen.Scorer(mlgen.TemplateMixture(2, (8, 8)), (9, 9))
