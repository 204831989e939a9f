import gc
import os
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from skimage import data

from mlgen.cli.main import main

# The tests run in two processes, and are too small to gain from threads. Commands that they start
# must use as many as they do, to give the same models.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
# An index that is out of bounds in the CPU kernel then raises. Numba reads this on import.
os.environ["NUMBA_BOUNDSCHECK"] = "1"
# cuBLAS asks for this under use_deterministic_algorithms.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
for name in ("SLURM_JOB_ID", "SLURM_RESTART_COUNT"):
    os.environ.pop(name, None)

needs_cuda = pytest.mark.cuda


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


def pytest_collection_finish():
    gc.freeze()  # or every collection walks all that torch has imported


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def faces():
    """100 real faces of 25x25, in 8 bits."""
    return (255 * data.lfw_subset()[:100]).round().astype(np.uint8)


@pytest.fixture
def face_folder(tmp_path, faces):
    folder = tmp_path / "faces"
    folder.mkdir()
    for index, face in enumerate(faces[:20]):
        Image.fromarray(face).save(folder / f"{index:02d}.png")
    return folder


@pytest.fixture
def few_false_alarms(monkeypatch):
    """A detector that is learned from crops scans a fifth of its usual background."""
    monkeypatch.setattr("mlgen.templates.fitting.detectors.learner.CROP_SHARE", 0.05)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Run ``mlgen ARGUMENTS`` in this process, in ``tmp_path``; returns what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HYDRA_FULL_ERROR", raising=False)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["mlgen", *map(str, arguments)])
        main()
        return capsys.readouterr().out

    return run


@pytest.fixture
def refusal(command):
    """Run a command that must fail; returns its one line."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            command(*arguments)
        message = stop.value.code
        assert isinstance(message, str)  # Python prints it, and exits with 1
        assert "\n" not in message
        return message

    return run
