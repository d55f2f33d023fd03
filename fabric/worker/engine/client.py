"""Sends requests to one engine."""

from collections.abc import Awaitable, Callable, Mapping
from time import monotonic

from msgspec.structs import replace

from fabric.errors import InvalidRequest
from fabric.jobs import AttemptResult, Head, Request, UpstreamError
from fabric.protocol import routes, sse
from fabric.protocol.body import append
from fabric.protocol.json import Json
from fabric.protocol.params import RequestParams
from fabric.worker.engine.address import EngineAddress
from fabric.worker.engine.discovery import Discovery
from fabric.worker.engine.exchange import EngineExchange, EngineLimits
from fabric.worker.engine.http import HttpPool
from fabric.worker.engine.pages import Pages
from fabric.worker.engine.pairing import Leg
from fabric.worker.engine.providers import SERVICE, Provider
from fabric.worker.engine.readers import BodyReader

_TOOL_CALL_PATIENCE = 10  # token timeouts, for an engine that is silent while it writes a tool call


class EngineClient:
    def __init__(
        self, url: str, headers: Mapping[str, str], health_path: str | None, limits: EngineLimits
    ) -> None:
        self.address = EngineAddress(url, headers)
        self.pool = HttpPool(self.address)
        self.pages = Pages(self.address, self.pool)
        self.discovery = Discovery(self.pages, health_path)
        self.exchanges: set[EngineExchange] = set()
        """The requests that are open."""
        self.last_success = 0.0
        self._refuses_usage = False
        self._limits = limits

    @property
    def provider(self) -> Provider:
        return self.discovery.description.provider

    def usage_request(self, params: RequestParams) -> Json | None:
        """The fields that ask for a stream's usage on the fabric's own behalf, where that is of use."""
        return None if self._refuses_usage or self.provider is SERVICE else params.usage_request

    async def send_asking_usage(
        self,
        send: Callable[[Request], Awaitable[AttemptResult]],
        request: Request,
        usage_request: Json | None,
        fields: Mapping[str, object] = {},
    ) -> AttemptResult:
        """Adds `fields` and `usage_request` to the body, which is copied once for both.

        A hosted API that refuses `usage_request` gets the request again without it.
        """

        def send_with(added: Mapping[str, object]) -> Awaitable[AttemptResult]:
            return send(replace(request, body=append(request.body, added)) if added else request)

        if not usage_request:
            return await send_with(fields)
        result = await send_with({**fields, **usage_request})
        error = result.upstream_error if result.kind == "rejected" else None
        if error and b"stream_options" in error.body and not sse.is_stream(error.content_type):
            result = await send_with(fields)
            self._refuses_usage |= result.kind == "done"  # an error may also just quote the request
        return result

    async def send(
        self,
        request: Request,
        choose_reader: Callable[[Head], BodyReader],
        *,
        leg: Leg | None = None,
        already_output: int = 0,
        at_most_once: bool = False,
        has_fallback: bool = False,
    ) -> AttemptResult:
        """`already_output` bytes count toward the limit on the job's size.

        Unless `at_most_once`, a request is sent again if a reused connection closes with no reply.
        """
        body, headers, limits = request.body, request.headers, self._limits
        if leg:
            body, more = self.provider.leg_request(leg, request.route, body)
            headers = {name.title(): value for name, value in headers.items()} | more
        try:
            message = self.address.post(request.route, body, request.content_type, headers)
        except InvalidRequest as error:
            return AttemptResult("rejected", str(error), UpstreamError(400, "text/plain", b""))
        if already_output:
            limits = replace(limits, max_output=limits.max_output - already_output)
        if self.provider.buffers_tool_calls and b'"tools"' in body:
            silence = _TOOL_CALL_PATIENCE * limits.token_timeout
            limits = EngineLimits(max(limits.first_token_timeout, silence), silence, limits.max_output)
        # A prefill leg ends with its first token, whether or not the job is streamed.
        timed = request.streamed or (leg is not None and leg.role == "prefill")
        exchange = EngineExchange(
            self.pool,
            message,
            choose_reader,
            limits,
            model=request.model or "",
            timed=timed,
            has_fallback=has_fallback,
        )
        self.exchanges.add(exchange)
        try:
            # A leg's handshake is good for one try, so only a new attempt may repeat it.
            result = await exchange.run(repeatable=not (leg or at_most_once))
        finally:
            self.exchanges.remove(exchange)
        if result.kind == "done" and request.route not in routes.TOKENIZING:  # a frozen engine may tokenize
            self.last_success = monotonic()
        elif result.kind in ("crashed", "unreachable"):
            self.discovery.note_absence()
        return result
