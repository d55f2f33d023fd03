"""The simulated engine itself: it routes requests, and takes a test's commands."""

import asyncio
import functools
from collections import deque
from typing import Any, TypeVar

from fabric.errors import InvalidRequest
from fabric.testing import _api, _dialects
from fabric.testing._handshake import Handshakes
from fabric.testing._http import HOST, Connection
from fabric.testing._replies import FixedReply, GeneratedReply, PacedReply
from fabric.testing._responses import Conversations
from fabric.testing._scheduler import INJECTED, Generation, Scheduler, Transfer
from fabric.testing._types import (
    TOKENIZER_ROUTES,
    ErrorStatus,
    Fault,
    Received,
    ReplyRule,
    Rule,
    Settings,
    checked,
)

CONTROL = "/_sim/"
_REMEMBERED = 1000  # requests, so that a soak does not grow
_WAKE_CHECK = 0.1  # seconds between a waiting probe's looks at whether the engine still sleeps
R = TypeVar("R", bound=Rule)


class SimulatedServer:
    def __init__(self, settings: Settings) -> None:
        self.dead = asyncio.Event()
        self._scheduler = Scheduler(settings, self.die, self.terminate)
        self._conversations: Conversations = {}
        self._handshakes = Handshakes()
        self._listeners: list[asyncio.Server] = []
        self._connections: set[Connection] = set()
        self._received: deque[Received] = deque(maxlen=_REMEMBERED)
        self._faults: list[Fault] = []
        self._reply_rules: list[ReplyRule] = []

    @property
    def settings(self) -> Settings:
        return self._scheduler.settings

    async def listen(self) -> None:
        connect = functools.partial(Connection, self._handle, self._connections)
        loop, engine = asyncio.get_running_loop(), self.settings
        try:
            self._listening("port", await loop.create_server(connect, HOST, engine.port, backlog=4096))
            if engine.role != "mixed":
                link = await asyncio.start_server(self._handshakes.accept, HOST, engine.link_port)
                self._listening("link_port", link)
        except OSError as error:
            self.die()
            raise InvalidRequest(f"Simulated engine: {error.strerror}") from None

    def _listening(self, setting: str, listener: asyncio.Server) -> None:
        self._listeners.append(listener)
        self._scheduler.settings = self.settings.changed({setting: listener.sockets[0].getsockname()[1]})

    def terminate(self) -> None:
        """Stops listening and leaves open requests silent, as vLLM does on SIGTERM."""
        self._scheduler.stop()
        self._handshakes.close()
        for listener in self._listeners:
            listener.close()
        for connection in list(self._connections):
            if connection.idle:
                connection.close()

    def die(self) -> None:
        """Drops every connection and stops listening, as the death of its process would."""
        self.terminate()
        for connection in list(self._connections):
            connection.close()
        self.dead.set()

    def control(self, action: str, details: dict[str, Any]) -> object:
        match action:
            case "configure":
                self._scheduler.settings = self.settings.changed(details)
                self._scheduler.admit()
                return self.settings
            case "inject":
                self._faults.append(checked(details, Fault))
            case "reply":
                self._reply_rules.append(checked(details, ReplyRule))
            case "release":
                if not (tokens := details.get("tokens")):
                    self._faults = [fault for fault in self._faults if fault.kind != "hold"]
                self._scheduler.release(tokens)
            case "clear":
                self._faults.clear()
                self._reply_rules.clear()
            case "stats":
                return self._scheduler.stats()
            case "requests":
                return list(self._received)
            case _:
                raise InvalidRequest(f"Simulated engine: no action is called {action!r}")
        return None

    def _handle(self, request: Received, connection: Connection) -> None:
        try:
            if request.route.startswith(CONTROL):
                connection.reply(
                    self.control(request.route.removeprefix(CONTROL), _api.json_object(request.body or b"{}"))
                )
            elif request.method == "POST":
                self._post(request, connection)
            else:
                self._get(request, connection)
        except (ErrorStatus, InvalidRequest) as error:
            status = error.status if isinstance(error, ErrorStatus) else 400
            connection.reply(_api.error_body(request.route, str(error), status), status)

    def _authorize(self, request: Received) -> None:
        key = self.settings.api_key
        if (
            key
            and request.route.startswith("/v1")
            and request.headers.get("authorization") != f"Bearer {key}"
        ):
            raise ErrorStatus("wrong API key", 401)

    def _get(self, request: Received, connection: Connection) -> None:
        self._scheduler.counts.checks += 1
        self._authorize(request)
        if script := _take(self._reply_rules, request):
            connection.begin(script.status, script.content_type)
            connection.write(b"".join(script.pieces), last=True)
            return
        page, status = _dialects.pages(self.settings).get(request.route), 200
        if page is None:
            raise ErrorStatus("no such route", 404)
        if not self.settings.healthy:
            status = _dialects.unhealthy_status(self.settings)
            page = _dialects.error_body("not ready", status)
        asyncio.get_running_loop().call_later(self.settings.health_delay, connection.reply, page, status)

    def _post(self, request: Received, connection: Connection) -> None:
        counts = self._scheduler.counts
        if _api.is_probe(request):
            counts.probes += 1
            self._authorize(request)
            self._answer_probe(self._reply_to(request)[0], connection)
            return
        if request.route in TOKENIZER_ROUTES:
            counts.tokenizations += 1
            if not any(rule.route == request.route for rule in (*self._faults, *self._reply_rules)):
                _send_at_once(self._reply_to(request)[0], connection)
                return
        else:
            counts.requests += 1
            self._received.append(request)
        self._authorize(request)
        fault = _take(self._faults, request)
        if fault and fault.kind == "status":
            error = _api.error_body(request.route, INJECTED, fault.status)
            refuse = functools.partial(connection.reply, error, fault.status, fault.retry_after)
            asyncio.get_running_loop().call_later(fault.delay, refuse)
        elif script := _take(self._reply_rules, request):
            scripted = FixedReply(script.pieces, script.content_type, script.status)
            self._scheduler.add(Generation(connection, scripted, fault))
        else:
            reply, transfer = self._reply_to(request)
            self._scheduler.add(Generation(connection, reply, fault, transfer))

    def _answer_probe(self, reply: PacedReply, connection: Connection) -> None:
        if self.settings.sleeping:
            asyncio.get_running_loop().call_later(_WAKE_CHECK, self._answer_probe, reply, connection)
            return
        if self._scheduler.needs_load(reply.model):
            self._scheduler.swap_in(reply.model)
        _send_at_once(reply, connection)

    def _reply_to(self, request: Received) -> tuple[PacedReply, Transfer | None]:
        engine = self.settings
        reply = _api.reply_to(engine, request, self._conversations)
        if engine.role == "mixed" or not isinstance(reply, GeneratedReply):
            return reply, None
        with _api.refusing_malformed():
            return reply, self._handshakes.leg(engine, request, reply)


def _send_at_once(reply: PacedReply, connection: Connection) -> None:
    """For requests that take no slot and meet no fault."""
    connection.begin(reply.status, reply.content_type)
    connection.write(b"".join(next(reply.pieces) for _ in range(reply.steps)) + reply.ending(0), last=True)


def _take(rules: list[R], request: Received) -> R | None:
    """The oldest rule that matches, used up by one."""
    for place, rule in enumerate(rules):
        if rule.matches(request):
            if rule.times == 1:
                del rules[place]
            elif rule.times:
                rule.times -= 1
            return rule
    return None
