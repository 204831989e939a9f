"""mlgen inside someone else's torch program."""

import io
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from planted import random_model
from released.pin import HERE, results
from torch import nn

import mlgen
from mlgen.backgrounds import GRF, IID, Clutter
from mlgen.core.guest import plain_torch

RELEASED = HERE / "0.2.0"
INPUTS = dict(np.load(RELEASED / "inputs.npz"))
PINNED = torch.load(RELEASED / "outputs.pt")["models"]


def blank_like(model):
    """Of the same shapes, and with every other setting at its default."""
    if isinstance(model, mlgen.CompositionLibrary):
        config, primitives = model.get_config(), model.primitives
        config["layers"] = [layer | {"radius": 1.0, "rate": 1.0} for layer in config["layers"]]
        if isinstance(primitives, mlgen.TemplateDetections):
            return type(model).from_config(config, type(primitives)(blank_like(primitives.model)))
        return type(model).from_config(config, type(primitives)(n_types=primitives.n_types))
    count, channels = model.templates.shape[:2]
    if isinstance(model, mlgen.Detector):
        return mlgen.Detector(count, (50, 50))
    if isinstance(model, mlgen.PrincipalTemplates):
        return mlgen.PrincipalTemplates(count, model.size)
    poses = mlgen.Poses(model.poses.scales, range(len(model.poses.rotations)))
    return type(model)(count, model.size, poses, channels, variance=model.null is not None)


