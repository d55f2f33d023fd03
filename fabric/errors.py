"""Every error that the fabric raises.

FabricError
├── BusUnavailable      Redis or every gateway cannot be reached, or refuses this user or key
├── InvalidRequest      the caller's mistake, found before any engine saw it
├── UnknownModel
├── QueueFull
├── JobNotFound
├── JobTimeout
├── JobCancelled
├── EngineError         an engine refused the request, or every attempt failed
├── StreamInterrupted   part of the answer was delivered and the rest cannot follow faithfully
└── StepFailed          a pipeline's step; defined with the pipelines
"""

from typing import ClassVar


class FabricError(Exception):
    """The root of the tree. `code` is stable; the message is for people."""

    code: ClassVar[str] = "fabric_error"

    def __init__(self, message: str, *, job_id: str | None = None) -> None:
        super().__init__(message)
        self.job_id = job_id


class BusUnavailable(FabricError):
    """Redis or every gateway cannot be reached, or refuses this user or key."""

    code = "bus_unavailable"


class InvalidRequest(FabricError):
    """The request, an option or a setting is malformed or over a limit."""

    code = "invalid_request"


class UnknownModel(FabricError):
    """No worker has served this model in the last day."""

    code = "unknown_model"


class QueueFull(FabricError):
    """The job was not accepted: a queue, a quota or its tenant's share is full, or Redis is."""

    code = "queue_full"


class JobNotFound(FabricError):
    """The id is malformed, or its job has expired or was lost."""

    code = "job_not_found"


class JobTimeout(FabricError):
    """The job, or the wait for it, ran out of time."""

    code = "job_timeout"


class JobCancelled(FabricError):
    """The job was cancelled."""

    code = "job_cancelled"


class EngineError(FabricError):
    """An engine refused the request, or every attempt failed.

    `status`, `body` and `content_type` are the engine's last reply. With no reply to show, the
    status is 502 and the body is empty. `retry_after` is the seconds that the engine asked to wait.
    """

    code = "engine_error"

    def __init__(
        self,
        message: str,
        *,
        job_id: str | None = None,
        status: int = 502,
        body: bytes = b"",
        content_type: str = "",
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message, job_id=job_id)
        self.status = status
        self.content = body
        self.content_type = content_type
        self.retry_after = retry_after

    @property
    def body(self) -> str:
        """The reply as text. `content` has its exact bytes."""
        return self.content.decode(errors="replace")


class StreamInterrupted(FabricError):
    """The answer broke off and cannot go on faithfully. `text` is what arrived before."""

    code = "stream_interrupted"

    def __init__(self, message: str, *, job_id: str | None = None, text: str = "") -> None:
        super().__init__(message, job_id=job_id)
        self.text = text


def validation_message(error: Exception) -> str:
    """What msgspec says of a bad value, with the field's plain name in place of its JSON path."""
    return str(error).replace("`$.", "`")
