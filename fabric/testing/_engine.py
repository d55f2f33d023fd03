"""The handle that a test holds. The engine runs on a thread or in a process, and is steered alike."""

import asyncio
import contextlib
import http.client
import subprocess
import sys
from typing import Any, Self

import msgspec
from anyio.from_thread import start_blocking_portal

from fabric.errors import EngineError, InvalidRequest
from fabric.testing._http import HOST, JSON, SSE
from fabric.testing._server import CONTROL, SimulatedServer
from fabric.testing._types import Fault, FaultKind, Received, ReplyRule, Settings, Stats, checked


class _InThread:
    pid = None

    def __init__(self, settings: Settings) -> None:
        with contextlib.ExitStack() as stack:
            self._portal = stack.enter_context(start_blocking_portal())
            self._server = self._portal.call(SimulatedServer, settings)
            self._portal.call(self._server.listen)
            self._stack: contextlib.ExitStack | None = stack.pop_all()

    def send(self, action: str, details: object) -> object:
        if self._stack is None:  # a dead engine can still be asked what it saw
            return self._server.control(action, msgspec.to_builtins(details))
        return self._portal.call(self._server.control, action, msgspec.to_builtins(details))

    def kill(self) -> None:
        if self._stack:
            self._portal.call(self._server.die)
            self._portal.call(asyncio.sleep, 0)  # sockets close on the loop's next turn
            self._stack.close()
            self._stack = None


class _InSubprocess:
    def __init__(self, settings: Settings) -> None:
        command = [sys.executable, "-m", "fabric.testing", "--tethered"]
        for name, value in msgspec.structs.asdict(settings).items():
            flag = f"--{name.replace('_', '-')}"
            command += [flag, *value] if isinstance(value, tuple) else [f"{flag}={value}"]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.pid = self._process.pid
        assert self._process.stdout
        self._address = self._process.stdout.readline().strip().removeprefix("http://")
        if not self._address:
            self.kill()
            raise InvalidRequest("Simulated engine: it did not start; its standard error says why")

    def send(self, action: str, details: object) -> object:
        with contextlib.closing(http.client.HTTPConnection(self._address, timeout=60)) as connection:
            try:
                connection.request("POST", CONTROL + action, msgspec.json.encode(details))
                return msgspec.json.decode(connection.getresponse().read())
            except OSError as error:
                raise EngineError(f"Simulated engine: its process does not answer: {error}") from None

    def kill(self) -> None:
        with self._process:
            self._process.kill()


class SimulatedEngine:
    """An OpenAI-style LLM server on a loopback port, for the length of a `with` block.

    It runs on a thread, or with `process=True` in a process of its own, which can be frozen and
    measured. Every method returns at once, so they are safe to call from a coroutine. The settings are
    those that `python -m fabric.testing --help` lists.
    """

    def __init__(self, *, process: bool = False, **settings: Any) -> None:
        self.settings = checked(settings, Settings)
        self._host_type = _InSubprocess if process else _InThread
        self._host: _InThread | _InSubprocess | None = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.settings.port}"

    @property
    def pid(self) -> int | None:
        """Its process, if it has one of its own."""
        return self._host.pid if self._host else None

    def start(self) -> None:
        """Starts it afresh, on the same port as before: no counts, no faults, an empty cache."""
        self.kill()
        self._host = self._host_type(self.settings)
        self.configure()

    def kill(self) -> None:
        """Drops every connection without a word, and stops listening."""
        if self._host:
            self._host.kill()

    def configure(self, **settings: Any) -> None:
        """Changes settings while it runs, such as `models`, `pace` or `healthy`."""
        self.settings.changed(settings)
        self.settings = msgspec.convert(self._send("configure", settings), Settings)

    def inject(
        self,
        kind: FaultKind,
        *,
        after: int = 0,
        status: int = 500,
        times: int | None = 1,
        when: str = "",
        route: str | None = None,
        delay: float = 0,
        retry_after: int | None = None,
    ) -> None:
        """Spoils the next `times` requests (None: all) whose body holds `when`, after so many tokens.

        status  refuses the request with `status`, after `delay` seconds and with any `retry_after`
        error   sends an error event with `status` as its code (unstreamed, that status)
        cut     drops the connection
        end     ends the reply cleanly, with no finish reason
        hold    stalls until `release`
        crash   kills the whole engine
        term    closes the port and leaves every open request silent, as SIGTERM does to vLLM

        A request takes the oldest fault that matches it, and no other. An answer shorter than `after`
        meets its fault after its last token.
        """
        fault = {"kind": kind, "after": after, "status": status, "times": times, "when": when, "route": route}
        self._send("inject", checked(fault | {"delay": delay, "retry_after": retry_after}, Fault))

    def release(self, tokens: int | None = None) -> None:
        """Ends every hold, or moves each on by so many tokens."""
        self._send("release", {"tokens": tokens})

    def reply(
        self,
        *pieces: bytes | str,
        status: int = 200,
        content_type: str | None = None,
        times: int | None = 1,
        when: str = "",
        route: str | None = None,
    ) -> None:
        """Answers the next `times` matching requests with these exact bytes, on any route.

        Each piece is written, and counted by faults, as a token is. Without `route` it matches any POST.
        The content type defaults to an event stream if the bytes start with `data:`, and else to JSON.
        """
        data = [piece.encode() if isinstance(piece, str) else piece for piece in pieces]
        content_type = content_type or (SSE if b"".join(data).startswith(b"data:") else JSON)
        script = {"pieces": data, "status": status, "content_type": content_type}
        self._send("reply", checked(script | {"times": times, "when": when, "route": route}, ReplyRule))

    def clear(self) -> None:
        """Forgets the faults and replies that no request has taken."""
        self._send("clear", {})

    def stats(self) -> Stats:
        return msgspec.convert(self._send("stats", {}), Stats)

    def requests(self) -> list[Received]:
        """The last thousand POST requests, oldest first, without continuation probes."""
        return msgspec.convert(self._send("requests", {}), list[Received])

    def _send(self, action: str, details: object) -> object:
        if not self._host:
            raise InvalidRequest("Simulated engine: start it first, or use it in a `with` block")
        return self._host.send(action, details)
