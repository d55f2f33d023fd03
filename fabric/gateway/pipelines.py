"""Serves a pipeline as a chat model."""

import contextlib
import copy
import logging
import os
import pkgutil
import secrets
import sys
import time
import traceback
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from functools import partial
from typing import Any

import msgspec

from fabric.core.feed import Feed, Piece
from fabric.core.session import Session
from fabric.core.spec import HOUR
from fabric.errors import BusUnavailable, FabricError, InvalidRequest
from fabric.gateway.errors import RequestTooLarge
from fabric.gateway.source import Source, SourceFactory
from fabric.jobs import Head, JobOptions, Quota, Request
from fabric.pipeline import Outputs, Pipeline, StepFailed
from fabric.pipeline.results import BLACK_LIST, Data
from fabric.protocol import routes, sse
from fabric.protocol.body import MAX_ITEMS, has_many_items
from fabric.sdk import bodies
from fabric.sdk.asynchronous import AsyncClient
from fabric.sdk.results import decode

log = logging.getLogger("fabric.gateway")


def load(specs: Sequence[str]) -> dict[str, SourceFactory]:
    """Imports each NAME=module:attribute."""
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    factories: dict[str, SourceFactory] = {}
    for spec in specs:
        name, _, target = spec.rpartition("=")
        if not (name and name.isprintable() and ":" in target):
            raise InvalidRequest(f"--pipeline takes NAME=module:attribute, not {spec!r}.")
        if name in factories:
            raise InvalidRequest(f"--pipeline has the name {name!r} twice.")
        try:
            found = pkgutil.resolve_name(target)
        except Exception as error:
            raise InvalidRequest(f"Cannot load {target}: {type(error).__name__}: {error}") from None
        if not isinstance(found, Pipeline):
            raise InvalidRequest(f"{target} is a {type(found).__name__}, not a fabric.Pipeline.")
        pipeline = copy.copy(found)
        pipeline.name = name
        factories[name] = partial(_open, pipeline)
    return factories


@contextlib.asynccontextmanager
async def _open(
    pipeline: Pipeline,
    session: Session,
    request: Request,
    options: JobOptions,
    *,
    quota: Quota | None,
) -> AsyncIterator[Source]:
    if has_many_items(request.body):
        raise RequestTooLarge(f"A pipeline's request may have at most {MAX_ITEMS:,} commas and brackets")
    body = decode(request.body)
    if request.route != routes.CHAT or not isinstance(body, dict):
        raise InvalidRequest(f"{pipeline.name} is a pipeline, which answers only {routes.CHAT}")
    if body.pop("n", None) not in (None, 1):
        raise InvalidRequest("A pipeline gives one choice, so n must be 1")
    messages = bodies.messages(body.pop("messages", None))
    stream_options = body.pop("stream_options", None)
    for field in "model", "stream":
        body.pop(field, None)

    # The body goes apart from the options, or its "tenant" or "priority" would overrule the key's.
    keywords = {**_job_options(options), "extra_body": body}
    keywords["client"] = AsyncClient(_QuotaSession(session, quota))
    inputs = {"messages": messages, "text": _last_user_text(messages)}
    completion = _ChatCompletion(pipeline, inputs, keywords)
    with_usage = isinstance(stream_options, dict) and bool(stream_options.get("include_usage"))
    output = completion.events(with_usage) if request.streamed else completion.unary()
    async with contextlib.aclosing(output):
        yield _PipelineSource(completion.id, pipeline.name, request.streamed, output)


def _job_options(options: JobOptions) -> Data:
    """The options that the request set. A step may choose the others, but never tenant or priority."""
    defaults = msgspec.structs.asdict(JobOptions())
    asked = {name: value for name in defaults if (value := getattr(options, name)) != defaults[name]}
    asked.pop("idempotency_key", None)  # some clients send one with every request
    return {"timeout": HOUR, **asked, "tenant": options.tenant, "priority": options.priority}


def _last_user_text(messages: list[Data]) -> str:
    """The words of the user's last message."""
    content = next((message["content"] for message in reversed(messages) if message["role"] == "user"), "")
    if isinstance(content, str):
        return content
    texts = (part.get("text") for part in content if isinstance(part, dict))
    return "\n".join(text for text in texts if isinstance(text, str))


class _QuotaSession(Session):
    """The one method of the gateway's session that steps use, with their jobs counted against the key."""

    def __init__(self, session: Session, quota: Quota | None) -> None:
        self._send = partial(session.call, quota=quota)

    async def call(self, request: Request, options: JobOptions, **_: Any) -> Feed:
        return await self._send(request, options)


