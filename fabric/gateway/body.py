"""Reads and decompresses a request's body, within the size limit and the tenant's share of memory."""

import asyncio
import zlib
from collections.abc import Callable
from typing import Protocol

from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from fabric import zstd
from fabric.errors import InvalidRequest
from fabric.gateway.errors import RequestTimeout, RequestTooLarge, UnsupportedEncoding
from fabric.gateway.limits import Reservation

UPLOAD_TIMEOUT = 60  # seconds with no byte of the body
_MAX_FRAMES = 1024  # gzip and zstd may join several, and each costs a new decompressor
_BAD_ENCODING = "The request's body is not encoded as its headers say"


async def defer_continue(request: web.Request) -> None:
    """An `expect_handler` that leaves "100 Continue" to `read`, so that a refused body is never sent."""


async def send_continue(request: web.Request) -> None:
    if request.headers.get("Expect", "").lower() == "100-continue" and request.version >= HttpVersion11:
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")


async def read(request: web.Request, limit: int, reservation: Reservation) -> bytes:
    """The decompressed body. One whose declared length does not fit is refused unread."""
    content, encoding = request.content, request.headers.get("Content-Encoding", "identity").lower()
    decoder = None if encoding in ("identity", "") else _ContentDecoder(encoding)
    if content.is_eof() and not decoder:  # a small body usually comes with its headers
        chunk = content.read_nowait()
        _reserve(len(chunk), limit, reservation)
        return chunk
    _reserve(request.content_length or 0, limit, reservation)
    await send_continue(request)

    body, received = bytearray(), 0  # not a list of chunks, since a client may make them a byte each
    try:
        while not content.at_eof():
            if not (chunk := content.read_nowait()):
                async with asyncio.timeout(UPLOAD_TIMEOUT):
                    chunk = await content.readany()
            received += len(chunk)
            body += decoder.decode(chunk, limit + 1 - len(body)) if decoder else chunk
            _reserve(max(received, len(body)), limit, reservation)
    except TimeoutError:
        raise timed_out() from None
    except (web.RequestPayloadError, HttpProcessingError, zlib.error, zstd.ZstdError):
        raise InvalidRequest(_BAD_ENCODING) from None
    if decoder and not decoder.complete:
        raise InvalidRequest(_BAD_ENCODING)
    return bytes(body)


def timed_out() -> RequestTimeout:
    return RequestTimeout(f"None of the request's body came for {UPLOAD_TIMEOUT} s")


def _reserve(size: int, limit: int, reservation: Reservation) -> None:
    if size > limit:
        raise RequestTooLarge(f"The request's body is over the limit of {limit:,} bytes (--max-body)")
    reservation.grow_to(size)


class _Decompressor(Protocol):
    @property
    def eof(self) -> bool: ...

    @property
    def unused_data(self) -> bytes: ...

    def decompress(self, data: bytes, /, max_length: int) -> bytes: ...


# Each is given the first byte of its frame. By that, "deflate" without its zlib header is told apart.
_DECOMPRESSORS: dict[str, Callable[[int], _Decompressor]] = {
    "gzip": lambda _: zlib.decompressobj(16 + zlib.MAX_WBITS),
    "deflate": lambda first: zlib.decompressobj(zlib.MAX_WBITS if first & 0xF == 8 else -zlib.MAX_WBITS),
    "zstd": lambda _: zstd.ZstdDecompressor(),
}


class _ContentDecoder:
    """Used in place of aiohttp's, which goes on decompressing a body that has been refused."""

    def __init__(self, encoding: str) -> None:
        if encoding not in _DECOMPRESSORS:
            raise UnsupportedEncoding(
                f"The Content-Encoding {encoding[:64]!r} is not one of: {', '.join(_DECOMPRESSORS)}"
            )
        self._new_frame = _DECOMPRESSORS[encoding]
        self._frame: _Decompressor | None = None
        self._frames = 0

    @property
    def complete(self) -> bool:
        return self._frame is None

    def decode(self, data: bytes, limit: int) -> bytearray:
        """Stops at `limit` bytes of output, after which the decoder is of no further use."""
        output = bytearray()
        while data and len(output) < limit:
            if self._frame is None:
                self._frame, self._frames = self._new_frame(data[0]), self._frames + 1
            if self._frames > _MAX_FRAMES:
                raise RequestTooLarge(f"The request's body has over {_MAX_FRAMES:,} compressed frames")
            output += self._frame.decompress(data, limit - len(output))
            data = self._frame.unused_data
            if self._frame.eof:
                self._frame = None
        return output
