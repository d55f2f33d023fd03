"""The blocking SDK: each method hands its work to the async one, whose signature and docstring it takes."""

import functools
import os
import threading
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Generator, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar

from fabric.core.session import MAX_BODY
from fabric.errors import InvalidRequest
from fabric.jobs import JobStatus
from fabric.sdk.asynchronous import AsyncClient, AsyncJob
from fabric.sdk.closing import ClosingIterator
from fabric.sdk.mapping import AsyncMap, Mapped
from fabric.sdk.portal import CLOSED, Portal
from fabric.sdk.results import Chunk, Result
from fabric.sdk.streams import AsyncBaseStream, AsyncStream

if TYPE_CHECKING:
    from redis.asyncio import Redis

P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")

_starting = threading.Lock()


def _reset_lock() -> None:
    global _starting  # a thread that the forked child does not have may have held the lock
    _starting = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_lock)


class BaseStream(ClosingIterator[T]):
    """A blocking view of an AsyncBaseStream. Its job is already sent.

    An interrupt closes it there and then. Waiting for it to be collected would not do, since a notebook
    keeps the last traceback, and with it the stream.
    """

    def __init__(self, client: "Client", source: AsyncBaseStream[T]) -> None:
        self._client = client  # a client that nothing refers to is closed
        self._portal = client.portal
        self._source = source
        self._ready: deque[T] = deque()
        try:
            self.job_id: str = self._portal.call(source._open).job_id
            self._batches = self._portal.iterate(source._batches())
        except BaseException:
            self._portal.soon(source.close)
            raise

    @property
    def content_type(self) -> str | None:
        """The reply's type. None until its first output."""
        return self._source.content_type

    def close(self) -> None:
        """Stops reading, from any thread. An attached job that has not ended is cancelled."""
        self._batches.close()
        self._portal.soon(self._source.close)
        self._ready = deque()

    def __next__(self) -> T:
        try:
            ready = self._ready = self._ready or next(self._batches, self._ready)
            if ready:
                return ready.popleft()
        except BaseException:
            self.close()
            raise
        raise StopIteration


class ByteStream(BaseStream[bytes]):
    """A reply's bytes as they come, unchanged. Events are never cut; other replies may be, anywhere."""


class Stream(BaseStream[Chunk]):
    """An answer's chunks, each once and in order.

    Leaving closes the stream: at the end of its `with` block, or with no block when the loop over it
    ends or nothing refers to it.
    """

    _source: AsyncStream

    def result(self) -> Result:
        """The whole answer. Waits for it, and skips the chunks that have not been read."""
        try:
            self._ready = deque()
            for _ in self._batches:
                pass
            return self._portal.call(self._source.result)
        except BaseException:
            self.close()
            raise


class Job:
    """A job by its id. Nothing but `cancel` cancels it, and any number of readers may follow it."""

    def __init__(self, client: "Client", id: str) -> None:
        self._client = client
        self.id = id

    def __repr__(self) -> str:
        return f"Job({self.id!r})"

    def stream(self, after: str | None = None) -> Stream:
        """Its chunks, from the start or after a chunk's `cursor`. A job that is not streamed has one."""
        return Stream(self._client, self._job.stream(after))

    def result(self, timeout: float | None = None) -> Result:
        """Waits for the whole answer. After `timeout` seconds it raises JobTimeout, and the job goes on."""
        return self._client.portal.call(self._job.result, timeout)

    def status(self) -> JobStatus:
        """Where it stands. `state` is queued, running, done, failed or cancelled."""
        return self._client.portal.call(self._job.status)

    def cancel(self, reason: str | None = None) -> JobStatus:
        """Ends it and frees its slot; readers get JobCancelled with the reason. No effect once it ended."""
        return self._client.portal.call(self._job.cancel, reason)

    @property
    def _job(self) -> AsyncJob:
        return self._client.portal.client.job(self.id)


