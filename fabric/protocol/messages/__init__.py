"""Anthropic's Messages API."""

from collections.abc import Iterable, Iterator

from fabric.protocol.base import TypedApiFormat
from fabric.protocol.chat import parse_error
from fabric.protocol.json import Json
from fabric.protocol.messages.request import to_chat
from fabric.protocol.messages.stream import MessagesStream
from fabric.protocol.stream import parse_arguments
from fabric.protocol.translation import EventStream, Translation, encode_event


class MessagesTranslation(Translation):
    def chat_request(self, request: Json) -> Json:
        return to_chat(request)

    def reply(self, request: Json, chat_reply: Json) -> Json:
        stream = self.stream(request)
        return _fold(event for event, _ in stream.translate(chat_reply) + stream.finish())

    def error(self, status: int, chat_error: bytes) -> Json:
        return _error_body(parse_error(status, chat_error))

    def stream(self, request: Json) -> EventStream:
        return MessagesStream(request)


class MessagesApi(TypedApiFormat):
    translation: Translation | None = MessagesTranslation()

    def _fold(self, events: Iterator[Json]) -> Json:
        return _fold(events)

    def error_body(self, error: Json) -> Json:
        return _error_body(error)

    def error_event(self, error: Json, last: bytes = b"") -> bytes:
        return encode_event(_error_body(error))


class CountTokensApi(MessagesApi):
    """Has the errors of Messages. It generates nothing, so chat cannot stand in for it."""

    translation = None


def _error_body(error: Json) -> Json:
    return {"type": "error", "error": error}


def _fold(events: Iterable[Json]) -> Json:
    message: Json = {}
    blocks: dict[int, Json] = {}
    deltas: dict[tuple[int, str], list[str]] = {}
    for event in events:
        if event["type"] == "message_start":
            message = event["message"]
        elif event["type"] == "content_block_start":
            blocks[event["index"]] = event["content_block"]
        elif event["type"] == "content_block_delta":
            for name, value in event["delta"].items():
                if name != "type" and isinstance(value, str):
                    deltas.setdefault((event["index"], name), []).append(value)
        elif event["type"] == "message_delta":
            message |= event["delta"] | {"usage": message.get("usage", {}) | event.get("usage", {})}
    for (index, name), values in deltas.items():
        text = "".join(values)
        blocks[index] |= {"input": parse_arguments(text)} if name == "partial_json" else {name: text}
    return message | {"content": list(blocks.values())}
