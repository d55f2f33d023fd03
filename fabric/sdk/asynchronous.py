"""The async client. The blocking one in `blocking.py` hands its work to this."""

import asyncio
import contextlib
from collections.abc import AsyncIterable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from fabric.core.session import MAX_BODY, Session
from fabric.errors import BusUnavailable, InvalidRequest, JobTimeout
from fabric.fleet import WorkerStatus
from fabric.jobs import JobStatus
from fabric.sdk import bodies
from fabric.sdk.bodies import Prompt
from fabric.sdk.mapping import AsyncMap
from fabric.sdk.results import Embeddings, Result, decode
from fabric.sdk.sessions import SessionPerLoop, session_factory
from fabric.sdk.streams import AsyncByteStream, AsyncStream

if TYPE_CHECKING:
    from redis.asyncio import Redis

STATUS_SECONDS = 1
"""How long a `result` that has timed out waits for the job's status, to say why."""


class AsyncJob:
    """A job by its id. Nothing but `cancel` cancels it, and any number of readers may follow it."""

    def __init__(self, callers: SessionPerLoop, id: str) -> None:
        self._sessions = callers  # the parameter keeps its released name
        self.id = id

    def __repr__(self) -> str:
        return f"AsyncJob({self.id!r})"

    def stream(self, after: str | None = None) -> AsyncStream:
        """Its chunks, from the start or after a chunk's `cursor`. A job that is not streamed has one."""
        if not isinstance(after, str | None):
            raise InvalidRequest(
                f"after must be a chunk's cursor, not {type(after).__name__}", job_id=self.id
            )
        follow = partial(self._sessions.follow, self.id, after)
        return AsyncStream(follow, reread=self.result, partial=after is not None)

    async def result(self, timeout: float | None = None) -> Result:
        """Waits for the whole answer. After `timeout` seconds it raises JobTimeout, and the job goes on."""
        if not (timeout is None or (isinstance(timeout, int | float) and timeout >= 0)):
            raise InvalidRequest(f"timeout must be 0 or more seconds, not {timeout!r:.60}", job_id=self.id)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                return await self.stream().result()
        where = "the fabric does not answer"
        with contextlib.suppress(TimeoutError, BusUnavailable):
            async with asyncio.timeout(STATUS_SECONDS):
                status = await self.status()
                where = f"the job is {status.state}"
                if status.waiting_for:
                    where += f", waiting for {status.waiting_for}"
                if status.state not in ("queued", "running"):  # so that timeout=0 is a poll
                    return await self.result()
        raise JobTimeout(f"No result within {timeout:g} s: {where}. Ask again, or cancel it", job_id=self.id)

    async def status(self) -> JobStatus:
        """Where it stands. `state` is queued, running, done, failed or cancelled."""
        return await self._sessions.current.status(self.id)

    async def cancel(self, reason: str | None = None) -> JobStatus:
        """Ends it and frees its slot; readers get JobCancelled with the reason. No effect once it ended."""
        if not (isinstance(reason, str | None) and bodies.encode(reason)):
            raise InvalidRequest(f"reason must be a string, not {type(reason).__name__}", job_id=self.id)
        return await self._sessions.current.cancel(self.id, reason or "")