class _ChatCompletion:
    """One run of a pipeline, as a Chat Completions reply."""

    def __init__(self, pipeline: Pipeline, inputs: Data, keywords: Data) -> None:
        self.id = f"chatcmpl-{secrets.token_hex(12)}"
        self._pipeline, self._inputs, self._keywords = pipeline, inputs, keywords
        self._created = int(time.time())
        self._role = {"role": "assistant"}

    async def unary(self) -> AsyncGenerator[bytes, None]:
        outputs = await self._pipeline.arun(self._inputs, **self._keywords)
        message: Data = {**self._role, "content": outputs.text or _json_fallback(outputs)}
        if reasoning := _gather(outputs, "reasoning", str):
            message["reasoning_content"] = "".join(reasoning)
        if calls := _gather(outputs, "tool_calls", dict):
            message["tool_calls"] = calls
        choice = {"index": 0, "message": message, "finish_reason": _finish_reason(outputs)}
        yield self._json("chat.completion", choices=[choice], usage=_usage(outputs))

    async def events(self, with_usage: bool) -> AsyncGenerator[bytes, None]:
        # Text from several final steps must not interleave. The first streams live, and the rest follow.
        live_step = None
        held: dict[str, list[str]] = {}
        async with self._pipeline.astream(self._inputs, **self._keywords) as parts:
            async for part in parts:
                if part.final and (reasoning := part.data.get("reasoning")) and isinstance(reasoning, str):
                    yield self._delta({"reasoning_content": reasoning})
                if part.text and (live_step := live_step or part.step) == part.step:
                    yield self._delta({"content": part.text})
                elif part.text:
                    held.setdefault(part.step, []).append(part.text)
            outputs = await parts.result()
        for texts in held.values():
            yield self._delta({"content": "\n\n" + "".join(texts)})
        if fallback := _json_fallback(outputs):
            yield self._delta({"content": fallback})
        if calls := _gather(outputs, "tool_calls", dict):
            yield self._delta({"tool_calls": [call | {"index": index} for index, call in enumerate(calls)]})
        yield self._delta({}, _finish_reason(outputs))
        if with_usage:
            yield sse.encode(self._json("chat.completion.chunk", choices=[], usage=_usage(outputs)))
        yield sse.encode(sse.DONE)

    def _delta(self, delta: Data, finish_reason: str | None = None) -> bytes:
        choice = {"index": 0, "delta": self._role | delta, "finish_reason": finish_reason}
        self._role = {}
        return sse.encode(self._json("chat.completion.chunk", choices=[choice]))

    def _json(self, kind: str, **fields: object) -> bytes:
        head = {"id": self.id, "object": kind, "created": self._created, "model": self._pipeline.name}
        return bodies.encode(head | fields)


def _json_fallback(outputs: Outputs) -> str:
    """The final outputs as JSON if none has any text, so that the answer is not silently empty."""
    final = outputs.final
    if any(isinstance(output.get("text"), str) or "tool_calls" in output for output in final.values()):
        return ""
    shown = {step: {k: v for k, v in output.items() if k != BLACK_LIST} for step, output in final.items()}
    return msgspec.json.encode(shown, enc_hook=str).decode() if any(shown.values()) else ""


def _gather(outputs: Outputs, key: str, kind: type) -> list[Any]:
    """A key's values in the final outputs. A step that ran once per sentence has a list of them."""
    values = [output.get(key) for output in outputs.final.values()]
    for _ in range(2):
        values = [item for value in values for item in (value if isinstance(value, list) else [value])]
    return [value for value in values if isinstance(value, kind)]


def _finish_reason(outputs: Outputs) -> str:
    return next((reason for reason in _gather(outputs, "finish_reason", str) if reason != "stop"), "stop")


def _usage(outputs: Outputs) -> Data:
    usage = outputs.usage
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.input_tokens + usage.output_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


class _PipelineSource:
    """A completion as a Source. It has no outcome: its jobs each have their own."""

    route = routes.CHAT
    head: Head | None = None
    outcome = None

    def __init__(self, job_id: str, model: str, streamed: bool, output: AsyncGenerator[bytes, None]) -> None:
        self.job_id, self.model, self.streamed = job_id, model, streamed
        self._output = output

    async def read(self, tap: Callable[[bytes], bool] | None = None) -> Piece | None:
        try:
            data = await anext(self._output, None)
        except StepFailed as error:
            if isinstance(error.__cause__, BusUnavailable):
                raise error.__cause__ from None  # so that its message is hidden from the client
            if isinstance(error.__cause__, FabricError):
                raise
            self._log(error)
            raise StepFailed(f"Step {error.step!r} failed. The gateway's log says where") from None
        self.head = self.head or Head(200, sse.CONTENT_TYPE if self.streamed else "application/json")
        return None if data is None else Piece("", 0, data)

    def _log(self, error: StepFailed) -> None:
        """Without the exception's message, which may hold a prompt or a secret."""
        cause = error.__cause__ or error
        frame = traceback.extract_tb(cause.__traceback__)[-1]
        fields = {"job": self.job_id, "step": error.step, "error": type(cause).__name__}
        log.error("step failed", extra={"fields": fields | {"at": f"{frame.filename}:{frame.lineno}"}})
