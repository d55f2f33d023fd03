"""Runs the requests that an output still lacks.

A line is a detached job whose idempotency key comes from the input, the output's path and the line's
number. So the job goes on when the command dies, and the next run's submit finds it again. It is deleted
from Redis as soon as its line is written.
"""

import contextlib
import hashlib
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from fabric.batch.output import BatchOutput
from fabric.batch.source import BatchInput, BatchLine
from fabric.core.session import Session
from fabric.errors import BusUnavailable, FabricError, InvalidRequest, JobNotFound, QueueFull, UnknownModel
from fabric.jobs import JobOptions
from fabric.sdk.progress import ProgressBar
from fabric.sdk.results import BaseResult
from fabric.sdk.streams import AsyncStream
from fabric.sdk.window import Window, patiently

Targets = dict[tuple[str | None, str], str | FabricError]


async def run(
    session: Session,
    source: BatchInput,
    path: Path,
    options: JobOptions,
    *,
    window: int | None,
    retry: bool,
    warn: Callable[[str], None],
) -> BatchOutput:
    """Returns the closed output, for its counts."""
    targets = await _resolve(session, source)
    models = {model for model in targets.values() if isinstance(model, str)}
    fleet = await session.fleet()
    for model in sorted(models):
        if not fleet.workers_for(model, options.requires):
            warn(f"No worker is ready for {' + '.join([model, *options.requires])}. Its lines wait for one.")
    with (
        BatchOutput(path, source, retry=retry) as output,
        contextlib.closing(ProgressBar(source.count, done=output.succeeded + output.failed)) as progress,
        contextlib.closing(Window(session.fleet, models, options.requires, window)) as jobs,
    ):
        batch = hashlib.sha256(source.digest.encode() + os.fsencode(output.path)).hexdigest()[:32]

        async def finish(line: BatchLine) -> None:
            keyed = replace(options, idempotency_key=f"batch:{batch}:{line.number}")
            result = await _answer(session, line, targets[line.request.model, line.request.route], keyed)
            output.write(line, result)
            progress.advance(failed=isinstance(result, FabricError))
            if result.job_id:
                with contextlib.suppress(BusUnavailable):  # it expires by itself
                    await session.forget(result.job_id)

        for line in source:
            if line not in output:
                await jobs.room()
                jobs.start(finish(line))
        await jobs.drain()
    return output


async def _resolve(session: Session, source: BatchInput) -> Targets:
    """Each model's full name, or why its lines fail. If all would fail, that is the command's error."""
    targets: Targets = {}
    errors = []
    for model, route in source.targets:
        try:
            targets[model, route] = await session.resolve(model, route)
        except (UnknownModel, InvalidRequest) as error:
            targets[model, route] = error
            errors.append(error)
    if len(errors) == len(targets):
        raise errors[0]
    return targets


async def _answer(
    session: Session, line: BatchLine, model: str | FabricError, options: JobOptions
) -> BaseResult | FabricError:
    """How the line ended. A lasting Redis outage or full queue is raised, and ends the whole run."""
    if isinstance(model, FabricError):
        return model

    async def ask() -> BaseResult:
        while True:
            job_id = await session.submit(replace(line.request, model=model), options)
            with contextlib.suppress(JobNotFound):  # Redis lost it
                return await AsyncStream(partial(session.follow, job_id)).result()

    try:
        return await patiently(ask)
    except (BusUnavailable, QueueFull):
        raise
    except FabricError as error:
        return error
