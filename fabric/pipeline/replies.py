"""Turns the reply of a model or an HTTP service into a step's parts and output."""

from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable

from fabric.errors import EngineError, StreamInterrupted
from fabric.pipeline.results import Data
from fabric.protocol import sse
from fabric.protocol.chat import ChatAccumulator, ChatDelta
from fabric.sdk.results import Chunk, Result, decode

Emit = Callable[[Data], Awaitable[None]]

MAX_REPLY = 256 * 2**20  # as for a job's output


async def emit_text(delta: Chunk | Result | ChatDelta, emit: Emit) -> None:
    if delta.reasoning:
        await emit({"text": delta.text, "reasoning": delta.reasoning})
    elif delta.text:
        await emit({"text": delta.text})


def final_fields(answer: Result | ChatAccumulator) -> Data:
    """The fields of a model's output that are not streamed. The empty `text` is a default."""
    calls = {"tool_calls": answer.tool_calls} if answer.tool_calls else {}
    return {"text": "", "finish_reason": answer.finish_reason, **calls}


def as_output(reply: object) -> Data:
    """A JSON object as it is, and anything else, such as a list or audio, under `content`."""
    return reply if isinstance(reply, dict) else {"content": reply}


async def read(chunks: AsyncIterable[bytes], content_type: Callable[[], str | None], emit: Emit) -> Data:
    """Reads a unary reply, or emits each SSE event. `content_type` is known after the first chunk."""
    body = bytearray()
    splitter, answer = sse.Splitter(), ChatAccumulator()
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
            elif "choices" in event and (delta := answer.add(payload)):
                unfinished = answer.finish_reason is None
                await emit_text(delta, emit)
            else:
                await emit(event)
    if unfinished or splitter.rest.strip():
        raise StreamInterrupted("The stream broke off before its end", text=answer.text)
    if sse.is_stream(content_type() or ""):
        return final_fields(answer) if answer.finish_reason else {}
    return as_output(decode(bytes(body), content_type() or ""))


async def _limited(chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    size = 0
    async for chunk in chunks:
        if (size := size + len(chunk)) > MAX_REPLY:
            raise EngineError(f"The reply is over the limit of {MAX_REPLY // 2**20} MiB")
        yield chunk
