"""Running as one of the processes that ``torchrun`` starts."""

import io
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from datetime import timedelta

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode

from mlgen.core.errors import InputError

# The others wait this long for what the leader does alone, such as ``model.n_templates=auto``.
PATIENCE = timedelta(hours=2)
SHARED = ("train", "score", "align", "detect", "parse")


def launched() -> tuple[int, int]:
    """This process's rank, and how many there are."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return 0, 1
    return (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))


@contextmanager
def aside_if_following(command: str, arguments: list[str]) -> Iterator[list[str]]:
    """Hydra makes a folder for each process. Keep a follower's, and its prints, out of the way."""
    if command not in SHARED or launched()[0] == 0:
        yield arguments
        return
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        yield [*arguments, f"hydra.run.dir={folder}", f"hydra.sweep.dir={folder}"]


@contextmanager
def process_group(device_name: str) -> Iterator[None]:
    """Join the other processes, if there are any. On GPUs, each takes its own."""
    if launched()[1] == 1:
        yield
        return
    import torch
    from torch import distributed

    from mlgen.core.devices import resolve_device

    if HydraConfig.get().mode == RunMode.MULTIRUN:
        raise InputError("torchrun shares one run between processes; start a sweep without it")
    local, gpus = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
    if device_name != "cpu" and local < gpus:
        torch.cuda.set_device(local)  # first, or every process would take memory on GPU 0
    device = resolve_device(device_name)
    if device.type == "cuda" and (device.index is not None or local >= gpus):
        raise InputError(
            f"under torchrun each process takes one of the {gpus} GPUs; "
            "use device=cuda with --nproc-per-node=gpu, or device=cpu"
        )
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, timeout=PATIENCE)
    yield
    # Not after an error: NCCL would wait here for processes that are gone.
    distributed.destroy_process_group()
