"""What the gateway can relay: the feed of a job, or anything that reads like one, such as a pipeline."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from fabric.core.feed import Piece
from fabric.core.session import Session
from fabric.jobs import Head, JobOptions, JobResult, Quota, Request


class Source(Protocol):
    """The part of a Feed that a relay uses."""

    @property
    def job_id(self) -> str: ...

    @property
    def model(self) -> str: ...

    @property
    def route(self) -> str: ...

    @property
    def streamed(self) -> bool: ...

    @property
    def head(self) -> Head | None:
        """The engine's status and content type. Set before the first piece."""

    @property
    def outcome(self) -> JobResult | None: ...

    async def read(self, tap: Callable[[bytes], bool] | None = None) -> Piece | None:
        """Whole events of a stream, or the whole body of a unary reply; None at the end.

        While it waits it may offer output to `tap`, and does not return what `tap` accepts.
        """


class SourceFactory(Protocol):
    """Answers requests for a model that the gateway serves itself. Leaving the block cancels the work."""

    def __call__(
        self, session: Session, request: Request, options: JobOptions, *, quota: Quota | None
    ) -> AbstractAsyncContextManager[Source]: ...
