"""What a worker hands to an engine for one attempt, and where the output goes."""

from collections.abc import Callable
from typing import Protocol

from msgspec import Struct

from fabric.jobs import Delivered, Head, ModelIdentity, Needs, Request, Resume
from fabric.worker.engine.pairing import Leg


class EngineCall(Struct, kw_only=True):
    """One attempt at a job."""

    request: Request
    engine_model: str
    """The engine's name for `request.model`."""
    name: str | None = None
    """The model name that the body has in its place, if any."""
    delivered: Delivered = Delivered()
    hold: bool | None = None
    """The job option of that name."""
    has_fallback: bool = False
    """Whether another model could take the job, for as long as it has no output."""
    leg: Leg | None = None
    at_most_once: bool = False
    """Whether the job has `max_attempts=1`, so that its request must never be repeated."""

    @property
    def prefills(self) -> bool:
        return self.leg is not None and self.leg.role == "prefill"


class Sink(Protocol):
    """Takes an attempt's output. It is called from the socket's callback, so it must not block."""

    trailer: Callable[[], bytes]
    """After a write that says "finished", gives the events that the answer would lack if no more came."""
    model: ModelIdentity | None
    """The model that is writing. It is set before the first write."""
    response_id: str
    """The id under which the engine stores a Responses reply. It is set before the first write."""

    def begin(self, head: Head) -> None:
        """Called once, before the first write, and also for a success with no output."""

    def write(
        self, data: bytes, resume: Resume, tokens: int, needs: Needs = (), token_ids: bytes = b""
    ) -> None:
        """`resume` and `needs` describe all of the job's output up to the end of `data`."""

    def note_held(self) -> None:
        """The engine has generated tokens that are held back, and will be written later."""

    def checkpoint(self, events: bytes, tokens: int, token_ids: bytes | None) -> None:
        """Takes a compact copy of the output since the last checkpoint. See `jobs.Checkpoint`."""


class LocalSink:
    """Discards output. It is the base of sinks that do not lead to Redis, and so are never resumed."""

    trailer: Callable[[], bytes] = bytes
    model: ModelIdentity | None = None
    response_id = ""

    def begin(self, head: Head) -> None:
        pass

    def write(
        self, data: bytes, resume: Resume, tokens: int, needs: Needs = (), token_ids: bytes = b""
    ) -> None:
        pass

    def note_held(self) -> None:
        pass

    def checkpoint(self, events: bytes, tokens: int, token_ids: bytes | None) -> None:
        pass
