"""Holds output back from the reader. What is held is lost with its attempt, and so needs no resuming."""

from collections.abc import Callable

from fabric.jobs import Head, Needs, Resume
from fabric.protocol import sse
from fabric.worker.engine.call import Sink

CHECKPOINT_EVERY = 32 << 10
"""Bytes of output between checkpoints, and so the most that a failover parses event by event."""
_MAX_WRITE = 1 << 20


class OutputBuffer:
    """Stands before the sink for one request to the engine. Nothing is written early unless `streamed`."""

    __slots__ = (
        "_held",
        "_held_tokens",
        "_streamed",
        "_until_checkpoint",
        "head",
        "sink",
        "withheld",
        "written",
    )

    def __init__(self, sink: Sink, *, streamed: bool, since_checkpoint: int = 0) -> None:
        self.sink, self.head = sink, Head(200, sse.CONTENT_TYPE)
        self.written = False
        self.withheld = False
        """While this is set, even a whole reply is held, so that it can be checked first."""
        self._streamed = streamed
        self._held: list[bytes] = []
        self._held_tokens = 0
        self._until_checkpoint = CHECKPOINT_EVERY - since_checkpoint

    def hold(self, data: bytes, tokens: int = 0) -> None:
        """Adds to the next write."""
        if tokens and not self._held_tokens:
            self.sink.note_held()
        self._held.append(data)
        self._held_tokens += tokens

    def write(
        self, data: bytes, resume: Resume, tokens: int = 0, needs: Needs = (), token_ids: bytes = b""
    ) -> bool:
        """Writes what is held, and then `data`. Returns whether a checkpoint is due."""
        if self._held or not self.written:
            if self.withheld or not self._streamed:
                self.hold(data, tokens)
                return False
            data, tokens = self._take_held(data, tokens, resume)
        self.sink.write(data, resume, tokens, needs, token_ids)
        self._until_checkpoint -= len(data)
        return self._until_checkpoint <= 0

    def checkpoint(self, events: bytes, tokens: int, token_ids: bytes | None = None) -> None:
        self._until_checkpoint = CHECKPOINT_EVERY
        self.sink.checkpoint(events, tokens, token_ids)

    def set_trailer(self, trailer: Callable[[], bytes]) -> None:
        """What must follow a finished answer, in case the worker dies before it can send that."""
        self.sink.trailer = trailer

    def close(self, data: bytes = b"", resume: Resume = "finished", tokens: int = 0) -> None:
        """The reply is whole: all that was held goes out, and then `data`."""
        if self.withheld:
            self.hold(data, tokens)
            return
        self.set_trailer(bytes)
        resume = resume if self._streamed else "restart"
        data, tokens = self._take_held(data, tokens, resume)
        if data:
            self.sink.write(data, resume, tokens)

    def _take_held(self, data: bytes, tokens: int, resume: Resume) -> tuple[bytes, int]:
        """What is held, joined to `data`. All but the end of a large backlog is written here, in pieces."""
        if not self.written:
            self.written = True
            self.sink.begin(self.head)
        piece = bytearray()
        for event in self._held:
            if len(piece) >= _MAX_WRITE:
                self.sink.write(bytes(piece), "restart" if resume == "restart" else "never", 0)
                piece.clear()
            piece += event
        tokens += self._held_tokens
        self._held, self._held_tokens = [], 0
        return bytes(piece) + data, tokens
