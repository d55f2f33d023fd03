"""Keeps other sites' pages out of the admin routes, which on a gateway with no keys trust whoever calls."""

import ipaddress
from urllib.parse import urlsplit

from aiohttp import web

from fabric.gateway.errors import Forbidden


def check(request: web.Request, *, has_key: bool) -> None:
    """Raises unless the request comes from the console, or from no page at all."""
    host, origin = request.headers.get("Host", ""), request.headers.get("Origin")
    if site := request.headers.get("Sec-Fetch-Site"):
        foreign = site not in ("same-origin", "none")
    else:  # a browser sends that header only to HTTPS and loopback addresses
        foreign = origin is not None and origin.partition("://")[2].lower() != host.lower()
    if foreign:
        raise Forbidden("Another site's page cannot use the admin routes")
    # A site can point its own name at this address (DNS rebinding), and then has the same origin.
    if not has_key and not _cannot_be_rebound(host):
        raise Forbidden(
            "With no keys, the admin routes answer only at localhost or an IP address. "
            "To use a host name, make a key with `fabric keys create NAME --admin`"
        )


def _cannot_be_rebound(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or "localhost"
        return name == "localhost" or bool(ipaddress.ip_address(name))
    except ValueError:
        return False
