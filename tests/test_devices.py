"""What a GPU needs, checked without one."""

import itertools
from dataclasses import replace

import pytest
import torch
from planted import random_model
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import mlgen
from mlgen import Poses
from mlgen.patches import as_patches
from mlgen.templates import inference, start
from mlgen.templates.backgrounds import BackgroundSample
from mlgen.templates.batches import blend
from mlgen.templates.kernels import TorchKernel
from mlgen.templates.layout import Layout
from mlgen.templates.likelihood import Coefficients
from mlgen.templates.m_step import m_step
from mlgen.templates.registration import register

META = torch.device("meta")


def elsewhere():
    """Tensors on the meta device then refuse to mix with those on the CPU."""
    return FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)


def test_fake_tensors_notice_a_tensor_left_on_the_cpu():
    with elsewhere(), pytest.raises(RuntimeError, match="device"):
        torch.ones(2, 2, device=META) @ torch.ones(2, 2)


@pytest.mark.parametrize(
    ("poses", "sizes"),
    [(Poses(), [(8, 8)] * 3), (Poses.nose(), [(5, 6), (9, 10), (9, 10), (12, 12)])],
)
def test_no_tensor_is_left_on_the_cpu(poses, sizes):
    model = random_model(0, (8, 8), poses)
    null = torch.tensor([0.5, 1, 0, 1])
    patches = as_patches([torch.rand(size) for size in sizes])
    with elsewhere(), torch.no_grad():
        parameters = model.get_parameters().map(lambda value: value.detach().to(META))
        with_null = replace(parameters, null=null.to(META))
        layout = Layout(patches, model.warps, 3, 1, META, torch.float32, chunk_size=2)
        kernel = TorchKernel(layout)
        statistics, with_variance = (
            kernel.statistics(Coefficients.of(each, layout), layout)
            for each in (parameters, with_null)
        )
        best = inference.best_matches(parameters, layout)
        where = register(parameters.templates, kernel).where
        results = [
            *m_step(parameters, statistics, layout).as_dict().values(),
            *m_step(parameters, statistics, layout, move_templates=False).as_dict().values(),
            *vars(blend(with_null, m_step(with_null, with_variance, layout), 0.5)).values(),
            *vars(best).values(),
            inference.posterior(parameters, layout).joint,
            inference.cut_at(patches, where, (8, 8)),
            inference.cut_at(patches, start._most_contrast(layout), (8, 8)),
            BackgroundSample(torch.rand(5, 1, 8, 8)).sigmas(parameters.templates),
            torch.func.functional_call(model, parameters.as_dict(), (patches,)),
        ]
    assert {result.device for result in results} == {META}


@pytest.mark.parametrize(
    "model",
    [
        mlgen.PrincipalTemplates(3, (8, 8)),
        mlgen.TemplateMixture(3, (4, 4), front_end=mlgen.Downsample((4, 4))),
        mlgen.Detector(2, (8, 8)),
    ],
    ids=["pca", "coarse", "detector"],
)
def test_the_other_models_score_without_the_cpu(model):
    patches = torch.rand(3, 8, 8)
    with elsewhere(), torch.no_grad():
        state = {name: value.to(META) for name, value in model.state_dict().items()}
        assert torch.func.functional_call(model, state, (patches,)).device == META


class Waits(TorchDispatchMode):
    """Records the operations whose result or shape makes a GPU's host wait."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        by_mask = "index" in function.__name__ and any(
            getattr(index, "dtype", None) == torch.bool
            for index in (args[1] if isinstance(args[1], list | tuple) else [])
        )
        name = function.__name__.split(".")[0]
        if by_mask or name in ("_local_scalar_dense", "nonzero", "lift_fresh", "masked_select"):
            self.seen.append(name)
        return function(*args, **(kwargs or {}))


class Transfers(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in ("cpu", "tolist", "numpy")
        return function(*args, **(kwargs or {}))


def test_an_iteration_waits_for_the_device_once(faces):
    model = mlgen.TemplateMixture(3, (9, 9), Poses.nose())
    options = mlgen.FitOptions(tol=0, chunk_size=4, device="cpu", kernel="torch")
    iterations = iter(mlgen.EM(model, faces[:12, ::2, ::2], mlgen.backgrounds.IID(), options))
    next(iterations)
    with Waits() as waits, Transfers() as transfers:
        list(itertools.islice(iterations, 3))
    assert transfers.count == 3
    assert waits.seen == ["_local_scalar_dense"] * 3  # reading the copy that was transferred


def test_a_model_stays_on_its_own_device(faces, device):
    model = mlgen.TemplateMixture(2, (25, 25))
    mlgen.fit(model, faces, mlgen.backgrounds.GRF(), device=device)
    assert model.templates.device.type == "cpu"
    assert model.to(device)(faces).device.type == device