class AsyncClient:
    """The fabric, for asyncio code. It connects on first use, once for each event loop.

    Each call that makes a job takes the job options as keywords: priority, requires, timeout,
    queue_timeout, max_attempts, tenant, session, preemptible, hold, keep, linger, idempotency_key and
    replicas. Any other keyword, and all of `extra_body`, goes into the request's body as it is.
    """

    def __init__(
        self,
        url: "str | Sequence[str] | Redis | Session | None" = None,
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
        if type(max_body) is not int or max_body < 1:
            raise InvalidRequest(f"max_body must be a number of bytes, not {max_body!r:.60}")
        bodies.job_options(defaults)
        self._defaults = defaults
        self._borrowed = isinstance(url or redis, Session)
        self._sessions = SessionPerLoop(session_factory(url, redis, api_key, name, max_body))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Cancels its attached jobs and disconnects. Submitted jobs go on."""
        if not self._borrowed:
            await self._sessions.aclose()

    close = aclose

    async def generate(
        self,
        /,
        prompt: Prompt | None = None,
        *,
        model: str | None = None,
        system: str | None = None,
        json: bool | Mapping[str, Any] = False,
        **keywords: Any,
    ) -> Result:
        """The whole answer to a prompt. Interrupting the call cancels its job.

        Args:
            prompt: A string, or a list of chat messages, which may also be given as `messages=`.
            model: May be left out when the fabric serves exactly one.
            system: A system message, put first.
            json: True for an answer in JSON, or the JSON schema that it must fit.
            keywords: Job options, such as `priority` and `timeout`. Any other, such as `max_tokens`,
                and all of `extra_body`, goes into the request's body.
        """
        options, fields = bodies.split(keywords, self._defaults)
        request = bodies.chat(prompt, model, fields, streamed=False, system=system, json=json)
        return await AsyncStream(partial(self._sessions.call, request, options)).result()

    def stream(
        self,
        /,
        prompt: Prompt | None = None,
        *,
        model: str | None = None,
        system: str | None = None,
        json: bool | Mapping[str, Any] = False,
        **keywords: Any,
    ) -> AsyncStream:
        """The answer as it is written. Leaving early cancels the job. Arguments are as for `generate`."""
        options, fields = bodies.split(keywords, self._defaults)
        request = bodies.chat(prompt, model, fields, streamed=True, system=system, json=json)
        return AsyncStream(partial(self._sessions.call, request, options))

    async def submit(
        self,
        /,
        prompt: Prompt | None = None,
        *,
        model: str | None = None,
        system: str | None = None,
        json: bool | Mapping[str, Any] = False,
        **keywords: Any,
    ) -> AsyncJob:
        """Queues a job that runs with no reader and outlives this process. Arguments: see `generate`."""
        options, fields = bodies.split(keywords, self._defaults)
        request = bodies.chat(prompt, model, fields, streamed=True, system=system, json=json)
        return self.job(await self._sessions.current.submit(request, options))

    def job(self, id: str) -> AsyncJob:
        """The job with this id, whoever submitted it. Using one that does not exist raises JobNotFound."""
        return AsyncJob(self._sessions, str(id))

    async def embed(
        self, /, texts: str | Iterable[str], *, model: str | None = None, **keywords: Any
    ) -> Embeddings:
        """A vector for each text, from one job. Keywords are as for `generate`."""
        options, fields = bodies.split(keywords, self._defaults)
        request = bodies.embeddings(texts, model, fields)
        return Embeddings.of(await AsyncStream(partial(self._sessions.call, request, options)).result())

    def map(
        self,
        /,
        prompts: Iterable[Prompt] | AsyncIterable[Prompt],
        *,
        model: str | None = None,
        system: str | None = None,
        json: bool | Mapping[str, Any] = False,
        window: int | None = None,
        progress: bool | None = None,
        **keywords: Any,
    ) -> AsyncMap:
        """`generate` for each prompt, many at once, with the results in order.

        A prompt that fails has its FabricError in its place. Prompts are drawn only as there is room,
        so there may be no end to them. Leaving early cancels the jobs in flight.

        Args:
            window: How many jobs are in flight. By default twice the slots that can run them.
            progress: Whether to show a bar on stderr. By default, on a terminal and in a notebook.
        """
        options, fields = bodies.split(keywords, self._defaults)
        template = partial(bodies.chat, model=model, fields=fields, streamed=False, system=system, json=json)
        return AsyncMap(self._sessions, prompts, template, options, window=window, progress=progress)

    async def request(
        self,
        /,
        route: str,
        body: Any,
        *,
        model: str | None = None,
        content_type: str | None = None,
        **keywords: Any,
    ) -> Any:
        """POSTs to any route that the model's workers allow. Returns a JSON reply's value, or else bytes.

        Args:
            route: A path, such as /v1/rerank.
            body: Bytes are sent as they are, and anything else as JSON.
            model: The pool to send it to. By default the body's "model", or the only one served.
            content_type: The type of a body of bytes.
            keywords: As for `generate`.
        """
        options, fields = bodies.split(keywords, self._defaults)
        request = bodies.service(route, body, model, fields, streamed=False, content_type=content_type)
        async with AsyncByteStream(partial(self._sessions.call, request, options)) as reply:
            return decode(b"".join([data async for data in reply]), reply.content_type or "")

    def request_stream(
        self,
        /,
        route: str,
        body: Any,
        *,
        model: str | None = None,
        content_type: str | None = None,
        **keywords: Any,
    ) -> AsyncByteStream:
        """As `request`, but gives the reply's bytes as they come. Leaving early cancels the job."""
        options, fields = bodies.split(keywords, self._defaults)
        request = bodies.service(route, body, model, fields, streamed=True, content_type=content_type)
        return AsyncByteStream(partial(self._sessions.call, request, options))

    async def available(self, model: str | None = None, *, requires: Iterable[str] = ()) -> bool:
        """Whether a live, healthy worker has the model (or any) and the capabilities.

        False also when the fabric cannot be reached, so that it can choose a local fallback.
        """
        name, needs = bodies.model_name(model), bodies.job_options({"requires": requires}).requires
        try:
            fleet = await self._sessions.current.fleet()
        except BusUnavailable:
            return False
        if name:
            return bool(fleet.workers_for(name, needs))
        return any(worker.serves(own, needs) for worker in fleet.workers for own in worker.models)

    async def workers(self) -> list[WorkerStatus]:
        """The workers with a live heartbeat."""
        return list((await self._sessions.current.fleet()).workers)
