"""What a GPU needs, checked without one."""

import itertools
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pytest
import torch
from planted import random_model
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import mlgen
from mlgen import Poses
from mlgen.core.devices import resolve_device, sum_into
from mlgen.core.images.patches import as_patches
from mlgen.core.images.resizing import resize
from mlgen.core.ranks import PeerLostError, Ranks
from mlgen.templates.backgrounds.simple import BackgroundSample
from mlgen.templates.fitting import start
from mlgen.templates.fitting.registration import Registrar
from mlgen.templates.fitting.steps.m_step import m_step
from mlgen.templates.fitting.steps.mini_batches import blend
from mlgen.templates.kernels.plain import Kernel
from mlgen.templates.poses.placements import cut_at
from mlgen.templates.poses.places import Places
from mlgen.templates.scoring import reducers
from mlgen.templates.scoring.chunks import Chunks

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
        places = Places(model.warps.to(META), 1, patches.smallest)
        chunks = Chunks(patches, places, 3, torch.float32, 2, mlgen.Memory())
        statistics, with_variance = (
            Kernel(chunks).statistics(*model.scoring(each, chunks), chunks)
            for each in (parameters, with_null)
        )
        scoring = model.scoring(parameters, chunks)
        where = Registrar(Kernel, 0, chunks).register(parameters.templates).where
        blended = blend(with_null, m_step(with_null, with_variance, places, 0), 0.5)
        results = [
            *m_step(parameters, statistics, places, 0).as_dict().values(),
            *m_step(parameters, statistics, places, 0, moves=False).as_dict().values(),
            *blended.as_dict().values(),
            *vars(reducers.best_matches(*scoring, chunks)).values(),
            reducers.posterior(*scoring, chunks).joint,
            cut_at(patches, where, (8, 8)),
            cut_at(patches, start._most_contrast(chunks), (8, 8)),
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
        state = {n: v.to(META) for n, v in (*model.named_parameters(), *model.named_buffers())}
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


@pytest.mark.parametrize("trouble", ["no kernel image is available", None])
def test_a_gpu_is_chosen_only_if_torch_has_code_for_it(monkeypatch, trouble):
    def launch(*_, device):
        if trouble:
            raise RuntimeError(trouble)
        return torch.zeros(1)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", launch)
    with pytest.warns(match=trouble) if trouble else nullcontext():
        assert resolve_device("auto").type == ("cpu" if trouble else "cuda")
    with pytest.raises(mlgen.InputError, match=trouble) if trouble else nullcontext():
        resolve_device("cuda")


def test_mps_is_refused_with_its_reason(faces):
    model = mlgen.TemplateMixture(2, (25, 25))
    for use in (partial(mlgen.fit, model, faces), model.scanner):
        with pytest.raises(mlgen.InputError, match="float64"):
            use(device=torch.device("mps"))


@pytest.mark.parametrize(("free", "budget"), [(80_000, 8192), (7000, 2048), (900, 256)])
def test_the_default_budget_fits_what_the_card_has_free(monkeypatch, free, budget):
    monkeypatch.setattr(mlgen.core.memory, "free_megabytes", lambda index: free)
    assert mlgen.Memory().half(torch.device("cuda:0")) == budget * 2**19
    assert mlgen.Memory(cuda=5).half(torch.device("cuda:0")) == 5 * 2**19


class Operations(TorchDispatchMode):
    """Records which operations ran on which kind of device."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if args and isinstance(args[0], torch.Tensor):
            self.seen.add((function.__name__.split(".")[0], args[0].device.type))
        return function(*args, **(kwargs or {}))


def test_the_detector_s_front_end_runs_where_the_model_is():
    model, patches = mlgen.Detector(2, (8, 8)), torch.rand(3, 8, 8)
    with elsewhere(), torch.no_grad(), Operations() as operations:
        state = {n: v.to(META) for n, v in (*model.named_parameters(), *model.named_buffers())}
        torch.func.functional_call(model, state, (patches,))
    assert {where for name, where in operations.seen if name == "convolution"} == {"meta"}


def test_what_a_gpu_cannot_do_is_done_on_the_cpu():
    warps, canvases = random_model(0, (8, 8), Poses.nose()).warps, torch.ones(9, 1, 1, 8, 8)
    torch.use_deterministic_algorithms(True)
    try:
        with elsewhere(), Operations() as operations:
            small = resize(torch.ones(1, 1, 400, 8, device=META), (4, 4))
            back = warps.to(META).transposed(canvases.to(META).double())
            sum_into(small[0, 0], small[0, 0].long(), 2)
    finally:
        torch.use_deterministic_algorithms(False)
    assert small.device == back.device == META
    limited = {"_upsample_bilinear2d_aa", "grid_sampler_2d_backward", "scatter_add_"}
    assert {name for name, where in operations.seen if where == "meta"}.isdisjoint(limited)


def test_sums_by_column_are_the_same_by_either_method(monkeypatch):
    values, columns = torch.rand(3, 9, 2), torch.randint(4, (3, 9))
    expected = torch.einsum("nkc,nkw->nwc", values, torch.eye(4)[columns])
    torch.testing.assert_close(sum_into(values, columns, 4), expected)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    torch.testing.assert_close(sum_into(values, columns, 4), expected)


@pytest.mark.parametrize(
    ("words", "kind"),
    [("Connection closed by peer", PeerLostError), ("CUDA out of memory", RuntimeError)],
)
def test_only_a_lost_process_is_reported_as_one(monkeypatch, words, kind):
    def fail(_):
        raise RuntimeError(words)

    monkeypatch.setattr(torch.distributed, "all_reduce", fail)
    with pytest.raises(kind):
        Ranks(0, 2).summed(torch.zeros(1))
