"""What Redis knows of files and batches. Their bytes are in a file store: see gateway/files/store.py.

Times are Unix seconds on Redis's clock.
"""

from typing import Literal

from msgspec import Struct

Ending = Literal["completed", "failed", "expired", "cancelled"]


class Blob(Struct, frozen=True, array_like=True):
    """A file's bytes."""

    folder: str
    size: int = 0


class BaseRecord(Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="kind"):
    id: str
    tenant: str
    created: float
    discard_at: float
    """When Redis drops the record, even if no gateway has cleaned up after it."""


class StoredRecord(BaseRecord, frozen=True, kw_only=True):
    store: str
    """The id of the file store that has its bytes. Only a gateway with that store works on it."""
    listed: bool = True
    """Whether its tenant can see it."""
    charge: int = 0
    """The bytes that count toward its tenant's quota."""
    purge_at: float | None = None
    """When its bytes are to be deleted."""


class FileRecord(StoredRecord, frozen=True, kw_only=True, tag="file"):
    """It is not listed while it is being written, or once it has been deleted."""

    blob: Blob
    filename: str = ""
    purpose: str = ""
    expires: float = 0
    readers: tuple[str, ...] = ()
    """The batches that were made from it. Its bytes stay until they have ended."""


class BatchError(Struct, frozen=True):
    code: str
    message: str
    line: int | None = None
    param: str | None = None


class Segment(Struct, frozen=True, array_like=True):
    """The parts of a batch's output that were written under one lease, numbered from 0."""

    lease: str
    parts: int


class Progress(Struct, frozen=True, omit_defaults=True):
    """The sums over a batch's committed parts."""

    segments: tuple[Segment, ...] = ()
    completed: int = 0
    failed: int = 0
    size: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0


class BatchRecord(StoredRecord, frozen=True, kw_only=True, tag="batch"):
    endpoint: str
    completion_window: str
    expires: float
    metadata: dict[str, str] | None
    input_file: str
    input: Blob
    folder: str
    """Of its parts."""
    output_lifetime: float
    options: dict[str, str] = {}
    """Its jobs' options, as the headers spelled them."""
    key: tuple[str, float] | None = None
    """The name of the API key that made it, and when that key was created."""
    receipt: str | None = None
    """The id of its `IdempotencyRecord`."""

    lease: str = ""
    """The fence: a random token of the one run that may change the fields below."""
    lease_until: float = 0
    waiting_for: str | None = None

    total: int = 0
    """Its requests. 0 until the input has been validated."""
    last_line: int = 0
    """The number of its last request's line, by which its jobs can be found without the input."""
    models: dict[str, str] = {}
    """The full name of each model that the lines name. Those that name none are under the empty string."""
    progress: Progress = Progress()
    errors: tuple[BatchError, ...] = ()
    output_file: str | None = None
    error_file: str | None = None

    ending: Ending | None = None
    """How it will end. Once this is set, no more of its requests start. A cancel sets it with no lease."""
    started: float | None = None
    cancelling: float | None = None
    finalizing: float | None = None
    ended: float | None = None


class IdempotencyRecord(BaseRecord, frozen=True, kw_only=True, tag="idempotency"):
    """The batch that an Idempotency-Key stands for."""

    batch: str
    digest: str
    """Of the request that made it."""
