"""Runs a gateway as a service: in this process, or in several that share one port."""

import asyncio
import itertools
import logging
import multiprocessing
import os
import signal
import socket
import tempfile
from collections.abc import Callable
from multiprocessing.process import BaseProcess

from fabric import service, tracing
from fabric.core.session import Session
from fabric.gateway import sockets
from fabric.gateway.files.store import open_store
from fabric.gateway.monitor import SHARED_METRICS
from fabric.gateway.server import Gateway, load_pipelines
from fabric.gateway.settings import GatewaySettings

log = logging.getLogger("fabric.gateway")


async def serve(settings: GatewaySettings, redis: str | None) -> None:
    gateway = Gateway(settings, redis)
    _on_signals(gateway.stop, gateway.stop_now)
    await gateway.run()


class PreforkServer:
    """Keeps `count` gateway processes running. They share their metrics, so any one can be scraped."""

    def __init__(self, settings: GatewaySettings, redis: str | None, count: int, *, json_logs: bool) -> None:
        self._settings = settings
        self._redis = redis
        self._count = count
        self._json_logs = json_logs
        self._listeners: list[socket.socket] = []
        self._children: set[BaseProcess] = set()
        self._stopping = False

    async def run(self) -> None:
        # Whatever would stop a child from starting is found here first, and said once.
        load_pipelines(self._settings)
        open_store(self._settings.files).close()
        async with Session(self._redis) as session:
            with await sockets.bind_checked(self._settings, session) as probe:
                host, port = probe.getsockname()[:2]
        self._listeners = [sockets.bind(host, port, shared=True) for _ in range(self._count)]
        _on_signals(self._stop, lambda: self._signal_children(signal.SIGQUIT))
        with tempfile.TemporaryDirectory(prefix="fabric-metrics-") as os.environ[SHARED_METRICS]:
            async with asyncio.TaskGroup() as group:
                for listener in self._listeners:
                    group.create_task(self._keep_running(listener))

    def _stop(self) -> None:
        self._stopping = True
        for listener in self._listeners:
            listener.close()  # left open, it would take connections after its child has exited
        self._signal_children(signal.SIGTERM)

    def _signal_children(self, number: int) -> None:
        for child in self._children:
            if child.pid and child.is_alive():
                os.kill(child.pid, number)

    async def _keep_running(self, listener: socket.socket) -> None:
        while not self._stopping:
            args = (self._settings, self._redis, listener, self._json_logs)
            child = multiprocessing.get_context("spawn").Process(target=_child, args=args)
            child.start()
            self._children.add(child)
            await _wait_for_exit(child)
            self._children.remove(child)
            child.join()
            if not self._stopping:
                log.warning("a process ended; starting another", extra={"fields": {"status": child.exitcode}})
                await asyncio.sleep(1)


def _child(settings: GatewaySettings, redis: str | None, listener: socket.socket, json_logs: bool) -> None:
    async def main() -> None:
        gateway = Gateway(settings, redis)
        # A terminal or systemd signals every process, so one stop may be heard twice here.
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, gateway.stop)
        asyncio.get_running_loop().add_signal_handler(signal.SIGQUIT, gateway.stop_now)
        parent = multiprocessing.parent_process()
        assert parent is not None
        async with asyncio.TaskGroup() as group:
            orphaned = group.create_task(_wait_for_exit(parent))
            orphaned.add_done_callback(lambda _: gateway.stop())
            await gateway.run(listener)
            orphaned.cancel()

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    service.log_to_stderr(as_json=json_logs)
    tracing.start("fabric-gateway")
    service.run(main())


def _on_signals(first: Callable[[], None], later: Callable[[], None]) -> None:
    """Calls `first` on SIGTERM or Ctrl-C, and `later` on each one after that."""
    actions = itertools.chain([first], itertools.repeat(later))
    for number in signal.SIGTERM, signal.SIGINT:
        asyncio.get_running_loop().add_signal_handler(number, lambda: next(actions)())


async def _wait_for_exit(process: BaseProcess) -> None:
    loop, ended = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(process.sentinel, ended.set)
    try:
        await ended.wait()
    finally:
        loop.remove_reader(process.sentinel)
