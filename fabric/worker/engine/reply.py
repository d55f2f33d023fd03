"""One request to an engine, from the first byte of its reply to how the attempt ended."""

from collections.abc import Callable
from time import monotonic

from msgspec import Struct

from fabric.jobs import AttemptResult, Head
from fabric.worker.engine.faults import Stop
from fabric.worker.engine.http import End, Pool, Unreachable
from fabric.worker.engine.readers import Reader
from fabric.worker.engine.unary import RefusalReader


class Limits(Struct, frozen=True):
    """The timeouts are only for a `timed` reply: an unstreamed answer is silent until its end."""

    first_token_timeout: float
    token_timeout: float
    max_output: int


class Reply:
    """Hands a reply's body to the reader that `choose` gives for its head, within the limits."""

    def __init__(self, choose: Callable[[Head], Reader], limits: Limits, *, timed: bool) -> None:
        self._choose, self._limits, self._timed = choose, limits, timed
        self._reader: Reader | None = None
        self._room = limits.max_output
        self._sent = monotonic()

    async def of(self, request: bytes, pool: Pool, *, repeatable: bool) -> AttemptResult:
        try:
            fault = self._fault(await pool.send(request, self, repeatable=repeatable))
        except Unreachable as error:
            return AttemptResult("unreachable", f"The engine cannot be reached: {error}")
        except Stop as stop:
            fault = stop.ending
        if self._reader is None:
            assert fault
            return fault
        try:
            return self._reader.finish(fault)
        except Stop as stop:  # raised by the last of the body, which may have been whole before it
            return self._reader.finish(stop.ending)

    def begin(self, status: int, content_type: str) -> None:
        head = Head(status, content_type)
        self._reader = self._choose(head) if status < 300 else RefusalReader(head)

    def feed(self, data: bytes) -> bool:
        self._room -= len(data)
        if self._room < 0:
            raise Stop(AttemptResult("rejected", "The output is over the limit on one job's size"))
        assert self._reader
        return self._reader.feed(data)

    def patience(self) -> float | None:
        if not self._timed:
            return None
        limits, now = self._limits, monotonic()
        if self._reader and self._reader.heard:
            return self._reader.heard + limits.token_timeout - now
        # The first token may come at any moment, and start the other clock.
        return min(self._sent + limits.first_token_timeout - now, limits.token_timeout)

    def _fault(self, end: End) -> AttemptResult | None:
        match end:
            case "whole":
                return None
            case "cut":
                return AttemptResult("crashed", "The engine closed the connection before its reply ended")
            case "garbled":
                return AttemptResult("failed", "The engine's reply is not plain, uncompressed HTTP")
            case "stalled" if self._reader and self._reader.heard:
                return AttemptResult("failed", f"The engine stalled for {self._limits.token_timeout:g} s")
            case "stalled":
                return AttemptResult("failed", f"No first token in {self._limits.first_token_timeout:g} s")
