"""Run the CUDA tests, every command beside its result on the CPU, and the benchmark.

Each section is a process of its own, and the report is written after each, so a crash keeps the
rest. --device cpu rehearses it at small sizes.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[2]
SECONDS = 465
LOG_TAIL = 4000
# In order of importance, with sizes that are meant to leave time for all of them.
BENCHMARKS = {"large": 200_000, "eyes": None, "noses": None, "natural": None, "scanning": None}
BENCHMARKS |= {"jobs": 40_000, "parsing": 260, "batches": 20_000, "scaling": 4000}
REHEARSED_TEST = "tests/core/test_devices.py::test_a_model_stays_on_its_own_device"


@dataclass(frozen=True)
class Section:
    name: str
    arguments: list[Any]  # for Python
    results: Path  # what it writes, as it goes
    seconds: float  # at most


def sections(device: str, scratch: Path) -> Iterator[Section]:
    on_gpu, commands = device != "cpu", ["-m", "gpu_checks.commands"]
    path = scratch / "tests.xml"
    pytest = ["-m", "pytest", "-o", "addopts=--import-mode=importlib -q", f"--junitxml={path}"]
    workers = min(8, os.cpu_count() or 1)
    shared = ["-n", workers, "--dist", "loadfile"] if on_gpu and find_spec("xdist") else []
    chosen = ["-m", "cuda"] if on_gpu else [REHEARSED_TEST, "-m", "not cuda"]
    yield Section("tests", [*pytest, "-p", "no:cacheprovider", *shared, *chosen], path, 170)
    path = scratch / "commands.json"
    yield Section("commands", [*commands, device, scratch, path], path, 150)
    for name, count in BENCHMARKS.items() if on_gpu else [("eyes noses", 64)]:
        path = scratch / f"{name}.json"
        options = ["--device", device, "--json", path, "--repeats", 3 if on_gpu else 1]
        options += ["--patches", count] if count else []
        benchmark = [ROOT / "scripts/benchmark.py", *name.split(), *options]
        yield Section(f"benchmark {name}", benchmark, path, 90)


def run(section: Section, seconds: float) -> dict[str, Any]:
    if seconds < 1:
        return {"status": "not run: out of time"}
    paths = [ROOT, ROOT / "scripts", *filter(None, [os.environ.get("PYTHONPATH")])]
    start, status = time.monotonic(), "timed out"
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            [sys.executable, *map(str, section.arguments)],
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))},
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            with suppress(subprocess.TimeoutExpired):
                status = "failed" if process.wait(seconds) else "passed"
        finally:
            with suppress(ProcessLookupError):  # with its workers, which would hold the GPU
                os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        printed = log.read().decode(errors="replace")[-LOG_TAIL:]
    results = _read(section.results) if section.results.exists() else None
    if status == "passed" and section.name == "tests" and not (results and results["passed"]):
        status = "failed: no test ran"
    taken = round(time.monotonic() - start, 1)
    return {"status": status, "seconds": taken, "results": results, "log": printed}


def _read(path: Path) -> Any:
    if path.suffix == ".json":
        return json.loads(path.read_bytes())
    cases = list(ElementTree.parse(path).iter("testcase"))
    failures = {
        f"{case.get('classname')}::{case.get('name')}": part.get("message", "")[:500]
        for case in cases
        for part in case
        if part.tag in ("failure", "error")
    }
    skipped = sum(case.find("skipped") is not None for case in cases)
    return {"passed": len(cases) - len(failures) - skipped, "skipped": skipped, "failed": failures}


def main() -> None:
    start = time.monotonic()
    parser = argparse.ArgumentParser("scripts/check_gpu", description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--json", type=Path, default=Path("outputs/check_gpu.json"))
    parser.add_argument("--seconds", type=float, default=SECONDS, help="for all sections together")
    given = parser.parse_args()

    sys.path.insert(0, str(ROOT))  # mlgen need not be installed
    import torch
    from benchmarks.timing import hardware

    from mlgen.core.devices import resolve_device
    from mlgen.core.errors import InputError
    from mlgen.core.files import write_atomically

    try:
        device = resolve_device(given.device)
    except InputError as error:
        parser.error(str(error).replace("device=cpu or device=auto", "--device cpu to rehearse"))
    report: dict[str, Any] = {"hardware": hardware(device), "device": given.device}
    report |= {"torch": torch.__version__, "passed": False, "sections": {}}

    def save() -> None:
        report["seconds"] = round(time.monotonic() - start, 1)
        write_atomically(given.json, (json.dumps(report, indent=2) + "\n").encode())

    with tempfile.TemporaryDirectory() as scratch:
        for section in sections(given.device, Path(scratch)):
            report["sections"][section.name] = {"status": "running"}
            save()
            left = given.seconds - (time.monotonic() - start)
            report["sections"][section.name] = outcome = run(section, min(section.seconds, left))
            print(f"{section.name}: {outcome['status']}", flush=True)
    report["passed"] = all(part["status"] == "passed" for part in report["sections"].values())
    save()
    print(f"{report['hardware']}, in {report['seconds']:.0f} s. Results: {given.json}")
    sys.exit(not report["passed"])
