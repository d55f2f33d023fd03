"""One attempt's output on its way to Redis."""

import asyncio
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

import msgspec

from fabric.bus import entries, journal
from fabric.bus.schema import FlushMetadata, Update
from fabric.jobs import AttemptResult, Checkpoint, Head, ModelIdentity, Needs, Resume
from fabric.protocol import sse
from fabric.worker.retained import RetainedOutput, RetainedTokenIds

_PIECE = 1 << 19  # the most that one flush takes of one attempt, unless a single write is larger
_json, _msgpack = msgspec.json.Encoder().encode, msgspec.msgpack.Encoder().encode


class _Boundary(NamedTuple):
    """An offset at which a flush may end, and how the output up to there can be resumed."""

    offset: int
    resume: Resume
    needs: Needs
    tokens: int


class _InFlight(NamedTuple):
    """The update that Redis has been sent and has not yet acknowledged."""

    data: bytes = b""
    resumability: tuple[Resume, Needs] | None = None
    ends_attempt: bool = False
    more_waits: bool = False
    compressed: bytes = b""
    """`data`, if it was sent in that form."""


class Flusher(Protocol):
    def flush_now(self, attempt: "Attempt") -> None:
        """The attempt has something that Redis should know at once."""

    def flush_soon(self, attempt: "Attempt") -> None:
        """The attempt has more of a stream that has begun."""


