"""One attempt's output on its way to Redis."""

import asyncio
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

import msgspec

from fabric.bus.schema import FlushMetadata, Update
from fabric.jobs import AttemptResult, Head, Resume

_PIECE = 1 << 19  # the most that one flush takes of one attempt, unless a single event is larger
_json, _msgpack = msgspec.json.Encoder().encode, msgspec.msgpack.Encoder().encode


class _Cut(NamedTuple):
    """A place where a flush may end, and how the output up to there can be resumed."""

    offset: int
    resume: Resume


class Post(Protocol):
    def post(self, attempt: "Attempt") -> None:
        """It has something that Redis should know at once."""

    def post_soon(self, attempt: "Attempt") -> None:
        """It has more of a stream that has begun."""


class Attempt:
    """The engine's sink. Output is kept after Redis has acknowledged it, since a failover can lose that."""

    def __init__(self, job: str, token: str, prefill: bool, outbox: Post) -> None:
        self.job, self.token = job, token
        self.task: asyncio.Task[None] | None = None
        self.ordered = True
        """Whether Redis has told us to run it since we last asked to start it."""
        self.starting = True
        self.streamed = False
        self.closing: Callable[[], bytes] = bytes
        self.ending: AttemptResult | None = None
        self.tokens = 0
        self.first_output: float | None = None
        self.settled: float | None = None
        """When Redis took its end."""
        self.prefill, self._outbox = prefill, outbox
        self._head = b""
        self._kept: list[bytes] = []  # from `_kept_from` to `_acknowledged`
        self._output = bytearray()  # from there on
        self._kept_from = self._acknowledged = self._last_cut = 0
        self._cuts: list[_Cut] = []
        self._resume: Resume = "restart"
        self._told: Resume | None = None
        self._in_flight: tuple[bytes, Resume, bool, bool] = (b"", "restart", False, False)

    def go_on_from(self, offset: int) -> None:
        self.starting = False
        self._kept_from = self._acknowledged = self._last_cut = 0 if self.prefill else offset

    def begin(self, head: Head) -> None:
        self._head = _msgpack(head)

    def write(self, data: bytes, resume: Resume, tokens: int) -> None:
        self._output += data
        self._resume = resume
        self.tokens += tokens
        end = self._acknowledged + len(self._output)
        while end - self._last_cut >= _PIECE and not self.prefill and resume != "finished":
            # Whoever takes over a stream, or reads it, needs whole events.
            self._last_cut = end if self.streamed else self._last_cut + _PIECE
            self._cuts.append(_Cut(self._last_cut, resume))
        if self.first_output is None:
            self.first_output = time.monotonic()
            if self.streamed:
                self._outbox.post(self)
        elif self.streamed:
            self._outbox.post_soon(self)

    def end(self, ending: AttemptResult) -> None:
        self.ending = ending
        self._outbox.post(self)

    def update(self) -> Update:
        """The next thing for Redis to know. It may be nothing, which still checks the fence."""
        offset, end, resume = self._acknowledged, self._acknowledged + len(self._output), self._resume
        if self._cuts:
            end, resume = next((cut for cut in self._cuts if cut.offset > offset), (end, resume))
        if not (self.streamed or self.ending):
            end = offset
        whole = end - offset == len(self._output)
        data = bytes(self._output if whole else self._output[: end - offset])
        ending = self.ending if whole else None
        self._in_flight = data, resume, ending is not None, bool(data) and not whole
        if not (ending or (data and (resume != self._told or resume == "finished" or not offset))):
            return self.job, self.token, offset, data, b"", b"", b""

        news = FlushMetadata(resume=resume if data else None, prefill=self.prefill)
        if resume == "finished" and not ending:
            news.closing = self.closing().decode()
        if ending:
            news.kind, news.reason = ending.kind, ending.reason
            news.input_tokens, news.output_tokens = ending.input_tokens, ending.output_tokens
        refusal = _msgpack(ending.refusal) if ending and ending.refusal else b""
        return self.job, self.token, offset, data, _json(news), b"" if offset else self._head, refusal

    def applied(self) -> bool:
        """Redis took the last update. Returns whether that left out something for lack of room."""
        data, resume, ended, cut = self._in_flight
        self._in_flight = b"", resume, False, False
        if data:
            self._kept.append(data)
            del self._output[: len(data)]
            self._acknowledged, self._told = self._acknowledged + len(data), resume
        if ended:
            self.settled = time.monotonic()
        return cut

    def rewind(self, size: int) -> None:
        """Redis has only this much. What it lost is sent again, if it is still here."""
        self._acknowledged, self._told = size, None
        if (has := size - self._kept_from) >= 0:
            kept = b"".join(self._kept)
            self._kept, self._output[:0] = [kept[:has]], kept[has:]
            return
        if self.task:
            self.task.cancel()
        self._kept, self._output, self._cuts, self._kept_from = [], bytearray(), [], size
        self.ending = AttemptResult("failed", "Redis lost more of its output than the worker had kept")

    def trim(self, keep: int) -> None:
        """Lets go of acknowledged output beyond the last `keep` bytes."""
        dropped = 0
        while self._acknowledged - self._kept_from > keep and not self.prefill:
            self._kept_from += len(self._kept[dropped])
            dropped += 1
        if dropped:
            del self._kept[:dropped]
            self._cuts = [cut for cut in self._cuts if cut.offset > self._kept_from]
