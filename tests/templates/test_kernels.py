"""The fused kernels against the torch path and the oracle."""

import math
import os
import subprocess
import sys
from pathlib import Path

import kernel_cases
import numpy as np
import oracle
import pytest
import torch
from conftest import needs_cuda
from kernel_cases import cases, check, chunks_of, statistics, windows
from planted import random_model
from scipy.special import softmax
from states import comparable

import mlgen
from mlgen import Memory, Poses
from mlgen.templates.fitting.registration import Registrar
from mlgen.templates.kernels.choice import choose_kernel
from mlgen.templates.kernels.cpu import geometry, products, tasks
from mlgen.templates.kernels.cpu import kernel as cpu_kernel
from mlgen.templates.kernels.cpu.kernel import CpuKernel
from mlgen.templates.kernels.plain import Kernel
from mlgen.templates.scoring.chunks import Chunks

CASES = cases(7)


def fused(device):
    return choose_kernel("fused", chunks_of(*CASES["one pose"][:2], device))


@pytest.fixture
def three_threads(monkeypatch):
    """Share even the smallest job, and fail if that never took three threads."""
    on_threads, counts = tasks.Tasks.on_threads, []

    def shared(self, run, jobs, sum_bytes=0):
        self.budget = max(self.budget, 2**30)
        counts.append(len(shares := on_threads(self, run, jobs)))
        return shares

    monkeypatch.setattr(tasks, "TASK_WORK", 100)
    monkeypatch.setattr(tasks, "THREAD_WORK", 1)
    monkeypatch.setattr(tasks.Tasks, "on_threads", shared)
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(1)
    assert max(counts) == 3


@pytest.mark.parametrize("name", CASES)
def test_fused_statistics_are_the_torch_path_s(name, device):
    check(fused(device), *CASES[name], device)


@pytest.mark.parametrize("name", CASES)
def test_streaming_on_threads_changes_nothing(name, three_threads, monkeypatch):
    monkeypatch.setattr(Memory, "half", lambda *_: 1)
    check(CpuKernel, *CASES[name])
    monkeypatch.setattr(Chunks, "can_keep", lambda *_: False)
    monkeypatch.setattr(Memory, "half", lambda *_: 2**20)
    check(CpuKernel, *CASES[name])


@pytest.mark.parametrize("name", CASES)
def test_the_products_for_other_processors(name, monkeypatch):
    monkeypatch.setattr(geometry, "SPAN", {1: 2, 2: 1}[geometry.SPAN])
    check(CpuKernel, *CASES[name])


def test_the_fused_likelihood_is_the_oracle_s(device):
    kernel_cases.check_oracle(fused(device), device)


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes(seed, device):
    rng = np.random.default_rng(seed)
    size, channels = rng.integers(4, 20, 2), int(rng.integers(1, 3))
    poses = Poses((1, 1.2)[: rng.integers(1, 3)], (0, -30)[: rng.integers(1, 3)], True, seed % 3)
    model = random_model(seed, size.tolist(), poses, int(rng.integers(1, 35)), channels)
    patches = windows((size + rng.integers(0, 9, (3, 2))).tolist(), 2, channels)
    check(fused(device), model, patches, kernel_cases.NULL if seed % 2 else None, device)


@pytest.mark.parametrize("dropped", [0.5, 1e-2])
def test_the_sparse_product_drops_no_more_than_its_bound(dropped, monkeypatch):
    """With a bound that is large enough to see. The reference is the oracle's posterior."""
    model = random_model(0, (7, 7), Poses(shifts=True), 2)
    patches = windows([(9, 9)], 12)
    exact = [statistics(CpuKernel, model, [patch]) for patch in patches]
    monkeypatch.setattr(cpu_kernel, "DROPPED", dropped)
    losses = []
    for patch, whole in zip(patches, exact, strict=True):
        sparse = statistics(CpuKernel, model, [patch])
        terms = np.array(list(oracle.terms(model, patch).values()))
        lost = softmax(terms)[terms - terms.max() <= math.log(dropped / len(terms))].sum()
        losses.append(float(whole["log_ratio"] - sparse["log_ratio"]))
        assert losses[-1] == pytest.approx(-math.log1p(-lost), abs=2e-5)
        assert lost <= dropped
        # No term pulls harder than its slope, as both the window and the template have unit norm.
        steepest = float((model.rates + 1 / model.sigmas**2).max())
        assert (sparse["gradient"] - whole["gradient"]).norm() <= 2 * lost * steepest + 1e-4
    assert max(losses) > dropped / 20


@pytest.mark.parametrize("name", ["centred", "many templates", "unfit warps", "faint"])
def test_the_fused_search_finds_torch_s_poses(name, three_threads):
    model, patches, _ = CASES[name]
    found, expected = (
        Registrar(kind, 0.0, chunks_of(model, patches, dtype=dtype)).register(
            model.templates.detach()
        )
        for kind, dtype in ((CpuKernel, torch.float32), (Kernel, torch.float64))
    )
    torch.testing.assert_close(found.merit, expected.merit, rtol=0, atol=2e-5)
    torch.testing.assert_close(found.correlation, expected.correlation, rtol=0, atol=2e-5)
    torch.testing.assert_close(vars(found.where), vars(expected.where))


