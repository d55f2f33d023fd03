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
    keep_alive: float = 10
    """The longest silence in a stream of events, in seconds."""
    grace: float = 60
    pipelines: tuple[str, ...] = ()
    """Each as NAME=module:attribute."""

    def __post_init__(self) -> None:
        if not 0 <= self.port <= 65_535:
            raise InvalidRequest("The port must be between 0 and 65535")
        if self.max_body < 1 or not 0 < self.keep_alive < math.inf:
            raise InvalidRequest("The body limit and the keep-alive time must be above 0")
        if not self.grace >= 0:
            raise InvalidRequest("The grace period must be 0 seconds or more")
        for origin in self.cors_origins:
            if not _ORIGIN.fullmatch(origin):
                raise InvalidRequest(f"{origin!r} is not an origin, such as https://app.example.com or *")
