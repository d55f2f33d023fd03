"""`map`: many prompts through a window, with their results in order."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable, Mapping, Sized
from functools import partial
from typing import Any, TypeAlias

from msgspec.structs import replace

from fabric.core.feed import Feed
from fabric.core.spec import HOUR
from fabric.errors import BusUnavailable, FabricError, InvalidRequest
from fabric.jobs import JobOptions, Request
from fabric.protocol import routes
from fabric.sdk.bodies import Prompt
from fabric.sdk.progress import ProgressBar, interactive
from fabric.sdk.results import Result
from fabric.sdk.sessions import SessionPerLoop
from fabric.sdk.streams import AsyncStream
from fabric.sdk.window import Window, patiently

Mapped: TypeAlias = Result | FabricError

BACKLOG_WINDOWS = 16
"""Results are given in order, so they pile up behind a slow prompt. This many windows of them may."""


class AsyncMap:
    """The results of `AsyncClient.map`. Iterate over it, or await it for a list.

    The code that iterates over the prompts calls `_put` for each, and then `_take` for the results that
    remain. The blocking client does that in its user's thread, to which a database cursor may be tied.
    """

    def __init__(
        self,
        sessions: SessionPerLoop,
        prompts: Iterable[Prompt] | AsyncIterable[Prompt],
        template: partial[Request],
        options: JobOptions,
        *,
        window: int | None,
        progress: bool | None,
    ) -> None:
        _check(prompts)
        self._sessions = sessions
        self._prompts = prompts
        self._template = template
        self._model = template("").model  # an argument that is bad for every prompt raises here, once
        # The window queues jobs on purpose, so a long wait for a slot is no sign of trouble.
        queue_timeout = options.queue_timeout or options.timeout or HOUR
        self._options = replace(options, queue_timeout=queue_timeout)
        self._models: list[str] = []
        self._window = Window(lambda: sessions.current.fleet(), self._models, options.requires, window)
        self._results: deque[asyncio.Task[Mapped]] = deque()
        self._count = 0
        self._redis_down = False
        self._show = interactive() if progress is None else progress
        self._progress: ProgressBar | None = None

    async def __aiter__(self) -> AsyncGenerator[Mapped, None]:
        try:
            try:
                async for prompt in _each(self._prompts):
                    for result in await self._put(prompt):
                        yield result
            except Exception:  # the prompts' iterator failed: first deliver the jobs already started
                while self._results:
                    yield await self._take()
                raise
            while self._results:
                yield await self._take()
        finally:
            self._close()

    def __await__(self) -> Generator[Any, None, list[Mapped]]:
        async def collect() -> list[Mapped]:
            async with contextlib.aclosing(self.__aiter__()) as results:
                return [result async for result in results]

        return collect().__await__()

    async def _put(self, prompt: Prompt) -> list[Mapped]:
        """Starts a prompt and waits for room for the next. Returns the results that are due."""
        if not self._models:
            self._models.append(await self._sessions.current.resolve(self._model, routes.CHAT))
            if self._show:
                self._progress = ProgressBar(len(self._prompts) if isinstance(self._prompts, Sized) else None)
        self._results.append(self._window.start(self._run(prompt, self._count)))
        self._count += 1
        await self._window.room()
        due = []
        while self._results and (
            self._results[0].done() or len(self._results) >= BACKLOG_WINDOWS * self._window.size
        ):
            due.append(await self._take())
        return due

    async def _take(self) -> Mapped:
        return await self._results.popleft()

    def _close(self) -> None:
        self._window.close()
        self._results.clear()
        if self._progress:
            self._progress.close()

    async def _run(self, prompt: Prompt, number: int) -> Mapped:
        options = self._options
        result: Mapped
        try:
            if key := options.idempotency_key:
                options = replace(options, idempotency_key=f"{key}:{number}")
            request = self._template(prompt, model=self._models[0])
            result = await AsyncStream(partial(self._send, request, options)).result()
        except FabricError as error:
            result = error
        if self._progress:
            self._progress.advance(failed=isinstance(result, FabricError))
        return result

    async def _send(self, request: Request, options: JobOptions) -> Feed:
        """An outage is waited for once. If each window waited again, a long list would take days to fail."""
        at_most = 0 if self._redis_down else options.timeout or HOUR
        try:
            feed = await patiently(partial(self._sessions.call, request, options), at_most)
        except BusUnavailable:
            self._redis_down = True
            raise
        self._redis_down = False
        return feed


def _check(prompts: object) -> None:
    """Refuses what can be iterated over, but would give characters, keys or columns."""
    kind = type(prompts)
    # Asked of the type, since a pandas Series has an attribute for each label of its index.
    if hasattr(kind, "columns") or hasattr(kind, "column_names"):
        raise InvalidRequest(
            f"map() needs prompts, not a whole {kind.__name__}. Give it one column as a list of strings, "
            "or save the table as CSV or Parquet for `fabric batch`"
        )
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable | AsyncIterable):
        raise InvalidRequest(f"map() needs an iterable of prompts, not a {kind.__name__}")


async def _each(prompts: Iterable[Prompt] | AsyncIterable[Prompt]) -> AsyncGenerator[Prompt, None]:
    if isinstance(prompts, AsyncIterable):
        async for prompt in prompts:
            yield prompt
    else:
        for prompt in prompts:
            yield prompt
