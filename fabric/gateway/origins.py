"""Keeps other sites' pages out of the admin routes, which on a gateway with no keys trust whoever calls."""

import ipaddress
from urllib.parse import urlsplit

from aiohttp import web

from fabric.gateway.errors import Forbidden


def check(request: web.Request, *, has_key: bool) -> None:
    """Raises unless the request comes from the console, or from no page at all."""
    if _is_foreign(request):
        raise Forbidden("Another site's page cannot use the admin routes")
    if not (has_key or is_trusted(request)):
        raise Forbidden(
            "With no keys, the admin routes answer only at localhost or an IP address. "
            "To use a host name, make a key with `fabric keys create NAME --admin`"
        )


def is_trusted(request: web.Request) -> bool:
    """Whether a request with no key cannot be from another site's page."""
    return not _is_foreign(request) and _cannot_be_rebound(request.headers.get("Host", ""))


def _is_foreign(request: web.Request) -> bool:
    if site := request.headers.get("Sec-Fetch-Site"):  # a browser sends it only to HTTPS and loopback
        return site not in ("same-origin", "none")
    origin = request.headers.get("Origin")
    return (
        origin is not None and origin.partition("://")[2].lower() != request.headers.get("Host", "").lower()
    )


def _cannot_be_rebound(host: str) -> bool:
    """A site can point its own name at this address (DNS rebinding), and then has the same origin."""
    try:
        name = urlsplit(f"//{host}").hostname or "localhost"
        return name == "localhost" or bool(ipaddress.ip_address(name))
    except ValueError:
        return False
