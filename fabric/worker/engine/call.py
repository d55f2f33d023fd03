"""What a worker hands to an engine for one attempt."""

from collections.abc import Callable
from typing import Any, Literal, Protocol

from msgspec import Struct

from fabric.jobs import Head, Request, Resume


class Leg(Struct, frozen=True):
    """One half of a prefill/decode attempt."""

    role: Literal["prefill", "decode"]
    attempt: str
    prefill: dict[str, Any]
    decode: dict[str, Any]
    """This and `prefill` are what the two workers advertise as `Profile.peer`."""
    handoff: bytes = b""
    """What the prefill leg wrote to its sink, where decode has to wait for that."""


class Call(Struct, kw_only=True):
    """One attempt at a job."""

    request: Request
    engine_model: str
    """The engine's name for `request.model`."""
    delivered: bytes = b""
    """The job's output from earlier attempts, as it was written."""
    hold: bool = False
    leg: Leg | None = None

    @property
    def prefills(self) -> bool:
        return self.leg is not None and self.leg.role == "prefill"


class Sink(Protocol):
    """Where an attempt's output goes. It is called from the socket's callback, so it must not block."""

    trailer: Callable[[], bytes]
    """After a write that says "finished", gives the events that the answer would lack, were it the last."""

    def begin(self, head: Head) -> None:
        """Called once, before the first write, and also for a success with no output."""

    def write(self, data: bytes, resume: Resume, tokens: int) -> None:
        """`resume` describes all of the job's output up to the end of `data`."""
