"""The result of a finished job as one JSON value. A stream is folded into its unstreamed shape."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

import msgspec

from fabric.core.feed import Feed
from fabric.protocol import routes, sse
from fabric.protocol.answer import Answer, loads


async def collect(feed: Feed) -> dict[str, object]:
    """`result` is None for a reply that JSON cannot hold, such as audio."""
    piece = await feed.read()
    content_type = feed.head.content_type if feed.head else ""
    result = None
    # Events and bodies are an engine's, so they may have any shape.
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        if piece and sse.is_stream(content_type):
            result = await _FOLDS.get(feed.route, _last)(_events(piece.data, feed))
        elif piece and "json" in content_type:
            result = loads(b"".join([data async for data in _output(piece.data, feed)]))
        elif piece and content_type.startswith("text/"):
            result = b"".join([data async for data in _output(piece.data, feed)]).decode(errors="replace")
        result = msgspec.Raw(msgspec.json.encode(result))
        return {"content_type": content_type, "result": result}
    return {"content_type": content_type, "result": None}


Events = AsyncIterator[tuple[bytes, dict[str, Any]]]


async def _output(first: bytes, feed: Feed) -> AsyncIterator[bytes]:
    yield first
    while piece := await feed.read():
        yield piece.data


async def _events(first: bytes, feed: Feed) -> Events:
    async for data in _output(first, feed):
        for _, event in sse.split(data):
            if (payload := sse.payload(event)) and payload != sse.DONE:
                yield payload, loads(payload)


async def _choices(events: Events) -> tuple[dict[str, Any], list[Answer]]:
    """The fields beside the choices, and each choice."""
    fields: dict[str, Any] = {}
    answers: dict[int, Answer] = {}
    async for payload, chunk in events:
        fields |= {name: value for name, value in chunk.items() if value is not None}
        for index in {choice.get("index") or 0 for choice in chunk.get("choices") or ()}:
            answers.setdefault(index, Answer(index)).add(payload)
    return fields, [answers[index] for index in sorted(answers)]


async def _chat(events: Events) -> object:
    def choice(answer: Answer) -> dict[str, object]:
        more = {"reasoning_content": answer.reasoning, "tool_calls": answer.tool_calls}
        message = {"role": "assistant", "content": answer.text} | {k: v for k, v in more.items() if v}
        return {"index": answer.index, "message": message, "finish_reason": answer.finish_reason}

    fields, answers = await _choices(events)
    return fields | {"object": "chat.completion", "choices": [choice(answer) for answer in answers]}


async def _completion(events: Events) -> object:
    fields, answers = await _choices(events)
    choices = [{"index": a.index, "text": a.text, "finish_reason": a.finish_reason} for a in answers]
    return fields | {"choices": choices}


async def _message(events: Events) -> object:
    message: dict[str, Any] = {}
    blocks: dict[int, dict[str, Any]] = {}
    pieces: dict[tuple[int, str], list[str]] = {}
    async for _, event in events:
        if event["type"] == "message_start":
            message = event["message"]
        elif event["type"] == "content_block_start":
            blocks[event["index"]] = event["content_block"]
        elif event["type"] == "content_block_delta":
            for name, value in event["delta"].items():
                if name != "type" and isinstance(value, str):
                    pieces.setdefault((event["index"], name), []).append(value)
        elif event["type"] == "message_delta":
            message |= event["delta"] | {"usage": message.get("usage", {}) | event.get("usage", {})}
    for (index, name), values in pieces.items():
        text = "".join(values)
        blocks[index] |= {"input": loads(text.encode() or b"{}")} if name == "partial_json" else {name: text}
    return message | {"content": list(blocks.values())}


async def _last(events: Events) -> object:
    """The other dialects end with an event that holds the whole answer."""
    last: dict[str, Any] = {}
    async for _, event in events:
        last = event
    return last.get("response", last)


_FOLDS = {routes.CHAT: _chat, routes.COMPLETIONS: _completion, routes.MESSAGES: _message}
