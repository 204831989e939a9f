"""Whole fits of the large workload, with and without mini-batches, judged on other patches."""

import time
from collections.abc import Iterator
from dataclasses import replace

import torch

import mlgen
from benchmarks.timing import Result, Settings
from benchmarks.workloads import sized
from mlgen.backgrounds import IID
from mlgen.templates.scoring.parameters import Parameters

BATCH_SIZE = 2048
HELD_OUT = 10_000
CLOSE = 0.99


def measure(settings: Settings) -> Iterator[Result]:
    workload = sized("large", settings)
    patches, others = workload.patches(), replace(workload, count=HELD_OUT).patches(seed=1)
    options = mlgen.FitOptions(device=settings.device)
    judge = mlgen.EM(workload.model(), others, IID(), options)

    @torch.no_grad()
    def held_out(parameters: Parameters) -> float:
        on_device = parameters.map(lambda value: value.to(settings.device))
        return judge.updates.log_ratio(on_device, judge.stages[0])

    def fit(batch_size: int | None) -> list[tuple[float, Parameters]]:
        """The time so far and the parameters, after each iteration and at the very end."""
        start = time.perf_counter()
        em = mlgen.EM(workload.model(), patches, IID(), replace(options, batch_size=batch_size))
        path = [(time.perf_counter() - start, step.result.parameters) for step in em]
        em.finish()
        return [*path, (time.perf_counter() - start, path[-1][1])]

    def until(path: list[tuple[float, Parameters]], goal: float) -> float:
        return next((when for when, found in path if held_out(found) >= goal), path[-1][0])

    mlgen.fit(workload.model(), others, IID(), max_iter=1, device=settings.device)  # a warm-up
    batched, full = fit(BATCH_SIZE), fit(None)
    ours, best = held_out(batched[-1][1]), held_out(full[-1][1])
    yield Result(
        f"batches: whole fits to {workload}; batches of {BATCH_SIZE}",
        {"mini-batch EM": batched[-1][0], "full EM": full[-1][0]},
        {
            "iterations of full EM": len(full) - 1,
            "held-out log ratio, mini-batch": ours,
            "held-out log ratio, full": best,
            "shortfall in percent": 100 * (1 - ours / best),
            "seconds to within 1%, mini-batch": until(batched, CLOSE * best),
            "seconds to within 1%, full": until(full, CLOSE * best),
        },
    )
