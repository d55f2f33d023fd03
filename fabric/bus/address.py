"""Where Redis is and how to log in, from a URL or from a caller's own client."""

import dataclasses
import os
import re
from collections.abc import Awaitable, Callable
from typing import Any, Literal
from urllib.parse import parse_qsl, urlsplit

from redis.asyncio import Redis, RedisCluster, SentinelConnectionPool, SSLConnection
from redis.asyncio.connection import parse_url

from fabric.bus import tls
from fabric.bus.tls import TlsSettings
from fabric.errors import InvalidRequest

DEFAULT_URL = "redis://127.0.0.1:6379"
ACCEPTABLE_RISKS = ("no-aof", "no-info")
"""The warnings that `?accept=` silences, for a managed Redis on which they cannot be put right."""

Node = tuple[str, int]
Kind = Literal["single", "sentinel", "cluster"]

_URL_OPTIONS = {"db", "username", "password", "client_name", "path"}
# A caller's timeouts, retries and protocol are left out: the pool has its own, and speaks RESP2.
_BORROWED_OPTIONS = {"host", "port", "credential_provider", *_URL_OPTIONS}
_URL = re.compile(r"(?P<scheme>rediss?|unix)(\+(?P<kind>sentinel|cluster))?://(?P<rest>.*)", re.I | re.S)


@dataclasses.dataclass(frozen=True)
class Address:
    shown: str
    """For messages: it holds no password."""
    options: dict[str, Any] = dataclasses.field(repr=False)
    """Where to connect and how to log in, under redis-py's names."""
    tls: TlsSettings | None = dataclasses.field(default=None, repr=False)
    kind: Kind = "single"
    seeds: tuple[Node, ...] = ()
    """Whom to ask where the primary is: the Sentinels, or some nodes of the Cluster."""
    service: str = ""
    """The name under which the Sentinels know the primary."""
    sentinel_login: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)
    find_primary: Callable[[], Awaitable[Node]] | None = None
    """Set for a caller's client that came from redis-py's `Sentinel.master_for`."""
    namespace: str = dataclasses.field(default_factory=lambda: os.environ.get("FABRIC_NAMESPACE") or "fabric")
    patience: float = 3
    """Seconds for which a call is tried again, once Redis has answered before."""
    accepted_risks: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[\w.:-]{1,64}", self.namespace, re.ASCII):
            raise InvalidRequest("A namespace is up to 64 letters, digits and the characters _ . : -")
        if not self.accepted_risks.issubset(ACCEPTABLE_RISKS):
            raise InvalidRequest(f"The Redis URL's accept option takes: {', '.join(ACCEPTABLE_RISKS)}.")

    async def credentials(self, *, sentinel: bool = False) -> tuple[str, ...]:
        """The arguments of AUTH, if any. A provider is asked for each connection, since tokens expire."""
        login = self.sentinel_login if sentinel else self.options
        if provider := login.get("credential_provider"):
            return tuple(await provider.get_credentials_async())
        if login.get("username"):
            return login["username"], login.get("password") or ""
        return (login["password"],) if login.get("password") else ()


def parse(redis: str | Redis | RedisCluster | None, name: str | None = None) -> Address:
    if isinstance(redis, Redis | RedisCluster):
        address = _borrow(redis)
    elif isinstance(redis, str | None):
        address = _parse_url((redis or os.environ.get("FABRIC_REDIS_URL") or DEFAULT_URL).strip())
    else:
        given = f"{type(redis).__module__}.{type(redis).__name__}".removeprefix("builtins.")
        raise InvalidRequest(f"Give a Redis URL or a redis.asyncio client, not a {given}.")
    if name:
        address.options["client_name"] = re.sub(r"[^!-~]", "_", name)  # Redis allows nothing else
    return address


def _borrow(client: Redis | RedisCluster) -> Address:
    """The bus opens connections of its own with the client's settings, and leaves the client alone."""
    given: dict[str, Any] = client.get_connection_kwargs()
    options = {key: value for key, value in given.items() if key in _BORROWED_OPTIONS}
    shown = "the given client's address"
    if isinstance(client, Redis):
        pool = client.connection_pool
        secure = tls.parse(given) if issubclass(pool.connection_class, SSLConnection) else None
        find_primary = pool.get_master_address if isinstance(pool, SentinelConnectionPool) else None
        return Address(shown, options, secure, find_primary=find_primary)
    secure = tls.parse(given) if issubclass(given["connection_class"], SSLConnection) else None
    seeds = tuple((node.host, int(node.port)) for node in client.nodes_manager.startup_nodes.values())
    return Address(shown, options, secure, "cluster", seeds)


def _parse_url(url: str) -> Address:
    if not (match := _URL.fullmatch(url)):
        raise InvalidRequest(
            "A Redis URL starts with redis://, rediss://, unix://, redis+sentinel:// or redis+cluster://."
        )
    scheme, kind = match["scheme"].lower(), (match["kind"] or "single").lower()
    try:
        parts = urlsplit(f"{scheme}://{match['rest'].replace('[', '%5B').replace(']', '%5D')}")
        login, _, hosts = parts.netloc.rpartition("@")
        hosts = hosts.replace("%5B", "[").replace("%5D", "]")
        nodes = [urlsplit(f"//{host}") for host in hosts.split(",")]
        port = 26379 if kind == "sentinel" else 6379
        seeds = tuple((node.hostname or "127.0.0.1", node.port or port) for node in nodes)
        service, _, db = parts.path[1:].partition("/") if kind == "sentinel" else ("", "", parts.path[1:])
        if "@" in parts.path or parts.fragment or (scheme != "unix" and db and not db.isdigit()):
            raise ValueError
        parse_qsl(parts.query, strict_parsing=True)
        options: dict[str, Any] = dict(parse_url(f"{scheme}://{login}@/{db}?{parts.query}"))
        own: dict[str, Any] = {"namespace": options.pop("namespace")} if "namespace" in options else {}
        own |= {"patience": float(options.pop("patience"))} if "patience" in options else {}
        own |= {"accepted_risks": frozenset(options.pop("accept").split(","))} if "accept" in options else {}
    except ValueError:  # its message could quote part of a password
        raise InvalidRequest(
            "The Redis URL is malformed. Check its port, database and options. Percent-encode a password."
        ) from None

    options.pop("connection_class", None)
    sentinel_login = {key: options.pop(f"sentinel_{key}", None) for key in ("username", "password")}
    known = {*_URL_OPTIONS, *(tls.OPTIONS if scheme == "rediss" else ())}
    if unknown := sorted(options.keys() - known):
        raise InvalidRequest(f"The Redis URL has an option that {scheme}:// does not take: {unknown[0]}.")
    if scheme == "unix" and not parts.path:
        raise InvalidRequest("Name the socket: unix:///PATH.")
    if kind == "sentinel" and not service:
        raise InvalidRequest("Name the primary that the Sentinels watch: redis+sentinel://HOST:PORT/NAME.")
    if kind == "single" and len(seeds) > 1:
        raise InvalidRequest("Several hosts need redis+sentinel:// or redis+cluster://.")
    if kind == "single" and scheme != "unix":
        options["host"], options["port"] = seeds[0]
    shown = f"{url.partition('://')[0]}://{hosts}{parts.path}"
    secure = tls.parse(options) if scheme == "rediss" else None
    return Address(shown, options, secure, kind, seeds, service, sentinel_login, **own)  # type: ignore[arg-type]
