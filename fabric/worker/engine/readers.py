"""Readers of a successful reply's body. Each decides what to write, and whether the reply is whole."""

from abc import ABC, abstractmethod
from time import monotonic

from fabric.jobs import AttemptResult
from fabric.protocol import sse
from fabric.worker.engine.output import OutputBuffer


class BodyReader(ABC):
    """Either method may raise EndAttempt."""

    def __init__(self) -> None:
        self.last_output = 0.0
        """When the engine last produced output, or 0 before the first."""

    @abstractmethod
    def feed(self, data: bytes) -> bool:
        """Takes part of the body. True if the reply needs no more to be whole."""

    @abstractmethod
    def finish(self, fault: AttemptResult | None) -> AttemptResult:
        """The body has ended, early if there is a `fault`."""


class RawReader(BodyReader):
    """Passes on a stream that the fabric does not understand: audio, NDJSON, another service's events."""

    def __init__(self, output: OutputBuffer, *, hold: bool) -> None:
        super().__init__()
        self._output, self._hold = output, hold
        # Events are written whole, so that a gateway can put its keep-alives between them.
        self._splitter = sse.Splitter() if sse.is_stream(output.head.content_type) else None

    def feed(self, data: bytes) -> bool:
        if self._splitter is None:
            self.last_output = monotonic()
        else:
            events = self._splitter.feed(data)
            if any(sse.payload(event) is not None for event in events):
                self.last_output = monotonic()
            data = b"".join(events)
        if data and (self._hold or not self.last_output):
            self._output.hold(data)
        elif data:
            self._output.write(data, "never")
        return False

    def finish(self, fault: AttemptResult | None) -> AttemptResult:
        if fault:
            return fault
        rest = bytes(self._splitter.rest) if self._splitter else b""
        self._output.close(rest, "finished" if self._hold else "never")
        return AttemptResult("done")


class EventReader(BodyReader):
    """Reads the server-sent events of an API that the fabric knows."""

    def __init__(self) -> None:
        super().__init__()
        self._splitter = sse.Splitter()

    @abstractmethod
    def take(self, event: bytes) -> bool:
        """Takes one whole event. True if it is the last."""

    @abstractmethod
    def conclude(self, fault: AttemptResult | None) -> AttemptResult:
        """As `finish`, once every event has been taken."""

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
