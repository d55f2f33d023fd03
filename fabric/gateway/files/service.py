"""Writes, reads and deletes files. A record always exists before its bytes do, and goes only after them."""

import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from msgspec.structs import replace

from fabric.bus.file_index import Change, FileIndex, is_id, new_id
from fabric.bus.schema.files import BatchRecord, Blob, FileRecord
from fabric.bus.shard import encode
from fabric.errors import FabricError
from fabric.gateway.errors import GatewayError, RequestTimeout
from fabric.gateway.files.store import CHUNK, FileStore, chunk_path, folder_for
from fabric.gateway.settings import GatewaySettings

FILE_PREFIX = "file-"
DAY = 86_400
MAX_WINDOW = 14 * DAY
"""The longest `completion_window`."""
WIND_DOWN = 7 * DAY
"""How long an expired batch waits for a gateway to write its files."""
MAX_FILES = 10_000
"""For each tenant."""

_UPLOAD_LEASE = 120.0  # seconds after an upload's last sign of life, when its bytes are deleted
_RECHECK_READERS = 600.0


class ObjectNotFound(GatewayError):
    status, code = 404, "not_found"


class QuotaExceeded(GatewayError):
    status, code = 403, "file_quota_exceeded"  # not 429, at which a client would send the whole file again


class FileElsewhere(GatewayError):
    status, code = 409, "file_in_another_store"


def is_visible(file: FileRecord, now: float) -> bool:
    return file.listed and now < file.expires


class FileService:
    def __init__(self, settings: GatewaySettings, index: FileIndex, store: FileStore) -> None:
        self.settings, self.index, self.store = settings, index, store

    async def find(self, tenant: str, id: str) -> tuple[FileRecord, float, bytes]:
        """The file's snapshot. Another tenant's file is reported like one that does not exist."""
        if is_id(id, FILE_PREFIX):
            file, now, stored = await self.index.read(FileRecord, id)
            if file and file.tenant == tenant and is_visible(file, now):
                return file, now, stored
        raise ObjectNotFound(f"There is no file {id!r:.80}. It may have expired or been deleted")

    async def content(self, file: FileRecord) -> AsyncIterator[bytes]:
        if file.store != await self.store.identify():
            raise FileElsewhere(
                "This file is in another file store than this gateway has. "
                "Give every gateway the same --files: a shared folder, or s3://"
            )
        return self.store.read(file.blob)

    async def check_quota(self, tenant: str, more: int = 0) -> None:
        quota = self.settings.file_quota
        if await self._is_over(tenant, lambda: self.index.stored_bytes(tenant), quota - more):
            raise QuotaExceeded(f"This tenant's files may hold {quota:,} bytes (--file-quota). Delete some")

    async def check_count(self, tenant: str) -> None:
        if await self._is_over(tenant, lambda: self.index.count("files", tenant), MAX_FILES - 1):
            raise QuotaExceeded(f"This tenant has its {MAX_FILES:,} files. Delete some")

    @contextlib.asynccontextmanager
    async def writer(self, tenant: str, *, within_quota: bool) -> AsyncIterator["FileWriter"]:
        """A new file. If the block raises, what it has written is deleted."""
        store, now = await self.store.identify(), await self.index.now()
        id = new_id(FILE_PREFIX, now)
        # A batch that is made just before the file expires still needs its bytes.
        discard_at = now + self.settings.file_expiry + MAX_WINDOW + WIND_DOWN
        file = FileRecord(
            id=id,
            tenant=tenant,
            created=now,
            discard_at=discard_at,
            store=store,
            listed=False,
            blob=Blob(folder_for(id, discard_at)),
        )
        writer = FileWriter(self, file, within_quota)
        try:
            yield writer
        except BaseException:
            with contextlib.suppress(FabricError):  # the upload's lease then runs out
                await writer.abandon()
            raise

    async def delete(self, file: FileRecord) -> None:
        def unlist(file: FileRecord, now: float) -> FileRecord:
            return replace(file, listed=False, purge_at=now, charge=file.charge if file.readers else 0)

        await self.index.update(FileRecord, file.id, unlist)
        with contextlib.suppress(FabricError):  # a gateway with its store does it soon
            if file.store == await self.store.identify():
                await self.purge(file.id)

    async def purge(self, id: str) -> bool:
        """Deletes a file of this store if it is due and no batch needs it. False if it has no record."""
        file, now, stored = await self.index.read(FileRecord, id)
        if file is None or file.purge_at is None or file.purge_at > now:
            return file is not None
        readers = await self.index.read_all(BatchRecord, file.readers)
        needed = any(batch and not batch.ended for batch, *_ in readers)
        # This change also fences out an uploader that is still alive.
        marked = replace(file, listed=False, purge_at=now + _RECHECK_READERS if needed else now)
        if await self.index.write(file.tenant, file.store, Change(id, stored, marked)) and not needed:
            await self.store.delete(file.blob.folder)
            await self.index.write(file.tenant, file.store, Change(id, encode(marked), None))
        return True

    async def _is_over(self, tenant: str, measure: Callable[[], Awaitable[int]], limit: int) -> bool:
        if await measure() <= limit:
            return False
        await self.index.trim(tenant)
        return await measure() > limit