@pytest.mark.parametrize("schedule", ["distinct", "paper", "exact"])
def test_both_kernels_fit_one_model(faces, schedule, device):
    """On a GPU, this covers the replay of a recorded iteration."""
    poses = Poses(shifts=True) if schedule == "exact" else Poses.nose()
    states = []
    for kernel in ("torch", "fused"):
        model = mlgen.TemplateMixture(3, (9, 9), poses)
        options = {"schedule": schedule, "max_iter": 4, "tol": 0, "device": device}
        mlgen.fit(model, faces[:24, ::2, ::2], mlgen.backgrounds.GRF(), kernel=kernel, **options)
        states.append(comparable(model.state_dict()))
    torch.testing.assert_close(*states, rtol=1e-3, atol=1e-4)


def test_a_fit_on_threads_repeats_exactly_and_gives_them_back(faces, three_threads):
    models = [mlgen.TemplateMixture(3, (9, 9), Poses.nose()) for _ in range(2)]
    for model in models:
        mlgen.fit(
            model,
            faces[:24, ::2, ::2],
            mlgen.backgrounds.IID(),
            max_iter=3,
            device="cpu",
            kernel="fused",
        )
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)
    assert torch.get_num_threads() == 3


def test_patches_of_one_size_that_a_warp_does_not_fit():
    model, patches, _ = CASES["unfit warps"]
    check(Kernel, model, patches[:7], None)
    assert statistics(Kernel, model, patches[:7])["unfit_counts"].sum() > 1


def test_a_lone_window_that_is_not_the_whole_patch():
    """Only the smaller warp fits, and the two together have as many pixels as a patch."""
    model = random_model(0, (12, 2), Poses((1, 1.3), paper_scales=True))
    assert model.warps.support.sum() == 14 * 4
    check(CpuKernel, model, windows([(14, 4)], 3), None)


def test_only_a_large_float32_job_on_a_cpu_is_fused_by_default():
    model, patches, _ = CASES["one pose"]
    assert choose_kernel("auto", chunks_of(model, patches)) is Kernel
    patches = torch.rand(1, 1, 6, 7).expand(1_000_000, -1, -1, -1)
    assert choose_kernel("auto", chunks_of(model, patches)) is CpuKernel
    assert choose_kernel("auto", chunks_of(model, patches, "meta")) is Kernel
    double = chunks_of(model, patches, dtype=torch.float64)
    assert choose_kernel("auto", double) is Kernel
    with pytest.raises(mlgen.InputError, match="float32"):
        choose_kernel("fused", double)


def test_the_suite_runs_the_cpu_kernel_with_bounds_checks(monkeypatch):
    monkeypatch.setattr(cpu_kernel, "in_blocks", lambda *a: products.in_blocks(*a)[:-1])
    with pytest.raises(IndexError):
        statistics(CpuKernel, *CASES["one pose"])


def test_a_gpu_without_triton_is_told_what_to_do(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(mlgen.InputError, match="needs Triton"):
        choose_kernel("fused", chunks_of(*CASES["one pose"][:2], "meta"))


def test_the_triton_kernel_in_the_interpreter():
    pytest.importorskip("triton")
    command = [sys.executable, Path(kernel_cases.__file__)]
    printed = subprocess.check_output(
        command, env=os.environ | {"TRITON_INTERPRET": "1"}, text=True
    )
    assert printed.splitlines() == list(CASES)


@pytest.mark.parametrize("name", ["score", "add_up"])
def test_the_triton_kernel_compiles_to_tensor_cores_on_sm_90(name):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from mlgen.templates.kernels.cuda import kernel, programs, work

    program = getattr(programs, name)
    sizes = {"CHANNELS": 1, "PIXELS": 224, "ROWS": work.ROWS, "STEP": kernel.STEP, "PULL": True}
    sizes = {
        k: v for k, v in (sizes | {"LANES": kernel.MAX_LANES}).items() if k in program.arg_names
    }
    types = dict.fromkeys(program.arg_names, "*fp32") | dict.fromkeys(sizes, "constexpr")
    types |= dict.fromkeys(("work", "places", "support"), "*i32")
    source, options = ASTSource(program, types, sizes), {"num_warps": kernel.WARPS}
    compiled = triton.compile(source, GPUTarget("cuda", 90, 32), options)
    assert compiled.asm["cubin"]
    assert "mma" in compiled.asm["ptx"]


@needs_cuda
def test_the_triton_kernel_streams_within_its_budget():
    model, patches = random_model(0, (13, 13), Poses.nose(), 64), torch.rand(20000, 18, 18)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    statistics(fused("cuda"), model, patches, device="cuda", memory=Memory(cuda=32))
    assert torch.cuda.max_memory_allocated() - before < 128 * 2**20  # cuBLAS keeps some of its own


def test_a_gradient_goes_back_through_the_warps_as_autograd_s():
    model = random_model(0, (6, 7), Poses.nose(), channels=2)
    templates = model.templates.detach().double().requires_grad_()
    canvases = model.warps.centred(templates)
    pull = torch.randn(canvases.shape, dtype=torch.float64, generator=torch.manual_seed(0))
    (expected,) = torch.autograd.grad(canvases, templates, pull)
    torch.testing.assert_close(model.warps.transposed(pull), expected)


@pytest.mark.parametrize("seed", range(3))
def test_rounding_does_not_choose_the_frame_of_a_lone_patch(seed):
    patches, starts = torch.rand(12, 11, 11, generator=torch.manual_seed(seed)), []
    for kernel in ("torch", "fused"):
        model = mlgen.TemplateMixture(12, (6, 6), Poses(shifts=True))
        options = {"schedule": "fixed", "max_iter": 1, "kernel": kernel, "device": "cpu"}
        mlgen.fit(model, patches, mlgen.backgrounds.IID(), **options)
        starts.append(model.templates.detach())
    torch.testing.assert_close(*starts, rtol=0, atol=1e-4)
