"""Makes a reply name its model as the caller did, where the engine knows it by another name."""

import re
from collections.abc import Callable

from fabric.jobs import Head, ModelIdentity, Needs, Resume
from fabric.protocol import sse
from fabric.protocol.body import edit
from fabric.protocol.json import dumps
from fabric.worker.engine.call import Sink

# In a string these quotes would be escaped. An event's first `model` is its own, or its response's.
_MODEL = re.compile(rb'"model": ?"(?:[^"\\]|\\.)*"')


class RenamingSink:
    """Stands before the real sink, for the routes whose replies are JSON or events of JSON."""

    def __init__(self, sink: Sink, name: str) -> None:
        self.trailer: Callable[[], bytes] = bytes
        self.model: ModelIdentity | None = None
        self.response_id = ""
        self._sink, self._name, self._field = sink, name, b'"model":' + dumps(name)
        self._streams_events = False
        sink.trailer = lambda: self._rename(self.trailer())

    def begin(self, head: Head) -> None:
        self._streams_events = sse.is_stream(head.content_type)
        self._sink.model, self._sink.response_id = self.model, self.response_id
        self._sink.begin(head)

    def write(
        self, data: bytes, resume: Resume, tokens: int, needs: Needs = (), token_ids: bytes = b""
    ) -> None:
        self._sink.write(self._rename(data), resume, tokens, needs, token_ids)

    def note_held(self) -> None:
        self._sink.note_held()

    def checkpoint(self, events: bytes, tokens: int, token_ids: bytes | None) -> None:
        self._sink.checkpoint(self._rename(events), tokens, token_ids)

    def _rename(self, data: bytes) -> bytes:
        if not self._streams_events:
            return edit(data, {"model": self._name}) if _MODEL.search(data) else data
        return b"".join([_MODEL.sub(lambda _: self._field, event, count=1) for _, event in sse.split(data)])
