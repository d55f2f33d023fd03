"""What the gateway can relay: the feed of a job, or anything that reads like one, such as a pipeline."""

from collections.abc import Callable
from typing import Protocol

from fabric.client.caller import Caller
from fabric.client.feed import Piece
from fabric.jobs import Head, JobOptions, Outcome, Request


class Source(Protocol):
    """The part of a Feed that a relay uses."""

    @property
    def job_id(self) -> str: ...

    @property
    def head(self) -> Head | None:
        """Set before the first piece."""

    @property
    def outcome(self) -> Outcome | None: ...

    async def read(self, tap: Callable[[bytes], bool] | None = None) -> Piece | None:
        """Whole events of a stream, or else the whole body; None at the end. `tap` may be ignored."""

    def close(self) -> None:
        """Always called, and cancels whatever has not ended."""


class Opener(Protocol):
    """Answers requests for a model that the gateway serves itself."""

    async def __call__(
        self, caller: Caller, request: Request, options: JobOptions, *, quota: tuple[str, int] | None
    ) -> Source: ...
