"""Working in true float32 whatever torch's settings are, and leaving them as they were found.

At 1,200 pixels, an error of 0.001 in a correlation moves the log ratio by about 1.
"""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import wraps
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])
REDUCED = ("tf32", "bf16")


class _ExactProducts:
    """The switches are the whole process's, so the last thread to leave puts them back."""

    def __init__(self) -> None:
        self.lock, self.holders, self.undo = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self.lock:
            if not self.holders:
                self._switch_off()
            self.holders += 1

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.holders -= 1
            if not self.holders:
                self.undo.close()

    def _switch_off(self) -> None:
        every: Any = torch.backends
        products = [every.cuda.matmul, every.mkldnn.matmul]
        used = [*products, every.mkldnn.conv, *[every.cudnn.conv] * torch.cuda.is_available()]
        if not any(switch.fp32_precision in REDUCED for switch in used):
            return
        overall = "highest"
        with suppress(RuntimeError):  # torch refuses to say once the two kinds of switch disagree
            overall = torch.get_float32_matmul_precision()
        # From the top down. A switch that only inherits then follows, and is never written.
        self._set(every)
        for switch in (every.cudnn, *used):
            if switch.fp32_precision in REDUCED or (switch in products and overall != "highest"):
                self._set(switch)
        if overall != "highest":
            self.undo.callback(torch.set_float32_matmul_precision, overall)
            torch.set_float32_matmul_precision("highest")

    def _set(self, switch: Any) -> None:
        self.undo.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
        switch.fp32_precision = "ieee"


_EXACT_PRODUCTS = _ExactProducts()


@contextmanager
def plain_torch() -> Iterator[None]:
    """No TF32, no bfloat16 products and no autocast, and new tensors are on the CPU."""
    with _EXACT_PRODUCTS, ExitStack() as stack:
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        yield


def as_guest(function: Function) -> Function:
    """For a public function: run it under ``plain_torch``, and a generator only between yields."""
    if not inspect.isgeneratorfunction(function):
        return cast(Function, plain_torch()(function))

    @wraps(function)
    def steps(*arguments: Any, **options: Any) -> Iterator[Any]:
        items, end = function(*arguments, **options), object()
        while True:
            with plain_torch():
                if (item := next(items, end)) is end:
                    return
            yield item

    return cast(Function, steps)
