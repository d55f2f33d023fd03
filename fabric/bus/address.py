"""Where Redis is and how to log in, from a URL or from a caller's own client."""

import dataclasses
import os
import re
from typing import Any, Literal
from urllib.parse import parse_qsl, urlsplit

from redis.asyncio import Redis, RedisCluster
from redis.asyncio.connection import AbstractConnection, Connection, parse_url

from fabric.errors import InvalidRequest

DEFAULT_URL = "redis://127.0.0.1:6379"
Node = tuple[str, int]
Kind = Literal["single", "sentinel", "cluster"]

# Timeouts and retries are the link's own, and replies are RESP2 bytes whatever the caller's client uses.
_FIXED: dict[str, Any] = {"protocol": 2, "socket_timeout": None}
_LOGIN = ("username", "password", "credential_provider")
_KEPT = {"host", "port", "path", "db", "client_name", "connection_pool", *_LOGIN}
_TLS = {"ssl_ca_certs", "ssl_ca_path", "ssl_certfile", "ssl_keyfile", "ssl_password"}
_TLS |= {"ssl_cert_reqs", "ssl_check_hostname"}
_URL = re.compile(r"(?P<scheme>rediss?|unix)(\+(?P<kind>sentinel|cluster))?://(?P<rest>.*)", re.I | re.S)


@dataclasses.dataclass(frozen=True)
class Address:
    shown: str
    """For messages: it holds no password."""
    connection: type[AbstractConnection]
    options: dict[str, Any] = dataclasses.field(repr=False)
    kind: Kind = "single"
    seeds: tuple[Node, ...] = ()
    """Whom to ask where the primary is: the Sentinels, or some nodes of the Cluster."""
    service: str = ""
    sentinel_login: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)
    namespace: str = dataclasses.field(default_factory=lambda: os.environ.get("FABRIC_NAMESPACE") or "fabric")
    patience: float = 3
    """Seconds for which a call is tried again, once Redis has answered before."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[\w.:-]{1,64}", self.namespace, re.ASCII):
            raise InvalidRequest("A namespace is up to 64 letters, digits and the characters _ . : -")

    def dial(self, node: Node | None, *, sentinel: bool = False) -> AbstractConnection:
        options: dict[str, Any] = self.options | _FIXED | ({"host": node[0], "port": node[1]} if node else {})
        if "path" not in options:
            options["socket_keepalive"] = True
        if sentinel:
            options |= dict.fromkeys(_LOGIN) | {"db": 0} | self.sentinel_login
        return self.connection(**options)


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
    options = {key: value for key, value in given.items() if key in _KEPT or key.startswith("ssl_")}
    if isinstance(client, Redis):
        return Address("the given client's address", client.connection_pool.connection_class, options)
    seeds = tuple((node.host, int(node.port)) for node in client.nodes_manager.startup_nodes.values())
    return Address("the given client's address", given["connection_class"], options, "cluster", seeds)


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
    except ValueError:  # its message could quote part of a password
        raise InvalidRequest(
            "The Redis URL is malformed. Check its port, database and options. Percent-encode a password."
        ) from None

    connection = options.pop("connection_class", Connection)
    sentinel_login = {key: options.pop(f"sentinel_{key}", None) for key in ("username", "password")}
    known = {"db", "username", "password", "client_name", "path", *(_TLS if scheme == "rediss" else ())}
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
    return Address(shown, connection, options, kind, seeds, service, sentinel_login, **own)  # type: ignore[arg-type]