class Attempt:
    """The engine's `Sink`. Output is kept after Redis acknowledges it, since a Redis failover can lose it.

    By offset:  _kept.start <= _acknowledged (in the job's stream) <= _journaled (in the journal) <= the end
    """

    __slots__ = (
        "_acknowledged",
        "_base",
        "_began",
        "_boundaries",
        "_checkpointed",
        "_checkpoints",
        "_delta_base",
        "_flowing",
        "_head",
        "_in_flight",
        "_is_sse",
        "_journaled",
        "_journaled_tokens",
        "_kept",
        "_last_boundary",
        "_needs",
        "_outbox",
        "_output",
        "_record_in_flight",
        "_recorder",
        "_redis_knows",
        "_resume",
        "_token_ids",
        "_writes",
        "_writes_from",
        "commanded",
        "engine_id",
        "first_output",
        "input_estimate",
        "job",
        "model",
        "prefill",
        "readers",
        "response_id",
        "result",
        "served_model",
        "settled",
        "starting",
        "streamed",
        "task",
        "token",
        "tokens",
        "trailer",
    )  # fmt: skip

    def __init__(self, job: str, token: str, prefill: bool, outbox: Flusher) -> None:
        self.job, self.token, self.prefill = job, token, prefill
        self.task: asyncio.Task[None] | None = None
        self.commanded = True
        """Whether Redis has told us to run it since we last asked to start it."""
        self.starting = True
        """Whether its job is still being fetched, so that it has nothing to flush."""
        self.streamed = False
        self.trailer: Callable[[], bytes] = bytes
        self.model: ModelIdentity | None = None
        self.response_id = self.engine_id = ""
        self.result: AttemptResult | None = None
        self.tokens = self.input_estimate = 0
        self.served_model = ""
        """The model that answers, if the job asked for it by a model name."""
        self.first_output: float | None = None
        """When the engine's first token came, even if it was then held back."""
        self.settled: float | None = None
        """When Redis acknowledged its end."""
        self.readers: bytes | None = None
        """The inboxes that read the job, once Redis has said that the attempt may use the journal."""
        self._outbox = outbox
        self._head, self._is_sse = b"", False
        self._flowing = False  # whether a token has been written, after which flushes may gather more
        self._kept = RetainedOutput()  # up to `_acknowledged`
        self._output = bytearray()  # from `_acknowledged` on
        self._acknowledged = self._last_boundary = self._checkpointed = self._base = 0
        self._boundaries: list[_Boundary] = []
        self._writes: list[bytes] = []  # from `_writes_from` on, each to be a delta against the one before
        self._journaled = self._journaled_tokens = self._writes_from = 0
        self._began = time.monotonic()
        self._recorder, self._delta_base = journal.Recorder(token), b""
        self._record_in_flight = (0, 0, 0)  # how many writes it has, and `_journaled` and its tokens after it
        self._token_ids: RetainedTokenIds | None = None
        self._checkpoints: list[Checkpoint] = []
        self._resume: Resume = "restart"
        self._needs: Needs = ()
        self._redis_knows: tuple[Resume, Needs] | None = None  # how the acknowledged output can be resumed
        self._in_flight = _InFlight()

    def start_at(self, offset: int, checkpointed: int = 0) -> None:
        """Earlier attempts wrote `offset` bytes, and their checkpoints cover the first `checkpointed`."""
        self.starting, self._checkpointed = False, checkpointed
        self._base = 0 if self.prefill else offset
        self._kept.start = self._kept.end = self._acknowledged = self._journaled = self._base
        self._writes_from = self._last_boundary = self._base

    def begin(self, head: Head) -> None:
        head = Head(head.status, head.content_type, self.served_model) if self.served_model else head
        self._head, self._is_sse = _msgpack(head), sse.is_stream(head.content_type)

    def write(
        self, data: bytes, resume: Resume, tokens: int, needs: Needs = (), token_ids: bytes = b""
    ) -> None:
        self._output += data
        if self.streamed:
            self._writes.append(data)
        self._resume, self._needs = resume, needs
        self.tokens += tokens
        end = self._acknowledged + len(self._output)
        if token_ids:
            self._token_ids = self._token_ids or RetainedTokenIds()
            self._token_ids.append(end, token_ids)
        while end - self._last_boundary >= _PIECE and not self.prefill and resume != "finished":
            # Readers of a stream, and the worker that takes it over, need whole events.
            self._last_boundary = end if self.streamed else self._last_boundary + _PIECE
            self._boundaries.append(_Boundary(self._last_boundary, resume, needs, self.tokens))
        if not self._flowing:
            if resume != "restart" or not self.streamed:  # a prefill's progress event is no token
                self._flowing, self.first_output = True, self.first_output or time.monotonic()
            if self.streamed:
                self._outbox.flush_now(self)
        elif self.streamed:
            self._outbox.flush_soon(self)

    def note_held(self) -> None:
        self.first_output = self.first_output or time.monotonic()

    def checkpoint(self, events: bytes, tokens: int, token_ids: bytes | None) -> None:
        start = self._checkpointed
        self._checkpointed = end = self._acknowledged + len(self._output)
        self._checkpoints.append(Checkpoint(start, end, events.decode(), tokens, token_ids))

    def end(self, result: AttemptResult) -> None:
        self.result = result
        self._outbox.flush_now(self)

    def record(self) -> bytes | None:
        """The new output as a journal record, or None if it needs an update."""
        offset, end = self._journaled, self._acknowledged + len(self._output)
        if (
            offset != self._writes_from
            or not 0 < end - offset <= journal.MAX_RECORD
            or len(self._output) > _PIECE
            or (self._resume, self._needs) != self._redis_knows
            or self._resume == "finished"
        ):
            return None
        self._record_in_flight = len(self._writes), end, self.tokens
        base, self._delta_base = self._delta_base, b""  # if this has to be sent again, it will stand alone
        return self._recorder.record(
            offset, base, self._writes, self._token_ids_between(offset, end), self.tokens
        )

    def acknowledge_record(self) -> None:
        count, self._journaled, self._journaled_tokens = self._record_in_flight
        self._delta_base, self._writes_from = self._writes[count - 1], self._journaled
        del self._writes[:count]

    def fold(self) -> Update | None:
        """The update that moves what is in the journal to the job's own stream, if there is any."""
        offset, end = self._acknowledged, self._journaled
        if offset == end:
            return None
        data = bytes(self._output[: end - offset])
        compressed = entries.compress(data)
        self._in_flight = _InFlight(data, self._redis_knows, compressed=compressed)
        self._delta_base = b""  # the journal is about to be trimmed, so the next record must stand alone
        checkpoints = self._checkpoints_between(offset, end)
        metadata = _json(FlushMetadata(checkpoints=checkpoints)) if checkpoints else b""
        token_ids = self._token_ids_between(offset, end)
        return Update(
            self.job,
            self.token,
            offset,
            compressed,
            token_ids,
            metadata,
            folds_to=end,
            tokens=self._journaled_tokens,
        )

    def updates(self) -> list[Update]:
        """The next things for the job's own stream. The last may be empty, which still checks the fence."""
        fold = self.fold()
        return [fold, self._update()] if fold else [self._update()]

    def _update(self) -> Update:
        offset, start = self._journaled, self._acknowledged
        end, resume, needs, tokens = start + len(self._output), self._resume, self._needs, self.tokens
        self._writes, self._writes_from, self._delta_base = [], end, b""
        if self._boundaries:
            end, resume, needs, tokens = next(
                (b for b in self._boundaries if b.offset > offset), (end, resume, needs, tokens)
            )
        if not (self.streamed or self.result):
            end = offset
        takes_all = end - start == len(self._output)
        with_fold = bytes(self._output if takes_all else self._output[: end - start])
        data = with_fold[offset - start :]
        result = self.result if takes_all else None
        self._in_flight = _InFlight(with_fold, (resume, needs), bool(result), bool(data) and not takes_all)
        token_ids = self._token_ids_between(offset, end)
        checkpoints = self._checkpoints_between(offset, end)
        changed = (resume, needs) != self._redis_knows or resume == "finished" or not offset
        if not (result or checkpoints or (data and changed)):
            return Update(self.job, self.token, offset, data, token_ids, tokens=tokens)

        metadata = FlushMetadata(prefill=self.prefill, checkpoints=checkpoints)
        if data:
            metadata.resume, metadata.needs = resume, needs
        if data and offset == self._base:  # an earlier attempt may have left progress events
            metadata.model = self.model
        redis_has_tokens = self._redis_knows and self._redis_knows[0] != "restart"
        if data and self.streamed and self.first_output and not redis_has_tokens:
            metadata.first_output = round((self.first_output - self._began) * 1000)
            metadata.input_estimate = self.input_estimate
        if data and not offset:
            metadata.compact = self.streamed and self._is_sse and not result
            metadata.response = (self.response_id, self.engine_id) if self.response_id else None
        if resume == "finished" and not result:
            metadata.trailer = self.trailer().decode()
        if result:
            metadata.kind, metadata.reason = result.kind, result.reason
            metadata.input_tokens, metadata.output_tokens = result.input_tokens, result.output_tokens
            metadata.cached_tokens = result.cached_tokens
            metadata.input_estimate = 0 if result.input_tokens else self.input_estimate
            metadata.retry_after = result.upstream_error.retry_after if result.upstream_error else 0
        error = _msgpack(result.upstream_error) if result and result.upstream_error else b""
        head = b"" if offset else self._head
        return Update(
            self.job, self.token, offset, data, token_ids, _json(metadata), head, error, tokens=tokens
        )

    def _token_ids_between(self, start: int, end: int) -> bytes:
        return self._token_ids.between(start, end) if self._token_ids else b""

    def _checkpoints_between(self, start: int, end: int) -> tuple[Checkpoint, ...]:
        if self._checkpointed <= start:
            return ()
        return tuple(checkpoint for checkpoint in self._checkpoints if start < checkpoint.end <= end)

    def acknowledge(self) -> bool:
        """Redis took the last update. Returns whether output was left out of it for lack of room."""
        sent, self._in_flight = self._in_flight, _InFlight()
        if sent.data:
            self._kept.append(len(sent.data), sent.compressed or sent.data, compressed=bool(sent.compressed))
            del self._output[: len(sent.data)]
            self._journaled = self._acknowledged = self._acknowledged + len(sent.data)
            self._redis_knows = sent.resumability
        if sent.ends_attempt:
            self.settled = time.monotonic()
        return sent.more_waits

    def rewind(self, size: int) -> None:
        """Redis has only `size` bytes. What it lost is sent again, if it is still here."""
        self._acknowledged, self._journaled, self._redis_knows = size, size, None
        if size >= self._kept.start:
            self._output[:0] = self._kept.cut(size)
            return
        if self.task:
            self.task.cancel()
        self._kept, self._output, self._boundaries = RetainedOutput(size), bytearray(), []
        self.result = AttemptResult("failed", "Redis lost more of its output than the worker had kept")

    def trim(self, keep: int) -> None:
        """Lets go of acknowledged output beyond the last `keep` bytes."""
        if self.prefill or not self._kept.trim(keep):
            return
        start = self._kept.start
        self._boundaries = [boundary for boundary in self._boundaries if boundary.offset > start]
        self._checkpoints = [checkpoint for checkpoint in self._checkpoints if checkpoint.end > start]
        if self._token_ids:
            self._token_ids.trim(start)
