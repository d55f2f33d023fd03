"""Lets pages from chosen origins call the gateway."""

from collections.abc import Iterable

from fabric.gateway.exchange import Exchange


class Cors:
    def __init__(self, origins: Iterable[str]) -> None:
        self._origins = frozenset(origin.lower().rstrip("/") for origin in origins)

    def answers(self, exchange: Exchange) -> bool:
        """Adds the headers that the page's origin is due. True if that was all it asked for."""
        if not self._origins:
            return False
        exchange.add_header("Vary", "Origin")
        origin = "*" if "*" in self._origins else exchange.headers.get("Origin", "")
        if origin not in self._origins:
            return False
        exchange.add_header("Access-Control-Allow-Origin", origin)
        if exchange.method != "OPTIONS":
            exchange.add_header("Access-Control-Expose-Headers", "X-Fabric-Job-Id, Retry-After, Location")
            return False
        # A wildcard would not cover Authorization, and client libraries add headers of their own.
        wanted = exchange.headers.get("Access-Control-Request-Headers", "")
        if wanted and wanted.isprintable():
            exchange.add_header("Access-Control-Allow-Headers", wanted)
        exchange.add_header("Access-Control-Allow-Methods", "GET, POST, DELETE")
        exchange.add_header("Access-Control-Max-Age", "600")
        exchange.send(204)
        return True
