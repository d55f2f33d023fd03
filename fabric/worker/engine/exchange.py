"""One request to an engine, from the first byte of its reply to the attempt's result."""

from collections.abc import Callable
from time import monotonic

from msgspec import Struct

from fabric.jobs import AttemptResult, Head
from fabric.worker.engine.faults import EndAttempt
from fabric.worker.engine.http import End, HttpPool, Unreachable
from fabric.worker.engine.readers import BodyReader
from fabric.worker.engine.unary import ErrorReader


class EngineLimits(Struct, frozen=True):
    """The timeouts are only for a `timed` exchange: a unary reply is silent until its end."""

    first_token_timeout: float
    token_timeout: float
    max_output: int


class EngineExchange:
    """Hands a reply's body to the reader that `choose_reader` gives for its head, within the limits."""

    def __init__(
        self, choose_reader: Callable[[Head], BodyReader], limits: EngineLimits, *, timed: bool
    ) -> None:
        self._choose_reader, self._limits, self._timed = choose_reader, limits, timed
        self._reader: BodyReader | None = None
        self._bytes_left = limits.max_output
        self._sent = monotonic()

    async def run(self, request: bytes, pool: HttpPool, *, repeatable: bool) -> AttemptResult:
        try:
            fault = self._fault(await pool.send(request, self, repeatable=repeatable))
        except Unreachable as error:
            return AttemptResult("unreachable", f"The engine cannot be reached: {error}")
        except EndAttempt as ended:
            fault = ended.result
        if self._reader is None:
            assert fault
            return fault
        try:
            return self._reader.finish(fault)
        except (
            EndAttempt
        ) as ended:  # the body's last bytes were bad, but the answer may be whole without them
            return self._reader.finish(ended.result)

    def begin(self, status: int, content_type: str) -> None:
        head = Head(status, content_type)
        self._reader = self._choose_reader(head) if status < 300 else ErrorReader(head)

    def feed(self, data: bytes) -> bool:
        self._bytes_left -= len(data)
        if self._bytes_left < 0:
            raise EndAttempt(AttemptResult("rejected", "The output is over the limit on one job's size"))
        assert self._reader
        return self._reader.feed(data)

    def time_left(self) -> float | None:
        if not self._timed:
            return None
        limits, now = self._limits, monotonic()
        if self._reader and self._reader.last_output:
            return self._reader.last_output + limits.token_timeout - now
        # The first token may come at any moment and start the token timeout, so look again by then.
        return min(self._sent + limits.first_token_timeout - now, limits.token_timeout)

    def _fault(self, end: End) -> AttemptResult | None:
        match end:
            case "whole":
                return None
            case "cut":
                return AttemptResult("crashed", "The engine closed the connection before its reply ended")
            case "abandoned":
                return AttemptResult("crashed", "The engine closed its port and left its reply unfinished")
            case "garbled":
                return AttemptResult("failed", "The engine's reply is not plain, uncompressed HTTP")
            case "stalled" if self._reader and self._reader.last_output:
                return AttemptResult("failed", f"The engine stalled for {self._limits.token_timeout:g} s")
            case "stalled":
                return AttemptResult("failed", f"No first token in {self._limits.first_token_timeout:g} s")