def _facade(
    method: Callable[Concatenate[AsyncClient, P], T], finish: Callable[["Client", Callable[[], T]], U]
) -> Callable[Concatenate["Client", P], U]:
    """A blocking method with the async one's parameters. `finish` gets the call, ready to be made."""

    @functools.wraps(method, assigned=("__name__", "__doc__"))
    def blocking(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> U:
        return finish(self, lambda: method(self.portal.client, *args, **kwargs))

    return blocking


def _wait(client: "Client", call: Callable[[], Awaitable[T]]) -> T:
    return client.portal.call(call)


class Client:
    """The fabric, for blocking code. It is safe across threads, after `fork` and in a running event loop.

    Each call that makes a job takes the job options as keywords: priority, requires, timeout,
    queue_timeout, max_attempts, tenant, session, preemptible, hold, keep, linger, idempotency_key and
    replicas. Any other keyword, and all of `extra_body`, goes into the request's body as it is.
    """

    def __init__(
        self,
        url: "str | Sequence[str] | Redis | None" = None,
        *,
        api_key: str | None = None,
        redis: "str | Redis | None" = None,
        name: str | None = None,
        max_body: int = MAX_BODY,
        **defaults: Any,
    ) -> None:
        """
        Args:
            url: A gateway's, a list of several gateways', or Redis's. By default FABRIC_URL, or else
                FABRIC_REDIS_URL, or else redis://127.0.0.1:6379.
            api_key: For a gateway. By default FABRIC_API_KEY.
            redis: Your own `redis.asyncio` client, which is left open. It can also stand for the URL.
            name: What Redis's CLIENT LIST calls this client.
            max_body: The most bytes that a request may have. By default 32 MiB.
            defaults: Job options for the calls that do not give their own.
        """
        self._make = functools.partial(
            AsyncClient, url, api_key=api_key, redis=redis, name=name, max_body=max_body, **defaults
        )
        self._make()  # a bad argument is reported here, though nothing starts before the first call
        self._portal: Portal | None = None
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancels its attached jobs and disconnects. Submitted jobs go on."""
        with _starting:
            self._closed = True
        if self._portal:
            self._portal.close()

    @property
    def portal(self) -> Portal:
        """This process's thread and async client. For the fabric's own blocking facades."""
        with _starting:
            if self._closed:
                raise InvalidRequest(CLOSED)
            if self._portal is None or self._portal.inherited:
                self._portal = Portal(self._make())
                weakref.finalize(self, self._portal.stop)
            return self._portal

    generate = _facade(AsyncClient.generate, _wait)
    embed = _facade(AsyncClient.embed, _wait)
    request = _facade(AsyncClient.request, _wait)
    available = _facade(AsyncClient.available, _wait)
    workers = _facade(AsyncClient.workers, _wait)
    stream = _facade(AsyncClient.stream, lambda self, call: Stream(self, call()))
    request_stream = _facade(AsyncClient.request_stream, lambda self, call: ByteStream(self, call()))
    submit = _facade(AsyncClient.submit, lambda self, call: Job(self, _wait(self, call).id))
    job = _facade(AsyncClient.job, lambda self, call: Job(self, call().id))
    map = _facade(AsyncClient.map, lambda self, call: _blocking_map(self, call()))


def _blocking_map(client: Client, run: AsyncMap) -> Generator[Mapped, None, None]:
    """Iterates over the prompts in the calling thread, and runs their jobs on the portal's loop."""
    portal = client.portal
    if not isinstance(run._prompts, Iterable):
        raise InvalidRequest("Prompts from an async iterable need AsyncClient.map()")
    try:
        try:
            for prompt in run._prompts:
                yield from portal.call(run._put, prompt)
        except Exception:  # the prompts' iterator failed: first deliver the jobs already started
            while run._results:
                yield portal.call(run._take)
            raise
        while run._results:
            yield portal.call(run._take)
    finally:
        if run._progress:  # here, so that the bar has ended before the user prints again
            run._progress.close()
        portal.soon(run._close)
