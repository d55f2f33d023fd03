"""Anthropic's Messages API."""

from collections.abc import Iterator

from fabric.protocol.base import TypedApiFormat
from fabric.protocol.json import Json, loads
from fabric.protocol.translation import encode_event


class MessagesApi(TypedApiFormat):
    def _fold(self, events: Iterator[Json]) -> Json:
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
            blocks[index] |= (
                {"input": loads(text.encode() or b"{}")} if name == "partial_json" else {name: text}
            )
        return message | {"content": list(blocks.values())}

    def error_body(self, error: Json) -> Json:
        return {"type": "error", "error": error}

    def error_event(self, error: Json, last: bytes = b"") -> bytes:
        return encode_event(self.error_body(error))


class CountTokensApi(MessagesApi):
    """Has the errors of Messages. It generates nothing, so chat cannot stand in for it."""

    translation = None
