"""An HTTP client of one or several gateways. It imports aiohttp, which is slow, so import it when needed."""

import asyncio
import contextlib
import io
import os
import socket
import urllib.request
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Self, TypeAlias
from urllib.parse import quote, urlencode, urlsplit

import aiohttp
import msgspec
from aiohttp.abc import ResolveResult

from fabric.bus.errors import BusRefused
from fabric.errors import BusUnavailable, FabricError, InvalidRequest
from fabric.sdk.refusals import RefusalReply, kind_of
from fabric.sdk.urls import gateway_urls

Body: TypeAlias = bytes | Callable[[], Any] | None
"""A function makes the body anew for each gateway that is tried: a file, a form or an async iterator."""
Query: TypeAlias = Mapping[str, str | float | Sequence[str] | None]
"""A list repeats its name, and None leaves it out."""

CONNECT_TIMEOUT = 5.0
READ_TIMEOUT = 30.0
_MAX_ERROR = 2**16
_LARGE_BODY = 2**16
_BROKEN = (aiohttp.ClientError, TimeoutError)
_NOT_CONNECTED = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)


class Unanswered(BusUnavailable):
    """A gateway may have acted on the request, and its reply was lost."""


def segment(name: str) -> str:
    """A name or an id as one segment of a path."""
    return quote(name, safe="", errors="replace")


