"""The back end that runs a batch on Redis, a window of jobs at a time.

A line is a detached job whose idempotency key comes from the input, the output's path and the line's
number. So the job goes on when the command dies, and the next run's submit finds it again. It is deleted
from Redis as soon as its line is written.
"""

import contextlib
import hashlib
import os
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from fabric.batch.output import BatchOutput
from fabric.batch.pending import pending_path
from fabric.batch.source import BatchInput, BatchLine
from fabric.core.session import Session
from fabric.errors import BusUnavailable, FabricError, InvalidRequest, JobNotFound, QueueFull, UnknownModel
from fabric.jobs import JobOptions
from fabric.protocol import routes
from fabric.protocol.batch import outcome
from fabric.sdk.progress import ProgressBar
from fabric.sdk.results import BaseResult
from fabric.sdk.streams import AsyncStream
from fabric.sdk.window import Window, patiently

Targets = dict[tuple[str | None, str], str | FabricError]


class RedisBackend:
    def __init__(
        self, session: Session, options: JobOptions, *, window: int | None, note: Callable[[str], None]
    ) -> None:
        self._session = session
        self._options = options
        self._window = window
        self._note = note
        self._targets: Targets = {}
        self._models: set[str] = set()

    async def check(self, source: BatchInput, path: Path) -> None:
        if (pending := pending_path(path)).exists():
            raise InvalidRequest(f"This batch was handed to a gateway, as {pending} shows. Give its --url")
        self._targets = await _resolve(self._session, source)
        self._models = {model for model in self._targets.values() if isinstance(model, str)}
        fleet, requires = await self._session.fleet(), self._options.requires
        for model in sorted(self._models):
            if not fleet.workers_for(model, requires):
                self._note(
                    f"No worker is ready for {' + '.join([model, *requires])}. Its lines wait for one."
                )

    async def answer(self, source: BatchInput, output: BatchOutput) -> None:
        session, tally = self._session, output.tally
        batch = hashlib.sha256(source.digest.encode() + os.fsencode(output.path)).hexdigest()[:32]

        async def finish(line: BatchLine) -> None:
            key = f"batch:{batch}:{line.number}"
            if source.responses_limit and line.request.route == routes.RESPONSES:
                key += f":{source.responses_limit}"
            model = self._targets[line.request.model, line.request.route]
            result = await _answer(session, line, model, replace(self._options, idempotency_key=key))
            output.write(line, outcome(result))
            progress.advance(failed=isinstance(result, FabricError))
            if result.job_id:
                with contextlib.suppress(BusUnavailable):  # it expires by itself
                    await session.forget(result.job_id)

        with (
            closing(ProgressBar(source.count, done=tally.succeeded + tally.failed)) as progress,
            closing(Window(session.fleet, self._models, self._options.requires, self._window)) as jobs,
        ):
            for line in source:
                if line.number not in output:
                    await jobs.room()
                    jobs.start(finish(line))
            await jobs.drain()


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
