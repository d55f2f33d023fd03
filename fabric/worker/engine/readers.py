"""Readers of a successful reply's body. Each decides what to write, and whether the reply is whole."""

from collections.abc import Callable
from time import monotonic

from fabric.jobs import AttemptResult, Head, Resume
from fabric.protocol import sse
from fabric.worker.engine.call import Sink


class Outlet:
    """Stands before the sink, so that output can be kept back and lost with its attempt."""

    __slots__ = ("_begun", "_kept", "_kept_tokens", "_sink", "_streamed", "head")

    def __init__(self, sink: Sink, *, streamed: bool) -> None:
        self.head = Head(200, sse.CONTENT_TYPE)
        self._sink, self._streamed = sink, streamed
        self._kept: list[bytes] = []
        self._kept_tokens = 0
        self._begun = False

    def begin(self, head: Head) -> None:
        """A reply starts. Whatever an earlier one left here is dropped."""
        self.head, self._kept, self._kept_tokens = head, [], 0

    def keep(self, data: bytes, tokens: int = 0) -> None:
        """Adds to the next write."""
        self._kept.append(data)
        self._kept_tokens += tokens

    def write(self, data: bytes, resume: Resume, tokens: int = 0) -> None:
        if self._begun and not self._kept:
            self._sink.write(data, resume, tokens)
        elif self._streamed:
            self._flush(data, resume, tokens)
        else:
            self.keep(data, tokens)

    def foresee(self, closing: Callable[[], bytes]) -> None:
        """What must follow a finished answer, should the worker not live to send it."""
        self._sink.trailer = closing

    def close(self, data: bytes = b"", resume: Resume = "finished", tokens: int = 0) -> None:
        """The reply is whole: all that was kept goes out with `data`, in one write."""
        self.foresee(bytes)
        self._flush(data, resume if self._streamed else "restart", tokens)

    def _flush(self, data: bytes, resume: Resume, tokens: int) -> None:
        if not self._begun:
            self._begun = True
            self._sink.begin(self.head)
        if data := b"".join([*self._kept, data]):
            self._sink.write(data, resume, tokens + self._kept_tokens)
        self._kept, self._kept_tokens = [], 0


class Reader:
    """A reader may raise Stop from either method."""

    heard = 0.0
    """When the engine last produced output, or 0 before the first."""

    def feed(self, data: bytes) -> bool:
        """Takes part of the body. True if the reply needs no more to be whole."""
        raise NotImplementedError

    def finish(self, fault: AttemptResult | None) -> AttemptResult:
        """The body has ended, early if there is a `fault`."""
        raise NotImplementedError


class RawReader(Reader):
    """Passes on a stream that the fabric does not understand: audio, NDJSON, another service's events."""

    def __init__(self, outlet: Outlet, *, hold: bool) -> None:
        self._outlet, self._hold = outlet, hold
        # Whole events let a gateway put its own lines between them.
        self._splitter = sse.Splitter() if sse.is_stream(outlet.head.content_type) else None

    def feed(self, data: bytes) -> bool:
        if self._splitter is None:
            self.heard = monotonic()
        else:
            events = self._splitter.feed(data)
            if any(sse.payload(event) is not None for event in events):
                self.heard = monotonic()
            data = b"".join(events)
        if data and (self._hold or not self.heard):
            self._outlet.keep(data)
        elif data:
            self._outlet.write(data, "never")
        return False

    def finish(self, fault: AttemptResult | None) -> AttemptResult:
        if fault:
            return fault
        rest = bytes(self._splitter.rest) if self._splitter else b""
        self._outlet.close(rest, "finished" if self._hold else "never")
        return AttemptResult("done")


class EventReader(Reader):
    """Reads a stream of events in a dialect that the fabric knows."""

    def __init__(self, outlet: Outlet) -> None:
        self._outlet = outlet
        self._splitter = sse.Splitter()

    def take(self, event: bytes) -> bool:
        """Takes one whole event. True if it is the last."""
        raise NotImplementedError

    def conclude(self, fault: AttemptResult | None) -> AttemptResult:
        raise NotImplementedError

    def feed(self, data: bytes) -> bool:
        for event in self._splitter.feed(data):
            if self.take(event):
                self._splitter.rest.clear()
                return True
        return False

    def finish(self, fault: AttemptResult | None) -> AttemptResult:
        # Some servers leave out the blank line after their last event. Half an event is dropped.
        if not fault and (last := bytes(self._splitter.rest).rstrip()).endswith((b"}", sse.DONE)):
            self.take(last + b"\n\n")
        return self.conclude(fault)
