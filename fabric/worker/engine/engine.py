"""One LLM server, or any HTTP service, as a worker sees it."""

from collections.abc import Mapping

from msgspec.structs import replace

from fabric.errors import InvalidRequest
from fabric.fleet import Continuation, Role
from fabric.jobs import AttemptResult, Head, UpstreamError
from fabric.protocol import routes, sse
from fabric.protocol.body import with_model
from fabric.protocol.params import RequestParams
from fabric.worker.engine import chunks, pairing, typed
from fabric.worker.engine.address import Address
from fabric.worker.engine.call import Call, Sink
from fabric.worker.engine.discovery import Description, Discovery
from fabric.worker.engine.faults import failure
from fabric.worker.engine.http import Pool
from fabric.worker.engine.pairing import Pairing
from fabric.worker.engine.readers import Outlet, RawReader, Reader
from fabric.worker.engine.reply import Limits, Reply
from fabric.worker.engine.unary import JSON_ROUTES, PrefillReader, WholeReader
from fabric.worker.resume import probe
from fabric.worker.resume.probe import Inconclusive, Mode, Prober
from fabric.worker.resume.progress import Progress
from fabric.worker.resume.resumption import Resumption, Style
from fabric.worker.resume.stitch import Seam

__all__ = ["Call", "Description", "Engine", "Sink"]

_CHUNKED = (routes.CHAT, routes.COMPLETIONS)
_TYPED = (routes.RESPONSES, routes.MESSAGES)
_NO_WAY_ON = "The answer broke off, and what was delivered can be neither continued nor replayed here"


