"""One request of an official client, carried out over as many connections as it takes.

It asks for a job as the SDK does (see sdk/wire.py), and turns the frames back into the ordinary reply.
"""

import contextlib
import math
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping

import httpx2
import msgspec

from fabric.errors import JobNotFound
from fabric.protocol import routes, sse
from fabric.protocol.apis import api_for
from fabric.protocol.base import error_type
from fabric.sdk import retries, wire
from fabric.sdk.refusals import Refusal, RefusalReply
from fabric.sdk.urls import gateway_urls
from fabric.transport.connections import Io

_NOT_SENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout)
_BODY_HEADERS = ("content-type", "content-length", "content-encoding", "transfer-encoding")


class GatewayRing:
    """The gateways, of which requests go to the one that last answered."""

    def __init__(self, urls: str | Iterable[str]) -> None:
        self.urls = [str(httpx2.URL(url)) for url in gateway_urls(urls)]
        self.current = self.urls[0]

    def pass_over(self, url: str) -> None:
        if url == self.current:
            self.current = self.urls[(self.urls.index(url) + 1) % len(self.urls)]

    def path_of(self, url: httpx2.URL) -> str:
        """The path and the query, without the prefix that a gateway's URL may have."""
        roots = [root for root in self.urls if str(url).startswith(f"{root}/")]
        return str(url).removeprefix(max(roots, key=len)) if roots else url.raw_path.decode()