@pytest.mark.parametrize("name", PINNED)
def test_a_state_dict_holds_all_that_results_depend_on(name):
    model = mlgen.load(RELEASED / f"{name}.pt")
    torch.save(nn.Sequential(model).state_dict(), saved := io.BytesIO())
    blank = blank_like(model).to(next(model.buffers()).dtype)
    nn.Sequential(blank).load_state_dict(torch.load(io.BytesIO(saved.getvalue())))
    found, expected = (
        results(each, name, INPUTS, PINNED[name]["input"]) for each in (blank, model)
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


SWITCHES = """
import sys, torch
from mlgen.core.guest import plain_torch
b = torch.backends
switches = [b, b.cudnn, b.cuda.matmul, b.cudnn.conv, b.mkldnn.matmul, b.mkldnn.conv]
def read():
    try:
        overall = torch.get_float32_matmul_precision()
    except RuntimeError:
        overall = None
    return [overall, *(switch.fp32_precision for switch in switches)]
torch.cuda.is_available = lambda: True
for setting in [
    "pass",
    "b.fp32_precision = 'tf32'",
    "b.fp32_precision = 'none'",
    "b.cudnn.fp32_precision = 'tf32'",
    "b.cudnn.fp32_precision = 'ieee'",
    "b.fp32_precision = 'bf16'",
    "b.fp32_precision = 'ieee'",
    "b.mkldnn.conv.fp32_precision = 'bf16'",
    "b.fp32_precision = 'tf32'",
    "torch.set_float32_matmul_precision('medium')",
    "b.cuda.matmul.allow_tf32 = False",
    "torch.set_float32_matmul_precision('high')",
]:
    exec(setting)
    for guest in [torch.no_grad(), plain_torch()][: int(sys.argv[1])]:
        with guest:
            inside = read()[3:]
    print(read())
    assert sys.argv[1] == "1" or not {"tf32", "bf16"} & set(inside), (setting, inside)
"""


def test_precision_switches_behave_as_if_mlgen_had_never_run():
    """In processes of their own, as a switch that was written no longer inherits."""
    without, beside = (
        subprocess.check_output([sys.executable, "-c", SWITCHES, count]) for count in "12"
    )
    assert beside == without


@contextmanager
def matmul_precision(precision):
    torch.set_float32_matmul_precision(precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


def test_calls_that_overlap_on_threads_are_exact_to_their_ends():
    entered, left = threading.Event(), threading.Event()

    def outlasting():
        with plain_torch():
            entered.set()
            left.wait(60)
            return torch.get_float32_matmul_precision()

    with matmul_precision("high"), ThreadPoolExecutor(1) as pool:
        with plain_torch():
            late = pool.submit(outlasting)
            entered.wait(60)
        left.set()
        assert late.result() == "highest"
        assert torch.get_float32_matmul_precision() == "high"


def everything(faces, folder, device):
    """Each public entry once, on models that were made beforehand."""
    torch.manual_seed(0)
    small, poses = faces[:12, ::2, ::2], mlgen.Poses((1,), (0, 10), True, 1)
    mixture = mlgen.TemplateMixture(2, (9, 9), poses).to(device)
    detector, pca = mlgen.Detector(2, (25, 25)).to(device), mlgen.PrincipalTemplates(2, (13, 13))
    tensor, options = (
        torch.tensor(small).float().requires_grad_(),
        {"max_iter": 2, "device": device},
    )
    quick = {"areas": 30, "spare_iterations": 1, "repair_iterations": 1, "max_compositions": 4}
    np.save(folder / "small.npy", small)

    def run():
        patches = mlgen.read_patches(folder / "small.npy", (13, 14))
        mlgen.fit(mixture, patches, Clutter([INPUTS["scene"]]), **options)
        mlgen.fit(pca, small, GRF(), device=device)
        em = mlgen.EM(detector, faces[:12], IID(), mlgen.FitOptions(**options))
        em.finish(calibrate=False)
        mlgen.save(mixture, folder / "model.pt")
        loaded = mlgen.load(folder / "model.pt")
        loaded.load_state_dict(mixture.state_dict())
        library = mlgen.compose(INPUTS["shapes"][:2], device=device, **quick)
        mixture.calibrate_([INPUTS["scene"]])
        return [
            *(model(small) for model in (mixture, loaded, pca, detector)),
            *(model.sample(2) for model in (mixture, pca, detector)),
            *(model.match(small).log_ratio for model in (mixture, pca)),
            *(model.align(small) for model in (mixture, detector)),
            *torch.autograd.grad(mixture(tensor).sum(), tensor),
            mixture.posterior(small).joint,
            mixture.detect(INPUTS["scene"], 1e3, rotations=[0])[0].boxes,
            mlgen.Scorer(detector, (13, 13))(tensor[:, None]),
            library(INPUTS["shapes"][:2]),
            library.parse(INPUTS["shapes"][:1])[0].points,
            *library.sample(1),
            em.matches().x,
            patches.sizes(),
        ]

    return run


def test_the_caller_s_settings_change_no_result(faces, tmp_path, device):
    expected, run = everything(faces, tmp_path, device)(), everything(faces, tmp_path, device)
    torch.set_default_device("meta")
    torch.use_deterministic_algorithms(True)
    torch.serialization.set_crc32_options(False)
    try:
        with torch.autocast(device, torch.bfloat16):
            found = run()
            assert torch.is_autocast_enabled(device)
        assert torch.get_default_device().type == "meta"
        assert not torch.serialization.get_crc32_options()
    finally:
        torch.set_default_device(None)
        torch.use_deterministic_algorithms(False)
        torch.serialization.set_crc32_options(True)
    # Autocast reaches the backward pass, which is torch's own.
    torch.testing.assert_close(found.pop(11), expected.pop(11), atol=0.02, rtol=0.05)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_an_iteration_hands_the_settings_back_between_steps(faces):
    em = mlgen.EM(mlgen.TemplateMixture(2, (25, 25)), faces[:9], IID())
    with matmul_precision("high"):
        assert {torch.get_float32_matmul_precision() for _ in em} == {"high"}


def test_checksums_are_written_whatever_torch_was_told_and_not_demanded(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        mlgen.save(model := random_model(0, (9, 9)), path := tmp_path / "a.pt")
        torch.save(torch.load(path), tmp_path / "without.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert torch.equal(mlgen.load(tmp_path / "without.pt").templates, model.templates)
    content = bytearray(path.read_bytes())
    content[content.index(model.templates.detach().numpy().tobytes())] ^= 1
    path.write_bytes(content)
    with pytest.raises(mlgen.InputError, match="damaged"):
        mlgen.load(path)


def test_what_would_come_back_as_another_model_is_not_saved(tmp_path):
    class Mine(mlgen.TemplateMixture):
        pass

    with pytest.raises(mlgen.InputError, match="Mine"):
        mlgen.save(Mine(2, (25, 25)), tmp_path / "a.pt")
