"""Passes a job's output to the SDK as frames, from which it can go on through any gateway."""

import asyncio
import time

from aiohttp import web

from fabric.bus.schema.messages import READER_POLL
from fabric.core.feed import Feed
from fabric.errors import FabricError
from fabric.gateway.errors import error_response, public_message
from fabric.gateway.relay import HIGH_WATER, DirectResponse, Relay
from fabric.gateway.responses import content_type_header, model_header
from fabric.jobs import Head, JobResult
from fabric.sdk import wire
from fabric.sdk.refusals import Refusal

_HEAD = Head(200, wire.FRAMES)
_STALLED = wire.encode(wire.Stalled())
_STALLED_AFTER = 2.5 * READER_POLL


class FrameRelay(Relay):
    """The status line goes at once and heartbeats follow, so that silence means a gateway has frozen."""

    resumable = True
    stream: DirectResponse
    _began = False

    async def _send(self, watched: set[Relay]) -> web.StreamResponse:
        source = self.source
        opened = wire.Opened(source.job_id, source.model, source.route, source.streamed)
        self._start(_HEAD).write_nowait(wire.encode(opened))
        self._beat_later()
        try:
            while piece := await source.read(self._tap):
                self._output(piece.attempt, piece.data)
                await self._request.writer.drain()
        finally:
            self._heartbeat.cancel()
        # A pipeline has no outcome: each of its jobs had its own.
        outcome = source.outcome or JobResult("done", "", "", source.model, "", "pipeline", 1, 0, 0, 0, None)
        self.stream.end(self._head() + wire.encode(wire.Ended(outcome)))
        return self.stream

    def fail(self, error: FabricError) -> web.StreamResponse:
        reply = error_response(error, self.source.route)
        body = reply.body if isinstance(reply.body, bytes) else b""
        refusal = Refusal(public_message(error), error.code)
        headers = {str(name): value for name, value in reply.headers.items()}
        failure = wire.Failure(refusal, reply.status, headers, body, self._error_event(error))
        self.stream.end(wire.encode(wire.Ended(self._failed_outcome, failure)))
        return self.stream

    def _tap(self, data: bytes) -> bool:
        if not isinstance(self.source, Feed) or self._transport.get_write_buffer_size() > HIGH_WATER:
            return False
        self._output(self.source.attempt, data)
        return True

    def _output(self, attempt: str, data: bytes) -> None:
        self._last = data
        self.stream.write_nowait(self._head() + wire.encode(wire.Output(attempt, data)))
        if self.first_output is None and self.source.streamed:
            self._note_first_output()

    def _head(self) -> bytes:
        """The frame for the engine's status and content type, unless it has been sent."""
        if self._began or not (head := self.source.head):
            return b""
        self._began = True
        return wire.encode(
            wire.Began(head, content_type_header(head.content_type) | model_header(head.model))
        )

    def _beat_later(self) -> None:
        self._heartbeat = asyncio.get_running_loop().call_later(wire.HEARTBEAT_SECONDS, self._beat)

    def _beat(self) -> None:
        if not self._transport.get_write_buffer_size():
            source = self.source
            stalled = isinstance(source, Feed) and time.monotonic() - source.confirmed > _STALLED_AFTER
            self.stream.write_nowait(_STALLED if stalled else wire.HEARTBEAT)
        self._beat_later()
