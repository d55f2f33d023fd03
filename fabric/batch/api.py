"""A client of a gateway's Files and Batches API. Each call outlasts a gateway that dies or restarts."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, BinaryIO

import aiohttp
from msgspec import Struct

from fabric.errors import InvalidRequest
from fabric.sdk import wire
from fabric.sdk.gateways import Gateways, segment
from fabric.sdk.window import patiently

ENDED = ("completed", "failed", "expired", "cancelled")
_CHUNK = 1 << 16


class NotOnGateway(InvalidRequest):
    """The gateway has no such file or batch, for this key's tenant."""


class _Created(Struct):
    id: str


class LineCounts(Struct):
    completed: int = 0
    failed: int = 0


class Problem(Struct):
    code: str
    message: str
    line: int | None = None


class Problems(Struct):
    data: list[Problem] = []


class Batch(Struct):
    id: str
    status: str
    request_counts: LineCounts
    output_file_id: str | None = None
    error_file_id: str | None = None
    errors: Problems | None = None
    waiting_for: str | None = None

    @property
    def result_files(self) -> list[str]:
        return [file_id for file_id in (self.output_file_id, self.error_file_id) if file_id]


class BatchApi:
    def __init__(self, gateways: Gateways) -> None:
        self._gateways = gateways

    async def check(self) -> None:
        """Raises at once if no gateway answers, or if it refuses the key."""
        await self._gateways.call("GET", "/v1/batches", query={"limit": 1})

    async def resolve(self, model: str | None, route: str) -> None:
        """Raises unless this key's requests for the model would be accepted."""
        await self._call("GET", wire.MODEL, query={"model": model, "route": route})

    async def upload(self, file: BinaryIO) -> str:
        """If a gateway's reply is lost, a spare copy may stay there until it expires."""
        file.flush()

        def form() -> aiohttp.FormData:
            copy = open(os.dup(file.fileno()), "rb")  # noqa: SIM115 - aiohttp closes what it sends
            copy.seek(0)
            data = aiohttp.FormData({"purpose": "batch"})
            data.add_field("file", copy, filename="fabric-batch.jsonl", content_type="application/jsonl")
            return data

        created: _Created = await self._call("POST", "/v1/files", body=form, reply=_Created)
        return created.id

    async def create(
        self, file_id: str, route: str, completion_window: str, headers: dict[str, str]
    ) -> Batch:
        """Asking again for the same file gives the same batch."""
        body = {"input_file_id": file_id, "endpoint": route, "completion_window": completion_window}
        return await self._batch(
            "POST", "/v1/batches", json=body, headers=headers | {"Idempotency-Key": file_id}
        )

    async def retrieve(self, batch_id: str) -> Batch:
        return await self._batch("GET", f"/v1/batches/{segment(batch_id)}")

    async def cancel(self, batch_id: str) -> None:
        try:
            await self._batch("POST", f"/v1/batches/{segment(batch_id)}/cancel")
        except InvalidRequest as error:
            if error.code != "batch_ended":
                raise

    async def download(self, file_id: str, file: BinaryIO) -> None:
        """Adds its content at the file's position."""
        start = file.tell()

        async def attempt() -> None:
            file.seek(start)
            file.truncate()
            async with self._gateways.open("GET", f"/v1/files/{segment(file_id)}/content") as response:
                async for chunk in response.content.iter_chunked(_CHUNK):
                    file.write(chunk)

        with _naming_not_found():
            await patiently(attempt)

    async def delete(self, file_id: str) -> None:
        with contextlib.suppress(NotOnGateway):
            await self._call("DELETE", f"/v1/files/{segment(file_id)}")

    async def _batch(self, method: str, path: str, **options: Any) -> Batch:
        batch: Batch = await self._call(method, path, reply=Batch, **options)
        return batch

    async def _call(self, method: str, path: str, **options: Any) -> Any:
        with _naming_not_found():
            return await patiently(lambda: self._gateways.call(method, path, repeatable=True, **options))


@contextlib.contextmanager
def _naming_not_found() -> Iterator[None]:
    try:
        yield
    except InvalidRequest as error:
        if error.code == "not_found":
            raise NotOnGateway(str(error)) from None
        raise
