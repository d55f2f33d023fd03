"""The simulated engine itself: it routes requests, and takes a test's orders."""

import asyncio
import functools
from collections import deque
from typing import Any, TypeVar

import msgspec

from fabric.errors import InvalidRequest
from fabric.fleet import find_model
from fabric.protocol import routes
from fabric.testing import _dialects
from fabric.testing._answers import PROBE, Answer, Canned, Completion, embeddings
from fabric.testing._handshake import Handshakes
from fabric.testing._http import HOST, Connection
from fabric.testing._scheduler import Generation, Scheduler, Transfer
from fabric.testing._types import Fault, Received, Refused, Rule, Script, Settings, checked

CONTROL = "/_sim/"
_REMEMBERED = 1000  # requests, so that a soak does not grow
R = TypeVar("R", bound=Rule)


class Server:
    def __init__(self, settings: Settings) -> None:
        self.dead = asyncio.Event()
        self._scheduler = Scheduler(settings, self.die)
        self._handshakes = Handshakes()
        self._listeners: list[asyncio.Server] = []
        self._connections: set[Connection] = set()
        self._received: deque[Received] = deque(maxlen=_REMEMBERED)
        self._faults: list[Fault] = []
        self._scripts: list[Script] = []

    @property
    def settings(self) -> Settings:
        return self._scheduler.settings

    async def listen(self) -> None:
        connect = functools.partial(Connection, self._handle, self._connections)
        loop, engine = asyncio.get_running_loop(), self.settings
        try:
            self._listening("port", await loop.create_server(connect, HOST, engine.port, backlog=4096))
            if engine.role != "mixed":
                link = await asyncio.start_server(self._handshakes.welcome, HOST, engine.link_port)
                self._listening("link_port", link)
        except OSError as error:
            self.die()
            raise InvalidRequest(f"Simulated engine: {error.strerror}") from None

    def _listening(self, setting: str, listener: asyncio.Server) -> None:
        self._listeners.append(listener)
        self._scheduler.settings = self.settings.changed({setting: listener.sockets[0].getsockname()[1]})

    def die(self) -> None:
        """Drops every connection and stops listening, as the death of its process would."""
        self._scheduler.stop()
        self._handshakes.close()
        for listener in self._listeners:
            listener.close()
        for connection in list(self._connections):
            connection.close()
        self.dead.set()

    def obey(self, order: str, details: dict[str, Any]) -> object:
        match order:
            case "configure":
                self._scheduler.settings = self.settings.changed(details)
                self._scheduler.admit()
                return self.settings
            case "inject":
                self._faults.append(checked(details, Fault))
            case "reply":
                self._scripts.append(checked(details, Script))
            case "release":
                if not (tokens := details.get("tokens")):
                    self._faults = [fault for fault in self._faults if fault.kind != "hold"]
                self._scheduler.release(tokens)
            case "clear":
                self._faults.clear()
                self._scripts.clear()
            case "stats":
                return self._scheduler.stats()
            case "requests":
                return list(self._received)
            case _:
                raise InvalidRequest(f"Simulated engine: no order is called {order!r}")
        return None

    def _handle(self, request: Received, connection: Connection) -> None:
        try:
            if request.route.startswith(CONTROL):
                connection.reply(
                    self.obey(request.route.removeprefix(CONTROL), _object(request.body or b"{}"))
                )
            elif request.method == "POST":
                self._post(request, connection)
            else:
                self._get(request, connection)
        except (Refused, InvalidRequest) as error:
            status = error.status if isinstance(error, Refused) else 400
            connection.reply(_dialects.error_body(str(error), status), status)

    def _authorize(self, request: Received) -> None:
        key = self.settings.api_key
        if (
            key
            and request.route.startswith("/v1")
            and request.headers.get("authorization") != f"Bearer {key}"
        ):
            raise Refused("wrong API key", 401)

    def _get(self, request: Received, connection: Connection) -> None:
        self._scheduler.counts.checks += 1
        self._authorize(request)
        if script := _take(self._scripts, request):
            connection.begin(script.status, script.content_type)
            connection.write(b"".join(script.pieces), last=True)
            return
        page, status = _dialects.pages(self.settings).get(request.route), 200
        if page is None:
            raise Refused("no such route", 404)
        if not self.settings.healthy:
            status = _dialects.unhealthy_status(self.settings)
            page = _dialects.error_body("not ready", status)
        asyncio.get_running_loop().call_later(self.settings.health_delay, connection.reply, page, status)

    def _post(self, request: Received, connection: Connection) -> None:
        if PROBE.encode() in request.body and request.route in (routes.CHAT, routes.COMPLETIONS):
            self._probe(request, connection)
            return
        self._scheduler.counts.requests += 1
        self._received.append(request)
        self._authorize(request)
        fault = _take(self._faults, request)
        if fault and fault.kind == "status":
            raise Refused("injected fault", fault.status)
        if script := _take(self._scripts, request):
            canned = Canned(script.pieces, script.content_type, script.status)
            self._scheduler.add(Generation(connection, canned, fault))
        else:
            answer, transfer = self._answer(request)
            self._scheduler.add(Generation(connection, answer, fault, transfer))

    def _probe(self, request: Received, connection: Connection) -> None:
        self._scheduler.counts.probes += 1
        self._authorize(request)
        answer, _ = self._answer(request)
        assert isinstance(answer, Completion)
        connection.begin(200, answer.content_type)
        connection.write(answer.as_probe(), last=True)

    def _answer(self, request: Received) -> tuple[Answer, Transfer | None]:
        if request.route not in (routes.CHAT, routes.COMPLETIONS, routes.EMBEDDINGS):
            raise Refused("no such route", 404)
        body, engine = _object(request.body), self.settings
        model = str(body.get("model"))
        known = find_model(model, engine.models) if engine.kind == "ollama" else model in engine.models
        if not known and engine.kind != "llama.cpp":  # which ignores the name
            raise Refused(f"the model {model!r} does not exist", 404)
        try:
            if request.route == routes.EMBEDDINGS:
                return embeddings(body), None
            answer = Completion(engine, request.route, body)
            return answer, None if engine.role == "mixed" else self._handshakes.leg(engine, request, answer)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise Refused(f"malformed request: {error!r}") from None


def _object(body: bytes) -> dict[str, Any]:
    try:
        return msgspec.json.decode(body, type=dict[str, Any])
    except ValueError as error:
        raise Refused(f"the body is not a JSON object: {error}") from None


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
