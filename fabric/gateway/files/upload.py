"""Reads the multipart form of an upload as it arrives. Its fields may come before or after its file."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError

from fabric.errors import InvalidRequest
from fabric.gateway import body
from fabric.gateway.errors import RequestTooLarge, UnsupportedEncoding
from fabric.text import printable

FORM_OVERHEAD = 64 << 10
"""The most that a form may hold beside its file."""

_MAX_FIELDS, _MAX_FIELD, _MAX_FILENAME = 16, 1024, 255
_READ = 64 << 10


class Form(NamedTuple):
    filename: str
    fields: dict[str, str]


def check_headers(request: web.Request, limit: int) -> None:
    """Refuses what can be refused before any of the body is sent."""
    if request.content_type != "multipart/form-data":
        raise InvalidRequest("Send the file as multipart/form-data, with the fields `file` and `purpose`")
    if request.headers.get("Content-Encoding", "identity").lower() != "identity":
        raise UnsupportedEncoding("An upload cannot have a Content-Encoding")
    if (request.content_length or 0) > limit + FORM_OVERHEAD:
        raise _too_large(limit)


async def read_form(request: web.Request, limit: int, write: Callable[[bytes], Awaitable[None]]) -> Form:
    """Passes the file's bytes to `write`."""
    await body.send_continue(request)
    filename, fields = None, dict[str, str]()
    try:
        reader = await request.multipart()
        for _ in range(_MAX_FIELDS):
            async with asyncio.timeout(body.UPLOAD_TIMEOUT):
                part = await reader.next()
            if not isinstance(part, BodyPartReader):
                break
            if part.name != "file":
                fields[part.name or ""] = await _text(part)
            elif filename is None:
                filename = printable(part.filename or "file")[:_MAX_FILENAME]
                await _copy(part, write, limit, _too_large(limit))
            else:
                raise InvalidRequest("The form has more than one `file`")
        if not reader.at_eof():
            raise InvalidRequest(f"The form must be flat, with under {_MAX_FIELDS} fields")
    except TimeoutError:
        raise body.timed_out() from None
    # aiohttp's reader reports some malformed forms by an assertion.
    except (ValueError, RuntimeError, AssertionError, HttpProcessingError, web.RequestPayloadError):
        raise InvalidRequest("The request's body is not a whole multipart form") from None
    if filename is None:
        raise InvalidRequest("The form has no `file`")
    return Form(filename, fields)


async def _text(part: BodyPartReader) -> str:
    value = bytearray()

    async def append(data: bytes) -> None:
        value.extend(data)

    await _copy(part, append, _MAX_FIELD, InvalidRequest(f"The field {part.name!r:.80} is too long"))
    return value.decode(errors="replace")


async def _copy(
    part: BodyPartReader, write: Callable[[bytes], Awaitable[None]], limit: int, too_large: Exception
) -> None:
    while not part.at_eof():
        async with asyncio.timeout(body.UPLOAD_TIMEOUT):
            data = await part.read_chunk(_READ)
        if (limit := limit - len(data)) < 0:
            raise too_large
        await write(data)


def _too_large(limit: int) -> RequestTooLarge:
    return RequestTooLarge(f"The file is over the limit of {limit:,} bytes (--max-file)")
