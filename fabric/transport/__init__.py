"""Transports with which the official `openai` and `anthropic` clients go on through another gateway.

    transport = ResumingTransport(["https://a.example.com", "https://b.example.com"])
    client = OpenAI(base_url="https://a.example.com/v1", http_client=DefaultHttpxClient(transport=transport))

They are for httpx2, which those clients bring with them.
"""

from collections.abc import AsyncIterator, Iterable, Iterator

import anyio
import httpx2

from fabric.transport.connections import AsyncIo, BlockingIo, run
from fabric.transport.exchange import Exchange, GatewayRing

__all__ = ["AsyncResumingTransport", "ResumingTransport"]

_LIMITS = httpx2.Limits(max_connections=None, max_keepalive_connections=100)


class ResumingTransport(httpx2.BaseTransport):
    """Sends every request to one of the gateways. If that one fails, the answer goes on through the next.

    Args:
        urls: The gateways, as for `fabric.Client`.
        transport: Makes the connections. Give one for settings such as `verify` and `proxy`.
    """

    def __init__(self, urls: str | Iterable[str], transport: httpx2.BaseTransport | None = None) -> None:
        self._gateways = GatewayRing(urls)
        self._transport = transport or httpx2.HTTPTransport(limits=_LIMITS)

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        exchange = Exchange(BlockingIo(self._transport), self._gateways, request)
        if exchange.makes_job:
            request.read()
        body = _Body(exchange)
        try:
            return run(exchange.respond(body))
        except BaseException:
            body.close()
            raise

    def close(self) -> None:
        self._transport.close()


class AsyncResumingTransport(httpx2.AsyncBaseTransport):
    """`ResumingTransport` for the async clients."""

    def __init__(self, urls: str | Iterable[str], transport: httpx2.AsyncBaseTransport | None = None) -> None:
        self._gateways = GatewayRing(urls)
        self._transport = transport or httpx2.AsyncHTTPTransport(limits=_LIMITS)

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        exchange = Exchange(AsyncIo(self._transport), self._gateways, request)
        if exchange.makes_job:
            await request.aread()
        body = _AsyncBody(exchange)
        try:
            return await exchange.respond(body)
        except BaseException:
            await body.aclose()
            raise

    async def aclose(self) -> None:
        await self._transport.aclose()


class _Body(httpx2.SyncByteStream):
    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange

    def __iter__(self) -> Iterator[bytes]:
        try:
            while data := run(self._exchange.read()):
                yield data
        finally:
            self.close()

    def close(self) -> None:
        run(self._exchange.close())


class _AsyncBody(httpx2.AsyncByteStream):
    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            while data := await self._exchange.read():
                yield data
        finally:
            await self.aclose()

    async def aclose(self) -> None:
        with anyio.CancelScope(shield=True):  # a cancelled caller must still cancel its job
            await self._exchange.close()
