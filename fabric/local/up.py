"""A fabric on one machine: Redis, a worker for each engine, and a gateway."""

import contextlib
import ipaddress
import os
import socket
import time
from collections.abc import Sequence
from typing import NoReturn
from urllib.parse import urlsplit

from fabric.errors import FabricError, InvalidRequest
from fabric.local import models, ollama, valkey
from fabric.local.console import say
from fabric.local.server import HOST, Server, fabric_command, free_port, listening
from fabric.processes import describe_exit
from fabric.sdk.blocking import Client
from fabric.worker.engine.engine import Engine

GRACE = 70
"""Seconds for the gateway, and then each worker, to stop: a little over their own grace period."""
JOIN_WAIT = 15
"""Seconds to wait for workers before starting the gateway, so that the first requests find their models."""


def run(
    redis_url: str,
    engines: Sequence[str],
    *,
    model: str | None,
    capacity: int | None,
    host: str,
    port: int,
    no_auth: bool,
    files: str | None,
) -> NoReturn:
    upstreams = [(f"The worker for {_address(url)}", url) for url in engines]
    _check_free(host, port)
    with contextlib.ExitStack() as stack:
        client = stack.enter_context(Client(redis_url))
        essential = []
        if address := _unused_loopback(redis_url):
            essential.append(stack.enter_context(valkey.serve(*address)))
            say(f"Started {essential[0].name} on port {address[1]}. It keeps nothing once this command ends.")
        existing = {worker.id for worker in client.workers()}
        if not engines:
            store, engine_port = models.store(model or models.default()), free_port()
            essential.append(stack.enter_context(ollama.serve(store, engine_port)))
            upstreams, capacity = [("The worker", f"http://{HOST}:{engine_port}")], capacity or ollama.SLOTS

        def start(name: str, *arguments: str, **settings: str) -> Server:
            # URLs may hold passwords, so they go in the environment: other users can read a command line.
            env = {**os.environ, "FABRIC_REDIS_URL": redis_url, **settings}
            argv = fabric_command(*arguments)
            return stack.enter_context(Server(name, argv, env=env, quiet=False, grace=GRACE))

        flags = ["--capacity", str(capacity)] if capacity else []
        workers = [start(name, "worker", *flags, FABRIC_ENGINE=url) for name, url in upstreams]
        served = _wait_for(workers, client, existing)

        port = port or free_port()
        flags = ["--no-auth"] if no_auth else []
        flags += ["--files", files] if files else []
        gateway = start("The gateway", "gateway", "--host", host, "--port", str(port), *flags)
        gateway.wait_until(lambda: listening(host, port))
        say(f"Serving {', '.join(served) or 'no model yet'}. Ctrl-C stops everything.")
        origin = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        say(f"The console is at {origin}/console")
        print(f"{origin}/v1", flush=True)
        _watch([*essential, gateway], workers)


def _address(url: str) -> str:
    """An engine's URL without its credentials. Raises if it is malformed."""
    with contextlib.closing(Engine(url)) as engine:
        return engine.address


def _check_free(host: str, port: int) -> None:
    try:
        family, *_, address = socket.getaddrinfo(host, port)[0]
        socket.create_server(address, family=family).close()
    except (OSError, UnicodeError) as error:
        raise InvalidRequest(f"Cannot listen on {host}:{port}: {error}. Try --host or --port.") from None


def _unused_loopback(url: str) -> tuple[str, int] | None:
    """Where to start a Redis for this URL: its address, if that is loopback, unused and needs no login."""
    parts = urlsplit(url)
    if parts.scheme != "redis" or parts.username or parts.password:
        return None
    name, port = parts.hostname or "localhost", parts.port or 6379
    host = HOST if name == "localhost" else name
    try:
        unused = ipaddress.ip_address(host).is_loopback and not listening(name, port)
    except ValueError:  # a name, not an address
        return None
    return (host, port) if unused else None


def _wait_for(workers: list[Server], client: Client, existing: set[str]) -> list[str]:
    """The models of the workers that are ready within JOIN_WAIT. Slower workers join later."""
    deadline = time.monotonic() + JOIN_WAIT
    while True:
        for worker in workers:
            worker.check()
        joined = [w for w in client.workers() if w.id not in existing and w.state == "ready"]
        if len(joined) >= len(workers) or time.monotonic() > deadline:
            return sorted({model for worker in joined for model in worker.models})
        time.sleep(0.05)


def _watch(essential: list[Server], workers: list[Server]) -> NoReturn:
    """Raises when an essential server dies, or the last worker does."""
    alive = set(workers)
    while alive:
        time.sleep(0.2)
        for server in essential:
            server.check()
        for worker in list(alive):
            if (status := worker.group.process.poll()) is not None:
                alive.remove(worker)
                say(f"{worker.name} {describe_exit(status)}.")
    raise FabricError("No worker is left.")
