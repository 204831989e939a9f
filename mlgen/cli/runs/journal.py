"""Results that grow image by image, so that a command that is stopped can be continued."""

import io
import json
import os
import shlex
import shutil
import sys
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from omegaconf import DictConfig
from torch import nn
from tqdm import tqdm

from mlgen.cli.launch import launched
from mlgen.cli.runs.attempt import Attempt
from mlgen.cli.runs.output import claim
from mlgen.cli.schema import DataConfig
from mlgen.cli.settings import Settings, to_object, typed_keys
from mlgen.core.errors import InputError
from mlgen.core.files import write_atomically
from mlgen.core.ranks import Ranks
from mlgen.data.results import RUN_MARKER
from mlgen.data.sources import Source

OVERLAYS = "overlays"
SAVE_SECONDS = 0.2


@dataclass(frozen=True)
class Stream:
    """How a result file begins and ends. Its ``header`` has one length for any count of images."""

    header: Callable[[int], bytes]
    footer: bytes = b""

    @classmethod
    def of_array(cls, *shape: int) -> "Stream":
        """An .npy of float32 rows. numpy leaves room in its header for the count to grow."""

        def header(count: int) -> bytes:
            fields = {"descr": np.dtype(np.float32).str, "fortran_order": False}
            np.lib.format.write_array_header_1_0(
                text := io.BytesIO(), fields | {"shape": (count, *shape)}
            )
            return text.getvalue()

        return cls(header)


@dataclass(frozen=True)
class Entry:
    """What some more images add."""

    count: int
    parts: Sequence[bytes]  # one for each stream
    totals: dict[str, float] = field(default_factory=dict)
    overlays: dict[str, bytes] = field(default_factory=dict)  # by file name
    remark: Any = None  # for the command itself


@dataclass(frozen=True)
class Progress:
    settings: Settings
    model: int = 0  # checksums
    data: int = 0
    done: int = 0
    lengths: Sequence[int] = ()  # of the streams; anything after that is from an unfinished image
    totals: dict[str, float] = field(default_factory=dict)
    finished: bool = False


