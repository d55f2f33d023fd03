"""The /v1/files routes, as OpenAI's API has them."""

import asyncio
import contextlib
import urllib.parse
from collections.abc import Iterator
from typing import Annotated, Literal

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from fabric.bus.schema.files import FileRecord
from fabric.errors import FabricError, InvalidRequest
from fabric.gateway import body
from fabric.gateway.auth import GRANT
from fabric.gateway.files import upload
from fabric.gateway.files.service import FileService, is_visible
from fabric.gateway.files.store import CHUNK
from fabric.gateway.limits import Reservation, TenantLimits
from fabric.gateway.openapi import operation
from fabric.gateway.responses import CORS_HEADERS, json_response
from fabric.gateway.routes.listing import ObjectList, parameters, read_page, tenant_of

_WRITE = 256 << 10


class FileObject(Struct):
    id: str
    object: Literal["file"]
    bytes: int
    created_at: int
    expires_at: int
    filename: str
    purpose: str
    status: Literal["processed"]


class FileDeleted(Struct):
    id: str
    object: Literal["file"]
    deleted: bool


class FileQuery(Struct):
    after: Annotated[str, Meta(pattern=r"^(file-[0-9a-f]{32})?$")] = ""
    limit: Annotated[int, Meta(ge=1, le=10_000)] = 10_000
    order: Literal["asc", "desc"] = "desc"
    purpose: str = ""


class _UploadFields(Struct):
    purpose: Literal["batch", "user_data", "assistants", "fine-tune", "vision"]
    anchor: Literal["created_at"] = msgspec.field(default="created_at", name="expires_after[anchor]")
    seconds: Annotated[int, Meta(ge=1)] | None = msgspec.field(default=None, name="expires_after[seconds]")


class FileRoutes:
    def __init__(self, files: FileService, limits: TenantLimits) -> None:
        self._files, self._limits = files, limits

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/files", self.create, expect_handler=body.defer_continue),
            web.get("/v1/files", self.index, allow_head=False),
            web.get("/v1/files/{id}", self.show, allow_head=False),
            web.delete("/v1/files/{id}", self.delete),
            web.get("/v1/files/{id}/content", self.content, allow_head=False),
        ]

    @operation(body="multipart/form-data", reply=FileObject)
    async def create(self, request: web.Request) -> web.Response:
        """Uploads a file.

        The form has `file`, `purpose` (`batch`, for a batch's input) and perhaps `expires_after[seconds]`.
        """
        files, tenant, length = self._files, tenant_of(request), request.content_length
        upload.check_headers(request, files.settings.max_file)
        with self._transfer(request, length or CHUNK):
            await files.check_count(tenant)
            await files.check_quota(tenant, max(0, (length or 0) - upload.FORM_OVERHEAD))
            async with files.writer(tenant, within_quota=True) as writer:
                form = await upload.read_form(request, files.settings.max_file, writer.write)
                fields = parameters(form.fields, _UploadFields)
                lifetime = file_lifetime(fields.seconds, files.settings.file_expiry)
                return json_response(_describe(await writer.publish(form.filename, fields.purpose, lifetime)))

    @operation(query=FileQuery, reply=ObjectList[FileObject])
    async def index(self, request: web.Request) -> web.Response:
        """Lists the tenant's files."""
        query = parameters(request.query, FileQuery)

        def show(file: FileRecord, now: float) -> FileObject | None:
            return _describe(file) if is_visible(file, now) and query.purpose in ("", file.purpose) else None

        with self._transfer(request, 0):
            page = await read_page(
                *(self._files.index, "files", FileRecord, tenant_of(request), show),
                after=query.after,
                limit=query.limit,
                newest_first=query.order == "desc",
            )
        return json_response(page)

    @operation(reply=FileObject)
    async def show(self, request: web.Request) -> web.Response:
        """Describes a file."""
        return json_response(_describe(await self._find(request)))

    @operation(reply=FileDeleted)
    async def delete(self, request: web.Request) -> web.Response:
        """Deletes a file. A batch that was made from it goes on."""
        file = await self._find(request)
        await self._files.delete(file)
        return json_response(FileDeleted(file.id, "file", deleted=True))

    @operation(reply="application/octet-stream")
    async def content(self, request: web.Request) -> web.StreamResponse:
        """Downloads a file."""
        file = await self._find(request)
        with self._transfer(request, file.blob.size):
            chunks = await self._files.content(file)
            chunk = await anext(chunks, b"")  # before the status line, which can then tell of a failure
            response = web.StreamResponse(headers=_download_headers(file) | CORS_HEADERS.get({}))
            await response.prepare(request)
            try:
                while chunk:
                    for start in range(0, len(chunk), _WRITE):
                        await response.write(chunk[start : start + _WRITE])
                    chunk = await anext(chunks, b"")
            except (FabricError, asyncio.CancelledError):
                # All that can still be said is that the body is short of its Content-Length.
                if request.transport:
                    request.transport.abort()
                raise
            return response

    async def _find(self, request: web.Request) -> FileRecord:
        file, *_ = await self._files.find(tenant_of(request), request.match_info["id"])
        return file

    @contextlib.contextmanager
    def _transfer(self, request: web.Request, size: int) -> Iterator[None]:
        """Counts the request, and the chunk that it holds in memory, toward the tenant's share."""
        with Reservation(self._limits, request[GRANT].tenant) as reservation:
            reservation.grow_to(min(size, 2 * CHUNK, self._limits.max_body))
            yield


def file_lifetime(asked: int | None, most: float) -> float:
    if asked and asked > most:
        raise InvalidRequest(f"A file is kept for at most {most:.0f} seconds (--file-expiry)")
    return asked or most


def _describe(file: FileRecord) -> FileObject:
    times = int(file.created), int(file.expires)
    return FileObject(file.id, "file", file.blob.size, *times, file.filename, file.purpose, "processed")


def _download_headers(file: FileRecord) -> dict[str, str]:
    """A browser saves the file, under its name less any folders, and never shows it."""
    name = file.filename.replace("\\", "/").rpartition("/")[2].lstrip(".") or file.id
    return {
        "Content-Type": "application/octet-stream",
        "Content-Length": str(file.blob.size),
        "Content-Disposition": f"attachment; filename*=UTF-8''{urllib.parse.quote(name, safe='')}",
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "no-store",
    }
