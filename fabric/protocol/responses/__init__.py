"""OpenAI's Responses API."""

import re
from collections.abc import Iterator

from fabric.protocol.base import TypedApiFormat
from fabric.protocol.chat import parse_error
from fabric.protocol.json import Json, as_object
from fabric.protocol.responses.request import to_chat
from fabric.protocol.responses.stream import ResponsesStream
from fabric.protocol.translation import EventStream, Translation, encode_event

_SEQUENCE_NUMBER = re.compile(rb'"sequence_number": ?(\d{1,18})')


class ResponsesTranslation(Translation):
    def chat_request(self, request: Json) -> Json:
        return to_chat(request)

    def reply(self, request: Json, chat_reply: Json) -> Json:
        stream = self.stream(request)
        stream.translate(chat_reply)
        closing, _ = stream.finish()[-1]
        return as_object(closing["response"])

    def error(self, status: int, chat_error: bytes) -> Json:
        return {"error": parse_error(status, chat_error)}

    def stream(self, request: Json) -> EventStream:
        return ResponsesStream(request)


class ResponsesApi(TypedApiFormat):
    translation = ResponsesTranslation()

    def _fold(self, events: Iterator[Json]) -> Json:
        """The closing event holds the whole response."""
        response: Json = {}
        for event in events:
            response = event.get("response", response)
        return response

    def error_event(self, error: Json, last: bytes = b"") -> bytes:
        # The API puts the error's fields at the top level, but OpenAI's client raises only on `error`.
        number = max(map(int, _SEQUENCE_NUMBER.findall(last)), default=-1) + 1
        return encode_event(self.error_body(error) | error | {"type": "error", "sequence_number": number})
