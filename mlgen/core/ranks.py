"""The processes that share a fit. On its own, a process is the leader and nothing is sent."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor, distributed

from mlgen.core.errors import InputError, PeerLostError

Value = TypeVar("Value")
# Gloo and NCCL tell a lost process from other failures only in words.
LOST = re.compile(
    r"connection (closed|reset|refused)|broken pipe|read error|timed out|remote process exited",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Ranks:
    """Every process must call the same methods in the same order."""

    rank: int = 0
    count: int = 1

    @classmethod
    def of_process_group(cls) -> "Ranks":
        if not (distributed.is_available() and distributed.is_initialized()):
            raise InputError("distributed=True: call torch.distributed.init_process_group first")
        return cls(distributed.get_rank(), distributed.get_world_size())

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def summed(self, values: Tensor) -> Tensor:
        if self.count > 1:
            with _talking():
                distributed.all_reduce(values := values.clone())
        return values

    def as_at_leader(self, values: Tensor) -> Tensor:
        """Unlike machines round differently, and then would not agree on when to stop."""
        if self.count > 1:
            with _talking():
                distributed.broadcast(values := values.clone(), 0)
        return values

    def from_leader(self, make: Callable[[], Value]) -> Value:
        """Only the leader calls ``make``. All get what it returns."""
        box: list[Any] = [make() if self.leads else None]
        if self.count > 1:
            with _talking():
                distributed.broadcast_object_list(box, 0)
        return box[0]

    def wait_for_leader(self) -> Any:
        """A follower's side of ``from_leader``."""
        return self.from_leader(lambda: None)

    def gathered(self, value: Value) -> list[Value]:
        """Every process's value, by rank."""
        values = [value] * self.count
        if self.count > 1:
            with _talking():
                distributed.all_gather_object(values, value)
        return values

    def agree(self, value: object) -> bool:
        """Whether all processes have the same plain value."""
        return all(other == value for other in self.gathered(value))


@contextmanager
def _talking() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, distributed.DistNetworkError) and not LOST.search(str(error)):
            raise
        raise PeerLostError("another process of the job has stopped") from error