class Exchange:
    def __init__(self, io: Io, gateways: GatewayRing, request: httpx2.Request) -> None:
        self._io, self._gateways, self._request = io, gateways, request
        self._path, self._gateway = gateways.path_of(request.url), gateways.current
        detached = "X-Fabric-Detach" in request.headers or "respond-async" in request.headers.get(
            "Prefer", ""
        )
        self._route = self._path.partition("?")[0]
        self.makes_job = request.method == "POST" and not detached and self._route in routes.STANDARD
        self._timeouts: dict[str, float | None] = request.extensions.get("timeout", {})
        self._token, self._job = wire.new_token(), ""
        self._attempt, self._offset, self._last = "", 0, b""
        self._backoff, self._failures = retries.Backoff(), 0
        self._response: httpx2.Response | None = None  # the open one
        self._headers = httpx2.Headers()
        self._decoder, self._frames = wire.FrameDecoder(), deque[wire.Frame]()
        self._must_leave = self._ended = self._reading = False
        self._stop_touching: Callable[[], object] = lambda: None

    async def respond(self, body: httpx2.SyncByteStream | httpx2.AsyncByteStream) -> httpx2.Response:
        """Waits for the first output, as a gateway does, so that an error before it has a true status."""
        if not self.makes_job:
            return await self._forward()
        frame = await self._next()
        if isinstance(frame, httpx2.Response):
            return frame
        if isinstance(frame, wire.Began):
            self._headers.update(frame.headers)
            self._stop_touching = self._io.repeat(weakref.WeakMethod(self._keep_job), wire.HEARTBEAT_SECONDS)
            return httpx2.Response(frame.head.status, headers=self._headers, stream=body)
        await self._finish()
        if not (isinstance(frame, wire.Ended) and (failure := frame.failure)):
            return httpx2.Response(200, headers=self._headers)
        self._headers.update(failure.headers)
        return httpx2.Response(failure.status, headers=self._headers, content=failure.body)

    async def read(self) -> bytes:
        """More of the reply's body, or nothing at its end."""
        while not self._ended:
            self._reading = True
            frame = await self._next()
            self._reading = False
            if isinstance(frame, wire.Output):
                self._attempt, self._offset = frame.attempt, self._offset + len(frame.data)
                self._last = frame.data
                return frame.data
            if isinstance(frame, wire.Ended):
                await self._finish()
                if frame.failure and sse.is_stream(self._headers.get("Content-Type", "")):
                    return frame.failure.event
                if frame.failure:
                    raise httpx2.RemoteProtocolError(frame.failure.refusal.message)
        return b""

    async def close(self) -> None:
        """Leaves the job, which cancels it unless it has ended."""
        self._ended = True
        self._stop_touching()
        await self._hang_up()
        must_leave, self._must_leave = self._must_leave, False
        if must_leave:  # if no gateway hears, `caller_grace` ends the job
            leave = wire.CallerLeave(self._token, self._job or None)
            await self._tell(wire.LEAVE, msgspec.json.encode([leave]))

    async def _keep_job(self) -> None:
        """A reader that is busy with earlier output cannot notice that its connection has gone."""
        if not self._reading:
            await self._touch()

    async def _touch(self) -> bool:
        """Tells Redis that the job still has its reader. False unless some gateway finds the job there."""
        return await self._tell(f"{wire.JOBS}/{self._job}/touch")

    async def _tell(self, path: str, content: bytes | None = None) -> bool:
        """Posts to each gateway until one answers, on a connection of its own. True if that one accepts."""
        io = self._io.another()
        for _ in self._gateways.urls:
            gateway = self._gateways.current
            with contextlib.suppress(httpx2.TransportError):
                response = await io.send(self._request_to(gateway, "POST", path, {}, content))
                try:
                    await io.receive()
                finally:
                    await io.hang_up()
                if response.status_code < 500:
                    return response.is_success
            self._gateways.pass_over(gateway)
        return False

    async def _forward(self) -> httpx2.Response:
        """A request that is not resumed. After any failure, the client's own retry gets the next gateway."""
        request, left = self._request, len(self._gateways.urls)
        while True:
            gateway, left = self._gateways.current, left - 1
            url = httpx2.URL(gateway + self._path)
            headers = httpx2.Headers(request.headers)
            headers["Host"] = url.netloc.decode()
            try:
                response = await self._io.send(
                    httpx2.Request(
                        request.method,
                        url,
                        headers=headers,
                        stream=request.stream,
                        extensions=request.extensions,
                    )
                )
            except httpx2.TransportError as error:
                self._gateways.pass_over(gateway)
                if not (left and isinstance(error, _NOT_SENT)):
                    raise
            else:
                if response.status_code in (502, 503):
                    self._gateways.pass_over(gateway)
                return response

    async def _next(self) -> wire.Frame | httpx2.Response:
        """The next frame that the client has a use for, or the reply that refused its request."""
        deadline = time.monotonic() + (self._timeouts.get("read") or math.inf)
        while True:
            if self._ended:
                raise httpx2.ReadError("The response was closed")
            if time.monotonic() > deadline and not self._frames:
                raise httpx2.ReadTimeout("The job gave no output in time")
            try:
                if self._response is None and (refusal := await self._connect()):
                    if not await self._may_retry(refusal):
                        break
                elif not self._frames:
                    await self._receive()
                elif isinstance(frame := self._frames.popleft(), wire.Opened):
                    self._job, self._failures = frame.job_id, 0
                    self._backoff.connected()
                elif isinstance(frame, wire.Stalled):
                    await self._move()
                elif isinstance(frame, wire.Ended) and frame.is_outage:
                    raise httpx2.ReadError("The gateway is shutting down, or has lost Redis")
                else:
                    return frame
            except httpx2.TransportError as error:
                self._backoff.may_have_job |= not isinstance(error, _NOT_SENT)
                if self._ended or not await self._pause():
                    raise
        if self._job:
            return wire.Ended(None, self._failure(refusal))
        if not self._backoff.may_have_job:
            self._must_leave = False
        await self.close()
        return refusal

    async def _move(self) -> None:
        """Leaves a stalled gateway if another has the job, unless later frames have come."""
        if not self._frames:
            self._gateways.pass_over(self._gateway)
            if await self._touch():
                await self._hang_up()

    def _failure(self, reply: httpx2.Response) -> wire.Failure:
        """A gateway's refusal to go on with the job, as an error of the API that the client called."""
        try:
            refusal: Refusal = msgspec.json.decode(reply.content, type=RefusalReply).error
        except msgspec.DecodeError:
            raise httpx2.ReadError(f"The answer cannot go on: HTTP {reply.status_code}") from None
        status = reply.status_code
        if refusal.code == JobNotFound.code:
            refusal, status = wire.JOB_GONE, 502
        error = {"message": refusal.message, "type": error_type(status), "param": None, "code": refusal.code}
        api, headers = api_for(self._route), {"Content-Type": "application/json", "X-Should-Retry": "false"}
        body = msgspec.json.encode(api.error_body(error))
        return wire.Failure(refusal, status, headers, body, api.error_event(error, self._last))

    async def _connect(self) -> httpx2.Response | None:
        """Asks for the job's frames. Returns the reply, read whole, if it is anything else."""
        self._must_leave = True  # should the caller be interrupted now
        if self._job:
            after = f"?after={self._attempt}.{self._offset}" if self._offset else ""
            response = await self._send("GET", f"{wire.JOBS}/{self._job}/feed{after}", {})
        else:
            headers = {
                name: self._request.headers[name]
                for name in ("content-type", "content-encoding")
                if name in self._request.headers
            }
            headers |= {wire.CALLER: self._token, wire.REPEAT: str(self._backoff.tried)}
            response = await self._send("POST", self._path, headers, self._request.content)
        reply_headers = _without(response.headers, *_BODY_HEADERS)
        if response.headers.get("Content-Type") == wire.FRAMES:
            self._headers = self._headers or reply_headers
            self._decoder = wire.FrameDecoder()
            return None
        parts = []
        while data := await self._io.receive():
            parts.append(data)
        await self._hang_up()
        reply_headers["Content-Type"] = response.headers.get("Content-Type", "")
        return httpx2.Response(response.status_code, headers=reply_headers, content=b"".join(parts))

    async def _receive(self) -> None:
        if not (data := await self._io.receive()):
            raise httpx2.RemoteProtocolError("The gateway broke off its reply")
        self._frames += self._decoder.feed(data)

    async def _may_retry(self, refusal: httpx2.Response) -> bool:
        status, final = refusal.status_code, refusal.headers.get("X-Should-Retry") == "false"
        self._backoff.may_have_job |= status in (502, 504)  # a proxy's, whose gateway may have died since
        # A gateway that has too many open requests says so before it looks for the job.
        transient = status in (502, 503, 504) or (status == 429 and self._backoff.may_have_job)
        return transient and not final and await self._pause()

    async def _pause(self) -> bool:
        """Turns to the next gateway after a failure. False once it is time to give up."""
        await self._hang_up()
        self._gateways.pass_over(self._gateway)
        self._must_leave = self._must_leave and self._backoff.may_have_job
        self._failures += 1
        pause = self._backoff.pause()
        await self._io.sleep(pause or 0)
        return pause is not None or self._failures < len(self._gateways.urls)

    async def _finish(self) -> None:
        with contextlib.suppress(httpx2.TransportError):
            await self._io.receive()  # the body's end, after which the connection can be used again
        await self.close()

    async def _send(
        self, method: str, path: str, more: Mapping[str, str], content: bytes | None = None
    ) -> httpx2.Response:
        self._gateway = self._gateways.current
        self._response = await self._io.send(self._request_to(self._gateway, method, path, more, content))
        return self._response

    def _request_to(
        self, gateway: str, method: str, path: str, more: Mapping[str, str], content: bytes | None
    ) -> httpx2.Request:
        headers = _without(self._request.headers, "host", *_BODY_HEADERS)
        headers.update(more)
        timeouts = {
            name: min(self._timeouts.get(name) or math.inf, retries.READ_TIMEOUT)
            for name in ("connect", "read", "write", "pool")
        }
        return httpx2.Request(
            method, gateway + path, headers=headers, content=content, extensions={"timeout": timeouts}
        )

    async def _hang_up(self) -> None:
        self._frames.clear()
        if self._response is not None:
            self._response = None
            await self._io.hang_up()


def _without(headers: httpx2.Headers, *names: str) -> httpx2.Headers:
    return httpx2.Headers(
        [(name, value) for name, value in headers.raw if name.decode().lower() not in names]
    )