class Journal(Attempt[Progress]):
    """Nothing is written before ``write``. Under torchrun, only the leader writes or checks.

    Args:
        files: the results' names, in the order of ``write``'s streams.
    """

    def __init__(
        self, command: str, config: DictConfig, schema: type, files: Sequence[str]
    ) -> None:
        self.files, self.ranks = files, Ranks(*launched())
        if not self.ranks.leads:
            self.progress = self.ranks.wait_for_leader()
            self.config = to_object(self.progress.settings, schema)
            return
        super().__init__(command, config, schema)
        self.results = [
            *files,
            *map(partial_name, files),
            *[OVERLAYS] * (OVERLAYS in self.settings),
        ]
        self.progress = replace(self.earlier or Progress({}), settings=self.settings)
        self.protected = files if self.in_place else self.results
        if self.progress.finished:
            self._publish(self.source or self.folder)
        self.begin(self.progress.finished, self.protected)
        self.ranks.from_leader(lambda: self.progress)

    def as_trained(self, data: DataConfig, metadata: dict[str, Any]) -> DataConfig:
        """Resize as the checkpoint's run did, unless the user said otherwise."""
        is_left_out = data.size is None and "data.size" not in typed_keys()
        is_wanted = self.once("as_trained", lambda: is_left_out)
        return replace(data, size=metadata.get("data_size")) if is_wanted else data

    def check(self, model: nn.Module, data: Source) -> None:
        """What an earlier attempt finished must still be there. The rest may have changed."""
        running = 0
        for tensor in model.state_dict().values():
            running = zlib.crc32(tensor.cpu().contiguous().numpy().data, running)
        if not self.ranks.agree((running, len(data))):
            raise InputError("the processes read different files; give each the same ones")
        if (done := self.progress.done) and self.ranks.leads:
            same_data = done <= len(data) and data.checksum(range(done)) == self.progress.data
            if not same_data or running != self.progress.model:
                what = "checkpoint differs from that" if same_data else "images differ from those"
                raise InputError(f"the {what} that the run to resume began with; start a new run")
        self.data, self.progress = data, replace(self.progress, model=running)

    def once(self, key: str, find: Callable[[], float]) -> float:
        """A number that must stay the same when the run is continued."""
        if key not in self.progress.totals:
            found = self.ranks.from_leader(find)
            self.progress = replace(self.progress, totals=self.progress.totals | {key: found})
        return self.progress.totals[key]

    def blocks(self, length: int) -> Iterator[range]:
        """The stretches with images left. They start where they would in an unbroken run."""
        count, first = len(self.data), self.progress.done // length * length
        starts = range(first, count, length) if self.progress.done < count else ()
        return (range(start, min(start + length, count)) for start in starts)

    def entries(self, length: int, make: Callable[[range], Iterable[Entry]]) -> Iterator[Entry]:
        """Those of all ``blocks``, in order. The processes take a block each in turn."""
        blocks, ranks = self.blocks(length), self.ranks
        if ranks.count == 1:
            yield from chain.from_iterable(map(make, blocks))
        while turn := list(islice(blocks, ranks.count)):
            own: list[Entry | InputError] = []
            try:
                own.extend(make(turn[ranks.rank]) if ranks.rank < len(turn) else ())
            except InputError as error:  # the leader keeps what comes before it
                own.append(error)
            for entry in chain.from_iterable(ranks.gathered(own)):
                if isinstance(entry, InputError):
                    if not ranks.leads:  # torchrun would end the leader before it has saved
                        return
                    raise entry
                yield entry

    def write(
        self,
        streams: Sequence[Stream],
        entries: Iterable[Entry],
        conclude: Callable[[Path], None] = lambda _: None,
    ) -> None:
        """``conclude`` makes further results from the first file, before the run counts as done."""
        if not self.ranks.leads:
            deque(entries, 0)
            return
        entries = iter(entries)
        first = list(islice(entries, 1))  # before any file is made, as it may find the input bad
        with ExitStack() as stack:
            stack.enter_context(claim(self.folder, self.protected, self.record, self.results))
            files = [stack.enter_context(file) for file in self._opened(streams)]
            bar = tqdm(total=len(self.data), initial=self.progress.done, leave=False, disable=None)
            try:
                saved_at = -SAVE_SECONDS
                for entry in chain(first, entries):
                    self._append(files, entry)
                    bar.update(entry.count)
                    if time.monotonic() - saved_at >= SAVE_SECONDS:
                        self._save(files, streams)
                        saved_at = time.monotonic()
                self._save(files, streams)
                conclude(self.folder / partial_name(self.files[0]))
            except BaseException:
                bar.close()
                with suppress(OSError):  # a full disk leaves the last save in force
                    self._save(files, streams)
                    print(self._how_to_continue(), file=sys.stderr)
                raise
            bar.close()
            self._append(files, Entry(0, [stream.footer for stream in streams]), finished=True)
            self._save(files, streams)
            for file in files:
                file.close()
            self._publish(self.folder)

    def load(self, folder: Path) -> Progress:
        path, names = self._record(folder), (self.files[0], partial_name(self.files[0]))
        if not path.is_file() or not any((folder / name).exists() for name in names):
            raise InputError(f"resume={folder}: name the folder of a run of mlgen {self.command}")
        try:
            saved = Progress(**json.loads(path.read_bytes()))
        except (ValueError, TypeError):
            raise InputError(f"{path} is damaged; start a new run in another folder") from None
        if not saved.finished and len(saved.lengths) != len(self.files):
            raise InputError(f"an earlier version began {folder}, with other columns; start anew")
        return saved

    def is_done(self, folder: Path) -> bool:
        return (folder / self.files[0]).exists()

    def _record(self, folder: Path) -> Path:
        return folder / RUN_MARKER / f"{self.command}.json"

    def _opened(self, streams: Sequence[Stream]) -> Iterator[BinaryIO]:
        if self.source is None:
            lengths = [len(stream.header(0)) for stream in streams]
            self.progress = replace(self.progress, lengths=lengths)
            self._save([], [])
        elif not self.in_place and OVERLAYS in self.results and (self.source / OVERLAYS).exists():
            shutil.copytree(self.source / OVERLAYS, self.folder / OVERLAYS)
        for name, stream, length in zip(self.files, streams, self.progress.lengths, strict=True):
            path = self.folder / partial_name(name)
            if self.source is None or not self.progress.done:
                path.write_bytes(stream.header(0))
            elif (
                not (earlier := self.source / path.name).exists() or earlier.stat().st_size < length
            ):
                raise InputError(f"{earlier} has lost some of its results; start a new run")
            elif not self.in_place:
                shutil.copy(earlier, path)
            file = path.open("r+b")
            file.seek(length)
            yield file

    def _append(self, files: Sequence[BinaryIO], entry: Entry, finished: bool = False) -> None:
        for file, part in zip(files, entry.parts, strict=True):
            file.write(part)
        for name, picture in entry.overlays.items():
            write_atomically(self.folder / OVERLAYS / name, picture)
        old = self.progress
        # One assignment, so that an interrupt leaves a state that can be resumed.
        self.progress = replace(
            old,
            data=self.data.checksum(range(old.done, old.done + entry.count), old.data),
            done=old.done + entry.count,
            lengths=[file.tell() for file in files],
            totals=old.totals
            | {key: old.totals.get(key, 0) + n for key, n in entry.totals.items()},
            finished=finished,
        )

    def _save(self, files: Sequence[BinaryIO], streams: Sequence[Stream]) -> None:
        for file, stream, length in zip(files, streams, self.progress.lengths, strict=False):
            file.seek(0)
            file.write(stream.header(self.progress.done))
            file.seek(length)
            file.truncate()
            file.flush()
            os.fsync(file.fileno())
        write_atomically(self._record(self.folder), json.dumps(asdict(self.progress)).encode())

    def _publish(self, folder: Path) -> None:
        for name in self.files:
            if (folder / partial_name(name)).exists() and not (folder / name).exists():
                (folder / partial_name(name)).rename(folder / name)

    def _how_to_continue(self) -> str:
        command = shlex.join(["mlgen", self.command, f"resume={self.folder}"])
        return f"{self.progress.done} of {len(self.data)} images are kept. To continue: {command}"


def partial_name(name: str) -> str:
    return name.replace(".", ".partial.")
