"""What can be set on a gateway."""

import math
import re

from msgspec import Struct

from fabric.errors import InvalidRequest

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+/?", re.IGNORECASE | re.ASCII)


class GatewaySettings(Struct, frozen=True, kw_only=True):
    host: str = "127.0.0.1"
    port: int = 8080
    no_auth: bool = False
    """Allows an address beyond loopback while the fabric has no keys."""
    cors_origins: tuple[str, ...] = ()
    max_body: int = 32 * 2**20
    max_buffered: int | None = None
    """Bytes of request bodies in memory at once. See `buffer_limit` for the default."""
    max_connections: int = 20_000
    tenant_share: float = 0.5
    """How much one tenant may take of the requests and bytes that other tenants leave."""
    idle_timeout: float = 65
    """Seconds for a connection to send a request's headers. Load balancers commonly reuse one for 60."""
    send_timeout: float = 30
    """Seconds for which a client may read nothing of a reply that is waiting for it."""
    keep_alive: float = 10
    """The longest silence in a stream of events, in seconds."""
    keep_alive_after: float = 20
    """Seconds that a stream's status line waits for the first output of a running job."""
    keep_alive_queued: bool = False
    """Whether `keep_alive_after` also applies to a job that is still queued."""
    grace: float = 60
    tenant_metrics: bool = True
    """Whether /metrics, which needs no key, shows each tenant's usage."""
    pipelines: tuple[str, ...] = ()
    """Each as NAME=module:attribute."""
    files: str | None = None
    """Where files are kept: a folder, or s3://BUCKET/PREFIX. By default, a folder of the user's."""
    max_file: int = 2**30
    file_quota: int = 20 * 2**30
    """Bytes of one tenant's files, with its batches' output."""
    file_expiry: float = 30 * 86_400
    """Seconds for which a file is kept, unless its owner asks for less."""

    @property
    def buffer_limit(self) -> int:
        """By default 512 MiB, or more if a tenant could not otherwise send two of the largest bodies."""
        if self.max_buffered is not None:
            return self.max_buffered
        return max(512 * 2**20, math.ceil(2 * self.max_body / self.tenant_share))

    def __post_init__(self) -> None:
        if not 0 <= self.port <= 65_535:
            raise InvalidRequest("The port must be between 0 and 65535")
        if self.max_body < 1 or not 0 < self.keep_alive < math.inf:
            raise InvalidRequest("The body limit and the keep-alive time must be above 0")
        if not (0 < self.idle_timeout < math.inf and 0 < self.send_timeout < math.inf):
            raise InvalidRequest("--idle-timeout and --send-timeout must be above 0")
        if not (self.grace >= 0 and self.keep_alive_after >= 0):
            raise InvalidRequest("--grace and --keep-alive-after must be 0 seconds or more")
        if not 0 < self.tenant_share <= 1:
            raise InvalidRequest("--tenant-share must be above 0 and at most 1")
        if self.max_connections * self.tenant_share < 2:
            raise InvalidRequest("A tenant's share of --max-connections must be at least 2")
        if self.buffer_limit * self.tenant_share < self.max_body:
            raise InvalidRequest("A tenant's share of --max-buffered must be at least --max-body")
        if self.max_file < 1 or self.file_quota < 1:
            raise InvalidRequest("--max-file and --file-quota must be above 0")
        if not 0 < self.file_expiry <= 3650 * 86_400:
            raise InvalidRequest("--file-expiry must be above 0 seconds, and at most ten years")
        for origin in self.cors_origins:
            if not _ORIGIN.fullmatch(origin):
                raise InvalidRequest(f"{origin!r} is not an origin, such as https://app.example.com or *")
