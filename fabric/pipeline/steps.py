"""The kinds of step. They are stateless, so runs can share them."""

import contextlib
import inspect
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Generator, Mapping
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import anyio.to_thread

from fabric import tracing
from fabric.errors import EngineError, InvalidRequest
from fabric.pipeline import replies
from fabric.pipeline.context import RunContext
from fabric.pipeline.results import Data
from fabric.sdk import bodies

_END = object()
_ERROR_BYTES = 65_536


class StepCall(NamedTuple):
    """One call of a step."""

    inputs: Data
    context: RunContext
    emit: replies.Emit
    """Streams one part of the output. It waits while the run's reader is behind (backpressure)."""
    live: bool
    """Whether a reader, a hook or a successor consumes the parts before the step ends."""


class Step(ABC):
    @abstractmethod
    async def answer(self, call: StepCall) -> Data:
        """Runs the step. Returns the fields of its output that it has not already emitted."""


class Function(Step):
    """A function from dict to dict, or a generator of dicts. A blocking one runs in a thread."""

    def __init__(self, function: Callable[[Data], Any]) -> None:
        self._function = function
        self._blocks = not (inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function))

    async def answer(self, call: StepCall) -> Data:
        result = (
            await _in_thread(self._function, call.inputs) if self._blocks else self._function(call.inputs)
        )
        if inspect.isawaitable(result):
            result = await result
        if inspect.isgenerator(result):
            result = _from_thread(result)
        if not inspect.isasyncgen(result):
            return as_data(result, "the function")
        async with contextlib.aclosing(result):
            async for part in result:
                await call.emit(as_data(part, "the generator"))
        return {}


class Model(Step):
    """A chat model on the fabric.

    It answers its input's `messages`, or else its `prompt`, or else its `text`. Its output has `text`
    and `finish_reason`, and `reasoning` and `tool_calls` if there are any.
    """

    def __init__(self, model: str | None = None, *, fixed: bool = False, **keywords: Any) -> None:
        """
        Args:
            model: May be left out when the fabric serves exactly one.
            fixed: Ignore the run's generation parameters, as a classifier or a query rewriter should.
            keywords: As for `fabric.generate`. Those given to the run take their place.
        """
        bodies.split(keywords, {})
        self._keywords = {"model": bodies.model_name(model), **keywords}
        self._fixed = fixed

    async def answer(self, call: StepCall) -> Data:
        inputs, context = call.inputs, call.context
        key = next((key for key in ("messages", "prompt", "text") if key in inputs), None)
        if key is None:
            raise ValueError(f"a model needs `messages`, `prompt` or `text`, and was given {list(inputs)}")
        params = {} if self._fixed else context.params
        keywords = self._keywords | params | context.options
        own = {k: v for k, v in (self._keywords.get("extra_body") or {}).items() if k not in params}
        keywords["extra_body"] = own | params.get("extra_body", {})
        if call.live:
            async with context.client.stream(inputs[key], **keywords) as chunks:
                async for chunk in chunks:
                    await replies.emit_text(chunk, call.emit)
                result = await chunks.result()
        else:  # a unary job can always be retried from its start
            result = await context.client.generate(inputs[key], **keywords)
            await replies.emit_text(result, call.emit)
        context.add_usage(result.usage)
        return replies.final_fields(result)


class Service(Step):
    """A route of a pool on the fabric. The input is the JSON body, and the reply the output.

    A reply that is no JSON object, such as audio, is the output's `content`. If the body has a true
    `stream`, the reply's events are passed on as they come.
    """

    def __init__(self, route: str, *, model: str | None = None, **keywords: Any) -> None:
        """
        Args:
            route: One that the pool's workers allow, such as /v1/rerank.
            model: The pool's name.
            keywords: As for `fabric.request`: job options, and fields to add to the body.
        """
        _, self._fields = bodies.split(keywords, {})
        bodies.service(route, {}, model, self._fields, streamed=False, content_type=None)
        self._route = route
        self._keywords = {"model": model, **keywords}

    async def answer(self, call: StepCall) -> Data:
        client, keywords = call.context.client, self._keywords | call.context.options
        if not (call.inputs | self._fields).get("stream"):
            return replies.as_output(await client.request(self._route, call.inputs, **keywords))
        async with client.request_stream(self._route, call.inputs, **keywords) as reply:
            return await replies.read(reply, lambda: reply.content_type, call.emit)


class Url(Step):
    """As `Service`, for a server outside the fabric: one POST, with no queue and no second attempt."""

    def __init__(self, url: str, *, token: str | None = None) -> None:
        """`token` is sent as a bearer token, to this URL alone: a redirect is not followed."""
        try:
            parts = urlsplit(url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except (AttributeError, ValueError):
            valid = False
        if not valid:
            raise InvalidRequest("A step's URL must be like http://host:port/path or https://host/path.")
        if not (token is None or (isinstance(token, str) and token and token.isprintable())):
            raise InvalidRequest("A bearer token must be text on one line, and not empty.")
        self._url = url
        self._address = parts.netloc.rpartition("@")[2] + parts.path  # a query may hold a key too
        self._headers = {"Content-Type": "application/json"}
        if token:
            self._headers["Authorization"] = f"Bearer {token}"

    async def answer(self, call: StepCall) -> Data:
        import aiohttp

        body = bodies.encode(call.inputs)
        headers = tracer.headers(self._headers) if (tracer := tracing.tracer()) else self._headers
        try:
            async with call.context.http.post(
                self._url, data=body, headers=headers, allow_redirects=False
            ) as reply:
                if reply.status < 300:
                    return await replies.read(reply.content.iter_any(), lambda: reply.content_type, call.emit)
                detail = await reply.content.read(_ERROR_BYTES)
        except aiohttp.ClientError as error:  # whose text may quote the whole URL
            why = getattr(error, "strerror", None) or type(error).__name__
            raise EngineError(f"No whole reply from {self._address}: {why}") from None
        raise EngineError(
            f"{self._address} answered {reply.status}: {detail[:500].decode(errors='replace').strip()}",
            status=reply.status if reply.status >= 400 else 502,
            body=detail,
            content_type=reply.content_type,
        )


def as_data(value: object, origin: str) -> Data:
    """Checks that a user's function gave a mapping, and copies it so that steps share no dict."""
    if not isinstance(value, Mapping):
        raise TypeError(f"{origin} must give a dict, not {type(value).__name__}")
    return dict(value)


async def _in_thread(function: Callable[..., Any], *args: Any) -> Any:
    # With a shared limit on threads, steps that wait for each other could deadlock.
    unlimited = anyio.CapacityLimiter(1)
    return await anyio.to_thread.run_sync(function, *args, abandon_on_cancel=True, limiter=unlimited)


async def _from_thread(parts: Generator[Any, Any, Any]) -> AsyncGenerator[Any, None]:
    while (part := await _in_thread(next, parts, _END)) is not _END:
        yield part