class Gateways:
    """Sends each request to the gateway that last answered, and to the next if that one does not.

    It goes round them once. If none answers, it raises BusUnavailable; any other error is the one that the
    gateway names. It belongs to the event loop that first uses it.
    """

    def __init__(self, urls: str | Iterable[str], api_key: str | None = None) -> None:
        self.urls = gateway_urls(urls)
        self._headers = _authorization(os.environ.get("FABRIC_API_KEY", "") if api_key is None else api_key)
        self._proxies = {url: _proxy(url) for url in self.urls}
        self._current = 0
        self._http: aiohttp.ClientSession | None = None

    def __repr__(self) -> str:
        return f"Gateways({self.urls!r})"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        if self._http:
            self._http = None
            await self._lifetime.aclose()

    async def call(
        self, method: str, path: str, *, json: object = None, reply: Any = Any, **options: Any
    ) -> Any:
        """Sends `json`, and gives the reply's JSON, if any, as the type `reply`. Options: see `open`."""
        if json is not None:
            options["body"] = msgspec.json.encode(json)
            options["headers"] = {"Content-Type": "application/json", **options.get("headers", {})}
        async with self.open(method, path, **options) as response:
            content = await response.read()
        try:
            return msgspec.json.decode(content, type=reply) if content else None
        except msgspec.DecodeError as error:
            raise BusRefused(f"{response.url.origin()} does not answer as a gateway does: {error}") from None

    @contextlib.asynccontextmanager
    async def open(
        self,
        method: str,
        path: str,
        *,
        query: Query | None = None,
        headers: Mapping[str, str] | None = None,
        body: Body = None,
        repeatable: bool | None = None,
        timeout: float | None = READ_TIMEOUT,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A successful reply, to be read in the block. If it breaks off there, that is BusUnavailable.

        Args:
            path: From the root, such as /v1/models. Put names in it with `segment`.
            repeatable: Whether a gateway may get it after another may have. By default, unless it is a POST.
            timeout: The longest that a gateway may neither take nor send a byte, in seconds.
        """
        if query := {name: value for name, value in (query or {}).items() if value is not None}:
            path += "?" + urlencode(query, doseq=True, errors="replace")
        repeatable = method != "POST" if repeatable is None else repeatable
        failures: list[BusUnavailable] = []
        for url in self.urls[self._current :] + self.urls[: self._current]:
            try:
                response = await self._send(method, url, path, headers, body, timeout)
                break
            except _BROKEN as error:
                failures.append(_broken(url, error))
                received = not isinstance(error, _NOT_CONNECTED)
            except BusRefused:
                raise
            except BusUnavailable as error:
                failures.append(error)
                received = error.code != "shutting_down"
            self._pass_over(url)
            if received and not repeatable:
                raise failures[-1]
        else:
            lost = any(isinstance(failure, Unanswered) for failure in failures)
            raise (Unanswered if lost else BusUnavailable)("; ".join(dict.fromkeys(map(str, failures))))
        try:
            async with response:
                yield response
        except aiohttp.ClientError as error:
            self._pass_over(url)
            raise _broken(url, error) from None

    def avoid(self, response: aiohttp.ClientResponse) -> None:
        """The gateway that gave this reply is not the first to get the next request."""
        if str(response.url).startswith(f"{self.urls[self._current]}/"):
            self._pass_over(self.urls[self._current])

    async def _send(
        self,
        method: str,
        url: str,
        path: str,
        headers: Mapping[str, str] | None,
        body: Body,
        timeout: float | None,
    ) -> aiohttp.ClientResponse:
        data = body() if callable(body) else io.BytesIO(body) if body and len(body) > _LARGE_BODY else body
        # aiohttp has no timeout for an upload that stalls, so each chunk that is sent puts this one off.
        limit = timeout and CONNECT_TIMEOUT + timeout
        async with asyncio.timeout(limit) as stall:
            upload = {"stall": stall, "limit": limit}
            try:
                response = await (await self._session()).request(
                    method,
                    url + path,
                    headers=headers,
                    data=data,
                    allow_redirects=False,
                    proxy=self._proxies[url],
                    timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT, sock_read=timeout),
                    trace_request_ctx=upload,
                )
            finally:
                upload.clear()
        if response.status < 300:
            return response
        async with response:
            raise _error(url, response, await _start_of(response))

    def _pass_over(self, url: str) -> None:
        if self.urls[self._current] == url:
            self._current = (self._current + 1) % len(self.urls)

    async def _session(self) -> aiohttp.ClientSession:
        if self._http is None:
            self._lifetime = _open_session(self._headers)
            self._http = await anext(self._lifetime)
        return self._http


async def _open_session(headers: Mapping[str, str]) -> AsyncGenerator[aiohttp.ClientSession, None]:
    """A generator, since asyncio closes one that is dropped or whose loop ends. aiohttp would only warn."""
    progress = aiohttp.TraceConfig()
    progress.on_request_chunk_sent.append(_chunk_sent)
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, resolver=_Resolver()),
        headers=headers,
        cookie_jar=aiohttp.DummyCookieJar(),
        trace_configs=[progress],
    ) as session:
        yield session


class _Resolver(aiohttp.ThreadedResolver):
    """Repeats its last answer at the interpreter's exit, when jobs are cancelled but no thread can start."""

    def __init__(self) -> None:
        super().__init__()
        self._last: dict[tuple[str, int], list[ResolveResult]] = {}

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        try:
            self._last[host, port] = await super().resolve(host, port, family)
        except RuntimeError as error:
            if (host, port) not in self._last:
                raise OSError(str(error)) from None
        return self._last[host, port]


async def _chunk_sent(_: aiohttp.ClientSession, context: SimpleNamespace, __: object) -> None:
    upload = context.trace_request_ctx
    if upload.get("limit") and not upload["stall"].expired():
        upload["stall"].reschedule(asyncio.get_running_loop().time() + upload["limit"])


def _authorization(api_key: object) -> dict[str, str]:
    if not (isinstance(api_key, str) and (key := api_key.strip()).isascii() and key.isprintable()):
        raise InvalidRequest("The API key is not one line of ASCII text, as `fabric keys create` prints it")
    return {"Authorization": f"Bearer {key}"} if key else {}


def _proxy(url: str) -> str | None:
    """From HTTPS_PROXY and its like. aiohttp's `trust_env` would read them, and .netrc, at each request."""
    parts = urlsplit(url)
    proxy = urllib.request.getproxies().get(parts.scheme)
    return None if not proxy or urllib.request.proxy_bypass(parts.netloc) else proxy


def _broken(url: str, error: Exception) -> BusUnavailable:
    """Some of aiohttp's errors hold the request's headers, so none is kept as the cause."""
    if isinstance(error, aiohttp.ClientConnectorError):
        why = f"cannot be reached ({error.os_error.strerror or error.os_error})"
    elif isinstance(error, TimeoutError):
        why = "does not answer"
    else:
        why = f"broke off its reply ({type(error).__name__})"
    return (BusUnavailable if isinstance(error, _NOT_CONNECTED) else Unanswered)(
        f"The gateway at {url} {why}"
    )


async def _start_of(response: aiohttp.ClientResponse) -> bytes:
    try:
        return await response.content.readexactly(_MAX_ERROR)
    except asyncio.IncompleteReadError as short:
        return short.partial


def _error(url: str, response: aiohttp.ClientResponse, content: bytes) -> FabricError:
    status, headers = response.status, response.headers
    with contextlib.suppress(msgspec.DecodeError):
        wait = headers.get("Retry-After", "")
        return msgspec.json.decode(content, type=RefusalReply).error.error(
            status, job_id=headers.get("X-Fabric-Job-Id"), retry_after=int(wait) if wait.isdecimal() else 0
        )
    if status < 400:
        return BusRefused(
            f"{url} redirects to {headers.get('Location', '')!r:.200}. Give the gateway's own URL"
        )
    # This is a proxy's reply, or that of some other server.
    kind = Unanswered if status >= 500 else kind_of(status) if status in (408, 413, 429) else BusRefused
    return kind(f"{url} answered with HTTP {status}, and not as a gateway does")
