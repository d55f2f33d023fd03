"""Sinks that turn a chat reply into a Responses or a Messages reply."""

from fabric.jobs import Head, Needs, Resume
from fabric.protocol import sse
from fabric.protocol.json import Json, dumps, loads_object
from fabric.protocol.translation import Translation
from fabric.worker.engine.call import LocalSink
from fabric.worker.engine.output import OutputBuffer
from fabric.worker.engine.typed_stream import TypedWriter


class TranslatingSink(LocalSink):
    """For a stream. Whoever runs the chat request calls `writer.finish_translation` once that is done."""

    def __init__(self, writer: TypedWriter) -> None:
        self._writer = writer

    def write(
        self, data: bytes, resume: Resume, tokens: int, needs: Needs = (), token_ids: bytes = b""
    ) -> None:
        for payload in sse.payloads(data):
            if chunk := loads_object(payload):
                self._writer.add_translated(self._writer.stream.translate(chunk))


class UnaryTranslatingSink(LocalSink):
    """For a unary reply, which comes in one write."""

    def __init__(self, output: OutputBuffer, translation: Translation, request: Json) -> None:
        self._output, self._translation, self._request = output, translation, request

    def write(
        self, data: bytes, resume: Resume, tokens: int, needs: Needs = (), token_ids: bytes = b""
    ) -> None:
        self._output.head = Head(200, "application/json")
        self._output.close(dumps(self._translation.reply(self._request, loads_object(data))), tokens=tokens)
