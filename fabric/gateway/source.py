"""What the gateway can relay: the feed of a job, or anything that reads like one, such as a pipeline."""

from collections.abc import Callable
from typing import Protocol

from fabric.core.feed import Piece
from fabric.core.session import Session
from fabric.jobs import Head, JobOptions, JobResult, Request


class Source(Protocol):
    """The part of a Feed that a relay uses."""

    @property
    def job_id(self) -> str: ...

    @property
    def head(self) -> Head | None:
        """Set before the first piece."""

    @property
    def outcome(self) -> JobResult | None: ...

    async def read(self, tap: Callable[[bytes], bool] | None = None) -> Piece | None:
        """Whole events of a stream, or else the whole body; None at the end. `tap` may be ignored."""

    def close(self) -> None:
        """Always called, and cancels whatever has not ended."""


class Opener(Protocol):
    """Answers requests for a model that the gateway serves itself."""

    async def __call__(
        self, caller: Session, request: Request, options: JobOptions, *, quota: tuple[str, int] | None
    ) -> Source: ...