class FileWriter:
    """Its file is not listed until the change from `finish` is written."""

    def __init__(self, service: FileService, file: FileRecord, within_quota: bool) -> None:
        self._service, self._file, self._within_quota = service, file, within_quota
        self.id, self.size = file.id, 0
        self._stored = b""
        self._buffer = bytearray()
        self._chunks = 0
        self._began = self._renewed = time.monotonic()

    async def write(self, data: bytes) -> None:
        self._buffer += data
        self.size += len(data)
        while len(self._buffer) >= CHUNK:
            await self._put_chunk()
        if time.monotonic() - self._renewed > _UPLOAD_LEASE / 4:
            await self._renew()

    async def finish(self, filename: str, purpose: str, lifetime: float) -> Change:
        if self._buffer:
            await self._put_chunk()
        file, expires = self._file, self._file.created + lifetime
        blob = Blob(file.blob.folder, self.size)
        file = replace(file, listed=True, blob=blob, charge=self.size, expires=expires, purge_at=expires)
        return Change(self.id, self._stored, replace(file, filename=filename, purpose=purpose))

    async def publish(self, filename: str, purpose: str, lifetime: float) -> FileRecord:
        change = await self.finish(filename, purpose, lifetime)
        await self._write(change)
        assert isinstance(change.record, FileRecord)
        return change.record

    async def abandon(self) -> None:
        """Leaves the file alone if it was listed after all, by a call whose reply was lost."""

        def give_up(file: FileRecord, now: float) -> FileRecord | None:
            return None if file.listed else replace(file, purge_at=now, charge=0)

        if await self._service.index.update(FileRecord, self.id, give_up):
            await self._service.purge(self.id)

    async def _put_chunk(self) -> None:
        await self._renew()
        if self._within_quota:  # after the charge, so that uploads side by side see each other
            await self._service.check_quota(self._file.tenant)
        chunk = bytes(memoryview(self._buffer)[:CHUNK])
        del self._buffer[:CHUNK]
        await self._service.store.put(chunk_path(self._file.blob.folder, self._chunks), chunk)
        self._chunks += 1

    async def _renew(self) -> None:
        self._renewed = time.monotonic()
        purge_at = self._file.created + self._renewed - self._began + _UPLOAD_LEASE
        file = replace(self._file, purge_at=purge_at, charge=self.size if self._within_quota else 0)
        await self._write(Change(self.id, self._stored, file))
        self._stored = encode(file)

    async def _write(self, change: Change) -> None:
        if not await self._service.index.write(self._file.tenant, self._file.store, change):
            await self._service.store.delete(self._file.blob.folder)
            raise RequestTimeout("The upload was given up after a pause, or Redis lost it. Send it again")
