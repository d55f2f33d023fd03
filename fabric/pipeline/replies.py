"""Turns what a model or an HTTP service says into a step's parts and output."""

from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable

from fabric.errors import EngineError, StreamInterrupted
from fabric.pipeline.results import Data
from fabric.protocol import answer, sse
from fabric.sdk.results import Chunk, Result, decode

Emit = Callable[[Data], Awaitable[None]]

MAX_REPLY = 256 * 2**20  # as for a job's output


async def emit_words(said: Chunk | Result | answer.Step, emit: Emit) -> None:
    if said.reasoning:
        await emit({"text": said.text, "reasoning": said.reasoning})
    elif said.text:
        await emit({"text": said.text})


def ending(whole: Result | answer.Answer) -> Data:
    """What a model's output has besides its words. Its `text` is for the answer that had none."""
    calls = {"tool_calls": whole.tool_calls} if whole.tool_calls else {}
    return {"text": "", "finish_reason": whole.finish_reason, **calls}


def as_output(reply: object) -> Data:
    """A JSON object as it is, and anything else, such as a list or audio, under `content`."""
    return reply if isinstance(reply, dict) else {"content": reply}


async def read(chunks: AsyncIterable[bytes], content_type: Callable[[], str | None], emit: Emit) -> Data:
    """Reads a reply whose type is known by its first bytes. Events are emitted as they come."""
    body = bytearray()
    splitter, whole = sse.Splitter(), answer.Answer()
    unfinished = False
    async for chunk in _limited(chunks):
        if not sse.is_stream(content_type() or ""):
            body += chunk
            continue
        for payload in filter(None, map(sse.payload, splitter.feed(chunk))):
            event = decode(payload)
            if payload == sse.DONE:
                unfinished = False
            elif not isinstance(event, dict):
                await emit({"text": payload.decode(errors="replace")})
            elif event.get("error"):
                raise EngineError(f"The stream ended in an error: {event['error']!s:.500}", body=payload)
            elif "choices" in event and (said := whole.add(payload)):
                unfinished = whole.finish_reason is None
                await emit_words(said, emit)
            else:
                await emit(event)
    if unfinished or splitter.rest.strip():
        raise StreamInterrupted("The stream broke off before its end", text=whole.text)
    if sse.is_stream(content_type() or ""):
        return ending(whole) if whole.finish_reason else {}
    return as_output(decode(bytes(body), content_type() or ""))


async def _limited(chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    size = 0
    async for chunk in chunks:
        if (size := size + len(chunk)) > MAX_REPLY:
            raise EngineError(f"The reply is over the limit of {MAX_REPLY // 2**20} MiB")
        yield chunk
