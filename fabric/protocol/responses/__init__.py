"""OpenAI's Responses API."""

import re
from collections.abc import Iterator

from fabric.protocol.base import TypedApiFormat
from fabric.protocol.json import Json
from fabric.protocol.translation import encode_event

_SEQUENCE_NUMBER = re.compile(rb'"sequence_number": ?(\d{1,18})')


class ResponsesApi(TypedApiFormat):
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