class Engine:
    """A bad URL or header raises InvalidRequest. Nothing connects until it is needed."""

    def __init__(
        self,
        url: str,
        *,
        headers: Mapping[str, str] = {},
        health_path: str | None = None,
        continuation: Mode = "auto",
        first_token_timeout: float = 300,
        token_timeout: float = 120,
        max_output: int = 256 << 20,
    ) -> None:
        self._address = Address(url, headers)
        self.address = self._address.url
        """The URL without credentials, for logs."""
        self.name = self._address.name
        self._pool = Pool(self._address)
        self._discovery = Discovery(self._address, self._pool, health_path)
        self._prober = Prober(self.run)
        self._limits = Limits(first_token_timeout, token_timeout, max_output)
        self._mode: Mode = continuation
        self._paired = False

    async def describe(self) -> Description:
        """Raises EngineError if the engine is down, is loading, or refuses our headers."""
        return await self._discovery.describe()

    async def check(self) -> bool:
        """One health check, with its own timeout."""
        return await self._discovery.check()

    async def pairing(self, role: Role, overrides: Mapping[str, str]) -> Pairing:
        """What to advertise for this role. Raises InvalidRequest naming what is missing, or EngineError."""
        found = await pairing.find(self._discovery, self._address.host, role, overrides)
        self._paired = role != "mixed"
        return replace(found, peer=found.peer | {"continuation": self._mode}) if self._paired else found

    def continuation(self, engine_model: str) -> dict[str, Continuation]:
        """By route, whether the model goes on from a partial answer, as far as is known."""
        return {route: self._continues(engine_model, route) for route in _CHUNKED}

    async def probe(self, engine_model: str) -> None:
        """Settles what `continuation` gives as unknown, if the engine answers. It loads the model."""
        for route in _CHUNKED:
            if self._continues(engine_model, route) == "unknown":
                await self._prober.try_to_settle(engine_model, route)

    async def run(self, call: Call, sink: Sink) -> AttemptResult:
        """One attempt. Cancelling it closes the connection, which stops the engine."""
        request = call.request
        body = with_model(request, call.engine_model)
        outlet = Outlet(sink, streamed=request.streamed and not call.prefills)
        try:
            if call.delivered and request.streamed:
                return await self._resume(call, body, outlet)
            continues = call.hold and request.streamed and await self._style(call) is not None
            return await self._send(call, body, outlet, continues=continues)
        except Inconclusive as probed:
            return replace(probed.ending, refusal=None)

    def close(self) -> None:
        self._pool.close()

    def _continues(self, model: str, route: str) -> Continuation:
        mode, provider = self._mode, self._discovery.provider
        if self._paired or probe.settled(mode, provider, route):
            return "yes" if probe.declared(mode, provider, route) else "no"
        return self._prober.known(model, route)

    async def _style(self, call: Call) -> Style | None:
        """How this call could be continued here. Raises Inconclusive."""
        route, provider = call.request.route, self._discovery.provider
        if route not in _CHUNKED:
            return None
        if call.leg:  # half a pair cannot answer a probe, and both halves must build the same prompt
            return probe.declared(call.leg.decode.get("continuation", self._mode), provider, route)
        if probe.settled(self._mode, provider, route):
            return probe.declared(self._mode, provider, route)
        return await self._prober.style(call.engine_model, route)

    async def _trims(self, call: Call, style: Style, text: str) -> bool:
        """Whether the engine will drop the whitespace that ends this text. Raises Inconclusive."""
        if (
            call.request.route != routes.CHAT
            or not text[-1:].isspace()
            or self._discovery.provider == "sglang"
        ):
            return False
        found = None if call.leg else await self._prober.trims(call.engine_model, style)
        # In doubt: a second space between words is surely a repeat, and a second line break may not be.
        return text.removeprefix(text.rstrip()) == " " if found is None else found

    async def _resume(self, call: Call, body: bytes, outlet: Outlet) -> AttemptResult:
        route = call.request.route
        if route not in _CHUNKED or _is_document(call.delivered):
            if not _is_whole(call):
                return AttemptResult("interrupted", _NO_WAY_ON)
            outlet.close()
            return AttemptResult("done")

        past = Resumption(RequestParams.read(route, body), body, call.delivered, self._discovery.provider)
        progress = past.progress
        if past.finished:
            if call.prefills:
                outlet.close()
                return AttemptResult("done")
            return chunks.close(outlet, progress)

        replayable = progress.resume in ("either", "replay")
        ending = AttemptResult("interrupted", _NO_WAY_ON)
        if progress.plain and (style := await self._style(call)):
            rest, seam = past.continuation(style, trims=await self._trims(call, style, past.text))
            ending = await self._send(call, rest, outlet, progress, seam, continues=True)
            if not _is_refused(ending):
                return ending
            # The request was ours, so this is not the caller's error. A pair cannot change course alone.
            replayable &= not (seam.heard or call.leg)
        if replayable:
            same, seam = past.replay()
            ending = await self._send(call, same, outlet, progress, seam)
        if _is_refused(ending):
            return AttemptResult(
                "interrupted", f"The answer broke off, and could not be resumed. {ending.reason}"
            )
        return ending

    async def _send(
        self,
        call: Call,
        body: bytes,
        outlet: Outlet,
        progress: Progress | None = None,
        seam: Seam | None = None,
        *,
        continues: bool = False,
    ) -> AttemptResult:
        request, route, limits = call.request, call.request.route, self._limits

        def choose(head: Head) -> Reader:
            outlet.begin(head)
            events = sse.is_stream(head.content_type)
            if call.prefills:
                return PrefillReader(outlet)
            if events and route in _CHUNKED:
                so_far = progress or Progress(RequestParams.read(route, body))
                return chunks.ChunkReader(outlet, so_far, seam, hold=call.hold, continues=continues)
            if seam:
                raise failure("The engine did not stream the rest of the answer")
            if events and route in _TYPED:
                return typed.TypedReader(outlet, hold=call.hold)
            if request.streamed and (events or route not in JSON_ROUTES):
                return RawReader(outlet, hold=call.hold)
            return WholeReader(outlet, route)

        headers = request.headers
        if call.leg:
            body, more = pairing.shape(self._discovery.provider, call.leg, route, body)
            headers = {name.title(): value for name, value in headers.items()} | more
        try:
            message = self._address.post(route, body, request.content_type, headers)
        except InvalidRequest as error:
            return AttemptResult("rejected", str(error), UpstreamError(400, "text/plain", b""))
        if seam and continues:  # a replay's own output includes what was delivered
            limits = replace(limits, max_output=limits.max_output - len(call.delivered))
        # A prefill leg ends with its first token, whether or not the job is streamed.
        reply = Reply(choose, limits, timed=request.streamed or call.prefills)
        # A leg's handshake is good for one try, so only a new attempt may repeat it.
        return await reply.of(message, self._pool, repeatable=not call.leg)


def _is_refused(ending: AttemptResult) -> bool:
    return ending.kind == "rejected" and ending.refusal is not None


def _is_document(delivered: bytes) -> bool:
    """Whether a streamed request was answered with plain JSON."""
    return delivered.lstrip().startswith((b"{", b"["))


def _is_whole(call: Call) -> bool:
    """For output that cannot be resumed: whether its worker died with nothing left to write."""
    route, delivered = call.request.route, call.delivered
    if call.hold or (route in JSON_ROUTES and _is_document(delivered)):
        return True
    return route in _TYPED and typed.has_ended(delivered)
