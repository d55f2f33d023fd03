"""Runs one load after another, with a progress bar for each."""

import math
from collections.abc import AsyncIterator, Sequence
from time import perf_counter

from rich.console import Console
from rich.progress import BarColumn, Progress, TimeElapsedColumn

from fabric.bench.load import Load, Sample, prompt, run, sample
from fabric.bench.report import Report
from fabric.bench.targets import Target


async def sweep(target: Target, loads: Sequence[Load]) -> AsyncIterator[Report]:
    # A warm-up request, not counted. It connects, loads the model, and fails early on a wrong URL or model.
    if error := (await sample(target, prompt(loads[0].prompt_tokens), 1, timeout=loads[0].timeout)).error:
        raise error
    for number, load in enumerate(loads, 1):
        yield await _run_with_bar(target, load, f"Run {number} of {len(loads)}")


async def _run_with_bar(target: Target, load: Load, title: str) -> Report:
    counts = "{task.fields[ended]:,} requests, {task.fields[failed]:,} failed"
    bar = Progress(title, BarColumn(), counts, TimeElapsedColumn(), console=Console(stderr=True))
    task, began = bar.add_task(title, total=1, ended=0, failed=0), perf_counter()
    ended = failed = 0

    def advance(timing: Sample) -> None:
        nonlocal ended, failed
        ended, failed = ended + 1, failed + bool(timing.error)
        share = max(ended / (load.requests or math.inf), (timing.ended - began) / load.seconds)
        bar.update(task, completed=share, ended=ended, failed=failed)

    with bar:
        report = await run(target, load, advance)
        bar.update(task, completed=1)  # the last arrival may come before the time is up
    return report
