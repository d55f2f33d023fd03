"""What the SDK and a gateway say to each other over HTTP. docs/gateway.md describes the routes.

A caller names each call with a random token, and the job's id follows from that. So a request that is
repeated, through any gateway, finds the job of the first. The reply is a stream of frames, each a length
of four bytes and that much MessagePack: `Opened`, then `Began` and `Output` if there is any, and `Ended`.
An empty frame is a heartbeat, and `Stalled` takes its place while the gateway is out of touch with Redis.
"""

import secrets
from collections.abc import Sequence
from typing import Annotated, TypeAlias

import msgspec
from msgspec import Meta, Struct

from fabric.bus.batcher import MAX_ITEMS
from fabric.errors import InvalidRequest, StreamInterrupted
from fabric.jobs import Head, JobResult, Name
from fabric.sdk.refusals import Refusal

JOBS = "/v1/sdk/jobs"
LEAVE = "/v1/sdk/leave"
FLEET = "/v1/sdk/fleet"
MODEL = "/v1/sdk/model"
CALLER = "X-Fabric-Caller"
REPEAT = "X-Fabric-Repeat"
FRAMES = "application/vnd.fabric.frames"

HEARTBEAT = bytes(4)
HEARTBEAT_SECONDS = 2.0

TOKEN = "[0-9A-Za-z_-]{16,128}"


def new_token() -> str:
    return secrets.token_hex(16)


def requires_text(requires: Sequence[str]) -> str:
    """With commas between them, as a gateway reads them."""
    for name in requires:
        if "," in name or name != name.strip():
            raise InvalidRequest(
                f"Over HTTP a capability has no comma, and no space at either end: {name!r:.80}. "
                "Give each one separately."
            )
    return ",".join(requires)


class ModelQuery(Struct, kw_only=True):
    route: Name
    model: Name | None = None


class JobQuery(ModelQuery, kw_only=True):
    stream: bool = False
    options: Annotated[str, Meta(description="A JSON object of job options, each as text")] = "{}"


class FeedQuery(Struct):
    after: str | None = None


class Accepted(Struct, omit_defaults=True):
    id: str
    stream_url: str
    warning: str | None = None


class Cancellation(Struct):
    reason: str = ""


class CallerLeave(Struct):
    caller: Annotated[str, Meta(pattern=f"^{TOKEN}$")]
    job: str | None = None


Leaves = Annotated[list[CallerLeave], Meta(max_length=MAX_ITEMS)]


class Opened(Struct, array_like=True, tag=0):
    job_id: str
    model: str
    route: str
    streamed: bool


class Began(Struct, array_like=True, tag=1):
    head: Head
    headers: dict[str, str]
    """Those that an ordinary reply would have for it."""


class Output(Struct, array_like=True, tag=2):
    attempt: str
    data: bytes


class Failure(Struct, array_like=True):
    """An error, also as an ordinary client would get it: a reply before any output, or an event after."""

    refusal: Refusal
    status: int
    headers: dict[str, str]
    body: bytes
    event: bytes


class Ended(Struct, array_like=True, tag=3):
    outcome: JobResult | None
    """None if the failure is not the job's own, as when the gateway shuts down."""
    failure: Failure | None = None

    @property
    def is_outage(self) -> bool:
        """Whether the job goes on, for another gateway to read."""
        return self.outcome is None and self.failure is not None and self.failure.status == 503


class Stalled(Struct, array_like=True, tag=4):
    """The caller should move if another gateway has the job.

    Until then it stays, since this gateway holds the job's deadline and can submit it again if Redis lost it.
    """


JOB_GONE = Refusal(
    "The job is gone: no gateway read it for longer than `caller_grace`, or Redis lost it. "
    "Send the request again.",
    StreamInterrupted.code,
)
"""What it means when a gateway does not know the attached job that a caller comes back for."""

Frame: TypeAlias = Opened | Began | Output | Ended | Stalled

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Frame).decode


def encode(frame: Frame) -> bytes:
    data = _encode(frame)
    return len(data).to_bytes(4) + data


class FrameDecoder:
    def __init__(self) -> None:
        self._rest = bytearray()

    def feed(self, data: bytes) -> list[Frame]:
        """The frames that this read completes, without the heartbeats."""
        rest, frames = self._rest, []
        rest += data
        while len(rest) >= 4 and len(rest) >= (end := 4 + int.from_bytes(rest[:4])):
            if end > 4:
                frames.append(_decode(rest[4:end]))
            del rest[:end]
        return frames
