"""Hard inputs for the fused kernels, and their comparison with the torch path in float64.

As a program, it checks the Triton kernel on the CPU; that needs TRITON_INTERPRET=1 from the start.
"""

from dataclasses import replace

import numpy as np
import oracle
import torch
from planted import random_model
from skimage import data

from mlgen import Memory, Poses
from mlgen.core.images.patches import as_patches
from mlgen.templates.fitting.steps.m_step import template_gradient
from mlgen.templates.kernels.plain import Kernel
from mlgen.templates.poses.places import Places
from mlgen.templates.scoring.chunks import Chunks

NULL = torch.tensor([0.4, 0.02, 5.0, 2.0])
SMOOTH = (0.3, 0.6)


def windows(sizes, count, channels=1):
    rng, photograph = np.random.default_rng(0), data.astronaut().transpose(2, 0, 1)[:channels]
    return [
        photograph[:, y : y + height, x : x + width]
        for height, width in sizes
        for y, x in rng.integers(0, 300, (count, 2))
    ]


def faint(count):
    """A step of 60,000 in each patch, with texture of a few levels and a flat corner."""
    patches = np.random.default_rng(1).integers(0, 4, (count, 7, 14)).astype(np.uint16)
    patches[:, :, 6:] += 60000
    patches[:, :5, :5] = 2
    return list(patches)


def cases(count):
    """{name: (model, patches, variance component)}, with about ``count`` patches of each size."""
    shifts, turns = Poses(shifts=True), Poses((1, 1.5), (15,), True, 1, paper_scales=True)
    plain = windows([(6, 7)], 6 * count)
    extreme = [p * gain for p in windows([(6, 7)], count) for gain in (1e-200, 1e-30, 1e25, 1e200)]
    return {
        "one pose": (random_model(0, (6, 7)), [*plain, np.full((1, 6, 7), 9, np.uint8)], NULL),
        "centred": (random_model(1, (4, 5), Poses(rotations=(0, 20))), plain, None),
        "many templates": (random_model(2, (5, 5), shifts, 70), plain, None),
        "unfit warps": (random_model(3, (4, 5), turns), windows([(5, 5), (8, 9)], count), None),
        "flat posterior": (random_model(4, (5, 5), shifts, 9, sigmas=SMOOTH), plain, NULL),
        "channels": (random_model(5, (4, 4), shifts, 3, 3), windows([(5, 6)], count, 3), None),
        "faint": (random_model(6, (4, 4), replace(shifts, overhang=1)), faint(count), None),
        "published": (random_model(8, (5, 5), shifts, one_sided=False), plain, None),
        "on its side": (random_model(9, (4, 5), Poses((1, 1.2), (0, 90), True, 1)), plain, None),
        "mirrored": (random_model(10, (4, 5), replace(turns, mirror=True)), plain, None),
        "wide scales": (random_model(11, (4, 5), Poses((0.8, 1.6), shifts=True)), plain, None),
        "extreme gains": (random_model(7, (6, 7)), extreme, None),
    }


def chunks_of(model, patches, device="cpu", dtype=torch.float32, chunk_size=None, memory=None):
    (count, channels), patches = model.templates.shape[:2], as_patches(patches)
    places = Places(model.warps.to(torch.device(device)), channels, patches.smallest)
    return Chunks(patches, places, count, dtype, chunk_size, memory or Memory())


@torch.no_grad()
def statistics(kind, model, patches, null=None, device="cpu", dtype=torch.float32, **options):
    chunks = chunks_of(model, patches, device, dtype, **options)
    parameters = replace(model.get_parameters(), null=null).map(lambda v: v.to(device, dtype))
    found = kind(chunks).statistics(*model.scoring(parameters, chunks), chunks)
    # The pull and its means depend on where a window is measured from; the gradient does not.
    gradient = template_gradient(parameters.templates.double(), found, chunks.places).templates
    values = {name: value for name, value in vars(found).items() if "pull" not in name}
    return {name: value.cpu() for name, value in (values | {"gradient": gradient}).items()}


def check(kind, model, patches, null, device="cpu", **options):
    expected = statistics(Kernel, model, patches, null, dtype=torch.float64)
    found = statistics(kind, model, patches, null, device, **options)
    for name, value in expected.items():
        tolerance = 5e-5 * float(value.abs().max()) + 1e-6 * len(patches)
        torch.testing.assert_close(
            found[name], value, rtol=0, atol=tolerance, msg=lambda text, name=name: name + text
        )


def check_oracle(kind, device="cpu"):
    model, patches, _ = cases(1)["unfit warps"]
    total = float(statistics(kind, model, patches, device=device)["log_ratio"])
    np.testing.assert_allclose(total, oracle.log_ratios(model, patches).sum(), rtol=1e-4)


if __name__ == "__main__":
    from mlgen.templates.kernels.cuda import work
    from mlgen.templates.kernels.cuda.kernel import CudaKernel

    work.PROGRAMS = 2  # so that a program goes through several tiles
    for name, case in cases(2).items():
        options = {"chunk_size": 5, "memory": Memory(cpu=1)} if name == "centred" else {}
        check(CudaKernel, *case, **options)
        print(name)
    check_oracle(CudaKernel)
