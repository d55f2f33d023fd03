"""One request to an engine, from the first byte of its reply to the attempt's result."""

from collections.abc import Callable, Mapping
from time import monotonic

from msgspec import Struct

from fabric.jobs import AttemptResult, Head
from fabric.worker.engine.faults import EndAttempt, retry_after
from fabric.worker.engine.http import End, HttpPool, Unreachable
from fabric.worker.engine.readers import BodyReader
from fabric.worker.engine.unary import ErrorReader


class EngineLimits(Struct, frozen=True):
    """The timeouts bound silence, before and after the first token. A ping or a progress event ends one.

    They are only for a `timed` exchange, since a unary reply is silent until its end.
    """

    first_token_timeout: float
    token_timeout: float
    max_output: int


class EngineExchange:
    """Hands a reply's body to the reader that `choose_reader` gives for its head, within the limits."""

    def __init__(
        self,
        pool: HttpPool,
        request: bytes,
        choose_reader: Callable[[Head], BodyReader],
        limits: EngineLimits,
        *,
        model: str,
        timed: bool,
        has_fallback: bool = False,
    ) -> None:
        self.model, self.size, self.sent = model, len(request), monotonic()
        self.heard = 0.0
        """When the engine last sent any part of the body."""
        self._pool, self._request = pool, request
        self._choose_reader, self._limits, self._timed = choose_reader, limits, timed
        self._reader: BodyReader | None = None
        self._bytes_left = limits.max_output
        self._why_abandoned, self._has_fallback = "", has_fallback

    @property
    def awaits_first_token(self) -> bool:
        """Whether there is no output yet, and the first-token timeout has not passed."""
        return not self._has_output and monotonic() < self._silent_since + self._limits.first_token_timeout

    @property
    def can_fall_back(self) -> bool:
        return self._has_fallback and not (self._timed and self._has_output)

    def abandon(self, reason: str) -> None:
        self._why_abandoned = reason
        self._pool.abandon(self)

    async def run(self, *, repeatable: bool) -> AttemptResult:
        try:
            fault = self._fault(await self._pool.send(self._request, self, repeatable=repeatable))
        except Unreachable as error:
            return AttemptResult("unreachable", f"The engine cannot be reached: {error}")
        except EndAttempt as ended:
            fault = ended.result
        if self._reader is None:
            assert fault
            return fault
        try:
            return self._reader.finish(fault)
        except EndAttempt as ended:
            # The body's last bytes were bad, but the answer may be whole without them.
            return self._reader.finish(ended.result)

    def begin(self, status: int, headers: Mapping[bytes, bytes]) -> None:
        head = Head(status, headers.get(b"content-type", b"").decode("latin-1").strip())
        if status < 300:
            self._reader = self._choose_reader(head)
        else:
            self._reader = ErrorReader(head, retry_after(headers.get(b"retry-after", b"")))

    def feed(self, data: bytes) -> bool:
        self.heard = monotonic()
        self._bytes_left -= len(data)
        if self._bytes_left < 0:
            raise EndAttempt(AttemptResult("rejected", "The output is over the limit on one job's size"))
        assert self._reader
        return self._reader.feed(data)

    def time_left(self) -> float | None:
        if not self._timed:
            return None
        limits, silence = self._limits, monotonic() - self._silent_since
        if self._has_output:
            return limits.token_timeout - silence
        # The first token may come at any moment and start the token timeout, so look again by then.
        return min(limits.first_token_timeout - silence, limits.token_timeout)

    @property
    def _has_output(self) -> bool:
        return self._reader is not None and bool(self._reader.last_output)

    @property
    def _silent_since(self) -> float:
        return self.heard or self.sent

    def _fault(self, end: End) -> AttemptResult | None:
        match end:
            case "whole":
                return None
            case "cut":
                return AttemptResult("crashed", "The engine closed the connection before its reply ended")
            case "abandoned":
                return AttemptResult("crashed", self._why_abandoned)
            case "garbled":
                return AttemptResult("failed", "The engine's reply is not plain, uncompressed HTTP")
            case "stalled" if self._has_output:
                return AttemptResult("failed", f"The engine stalled for {self._limits.token_timeout:g} s")
            case "stalled":
                return AttemptResult("failed", f"No first token in {self._limits.first_token_timeout:g} s")
