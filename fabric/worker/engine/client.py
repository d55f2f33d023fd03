"""Sends requests to one engine."""

from collections.abc import Callable, Mapping

from msgspec.structs import replace

from fabric.errors import InvalidRequest
from fabric.jobs import AttemptResult, Head, Request, UpstreamError
from fabric.worker.engine.address import EngineAddress
from fabric.worker.engine.discovery import Discovery
from fabric.worker.engine.exchange import EngineExchange, EngineLimits
from fabric.worker.engine.http import HttpPool
from fabric.worker.engine.pages import Pages
from fabric.worker.engine.pairing import Leg
from fabric.worker.engine.providers import Provider
from fabric.worker.engine.readers import BodyReader


class EngineClient:
    def __init__(
        self, url: str, headers: Mapping[str, str], health_path: str | None, limits: EngineLimits
    ) -> None:
        self.address = EngineAddress(url, headers)
        self.pool = HttpPool(self.address)
        self.pages = Pages(self.address, self.pool)
        self.discovery = Discovery(self.pages, health_path)
        self._limits = limits

    @property
    def provider(self) -> Provider:
        return self.discovery.description.provider

    async def send(
        self,
        request: Request,
        choose_reader: Callable[[Head], BodyReader],
        *,
        leg: Leg | None = None,
        already_output: int = 0,
    ) -> AttemptResult:
        """`already_output` bytes count toward the limit on the job's size."""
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
        # A prefill leg ends with its first token, whether or not the job is streamed.
        timed = request.streamed or (leg is not None and leg.role == "prefill")
        # A leg's handshake is good for one try, so only a new attempt may repeat it.
        result = await EngineExchange(choose_reader, limits, timed=timed).run(
            message, self.pool, repeatable=not leg
        )
        if result.kind in ("crashed", "unreachable"):
            self.discovery.note_absence()
        return result
