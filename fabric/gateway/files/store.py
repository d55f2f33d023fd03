"""A folder or an S3 bucket that holds the bytes of files.

    store-id          A random id. Gateways that read the same one share their files
    DAY/ID/NUMBER     A file, in chunks
    DAY/ID/NAME       A part of a running batch's output

Each object is small and is written by one PUT. So a killed upload leaves no hidden multipart upload, and no
transfer holds more than a chunk in memory. DAY is the last day on which anything could need the object. So
even what Redis has forgotten is deleted in the end, and fabrics that share a store need not know each other.
"""

import asyncio
import contextlib
import logging
import os
import re
import secrets
import shutil
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TypeVar

import obstore
from obstore.exceptions import AlreadyExistsError, BaseError, NotFoundError
from obstore.store import LocalStore, ObjectStore, S3Store

from fabric.bus.schema.files import Blob
from fabric.errors import InvalidRequest
from fabric.gateway.errors import GatewayError
from fabric.logs import RateLimitedLog

T = TypeVar("T")

CHUNK = 2 << 20
"""The size of each of a file's chunks but the last. Stored files rely on it."""

_MARKER = "store-id"
_DAY = re.compile(r"until-\d{4}-\d\d-\d\d")
_THREADS = 8


class StoreUnavailable(GatewayError):
    status, code = 503, "file_store_unavailable"


class StoreReplaced(StoreUnavailable):
    """The store's id is gone or is another, as under a mount that has dropped."""


class FileLost(GatewayError):
    status, code = 410, "file_lost"


def open_store(url: str | None) -> "FileStore":
    """Checks the URL, but does not yet touch what it names."""
    if not url:
        return FolderStore(default_folder())
    scheme, is_url, rest = url.partition("://")
    if not is_url or scheme.lower() == "file":
        return FolderStore(Path(os.path.expanduser(rest or url)).absolute())
    if scheme.lower() != "s3" or not re.fullmatch(r"[\w.-]+(/.*)?", rest):
        raise InvalidRequest("--files must be a folder, or s3://BUCKET/PREFIX")
    return BucketStore(f"s3://{rest}")


def default_folder() -> Path:
    if state := os.environ.get("STATE_DIRECTORY"):  # systemd's StateDirectory=
        return Path(state.partition(":")[0], "files")
    return Path(os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share"), "fabric", "files")


def folder_for(id: str, needed_until: float) -> str:
    return f"{_day(needed_until)}/{id}"


def chunk_path(folder: str, number: int) -> str:
    return f"{folder}/{number:06}"


def _day(time: float) -> str:
    return f"until-{datetime.fromtimestamp(time, UTC):%Y-%m-%d}"


class FileStore:
    """Its calls run in threads of its own, so a store that hangs holds up nothing else.

    It keeps to the first id that it sees. While the store has another or none, it is unavailable.
    """

    def __init__(self, url: str) -> None:
        self.url = url
        self._id: str | None = None
        self._objects: ObjectStore | None = None
        self._threads = ThreadPoolExecutor(_THREADS, "files")
        self._log = RateLimitedLog(logging.getLogger("fabric.gateway"), interval=600)

    async def identify(self) -> str:
        """The store's id, checked afresh. If the store has none at first, it is given one."""
        return await self._call(self._identify)

    async def put(self, path: str, data: bytes) -> None:
        await self._call(self._put, path, data)

    async def get(self, path: str) -> bytes:
        return await self._call(self._read, path)

    async def read(self, blob: Blob, start: int = 0, end: int | None = None) -> AsyncIterator[bytes]:
        """A file's bytes, or a range of them, a chunk at a time."""
        end = blob.size if end is None else end
        while start < end:
            number, offset = divmod(start, CHUNK)
            length = min(CHUNK - offset, end - start)
            data = await self._call(self._read, chunk_path(blob.folder, number), (offset, offset + length))
            if len(data) < length:
                raise FileLost("A part of this file has been cut short in the file store (--files)")
            yield data
            start += length

    async def delete(self, folder: str) -> None:
        await self.identify()
        await self._call(self._delete, folder)

    async def delete_outdated(self, now: float) -> None:
        """Deletes the days that have passed."""
        for day in await self._call(lambda: obstore.list_with_delimiter(self._open())["common_prefixes"]):
            if _DAY.fullmatch(day) and day < _day(now):
                await self.delete(day)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _call(self, function: Callable[..., T], *args: object) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, function, *args)
        except StoreReplaced as error:
            self._log.error("Cannot use the file store %s. %s", self.url, error)
            raise
        except (BaseError, OSError) as error:
            # Only the log says where the store is.
            cause = str(error).partition("\n")[0]
            self._log.error("Cannot use the file store %s (--files): %.500s", self.url, cause)
            raise StoreUnavailable(
                "The gateway cannot use its file store (--files). Its log says why"
            ) from None

    def _identify(self) -> str:
        if self._id is None:
            self._id = self._read_id() or self._make_id()
        if self._read_id() != self._id:
            raise StoreReplaced(
                "The gateway's file store (--files) is missing, or is not the one that it had. "
                "Bring it back, or restart the gateway to adopt an emptied or new store"
            )
        return self._id

    def _read_id(self) -> str | None:
        with contextlib.suppress(FileLost):
            return self._get(_MARKER).decode(errors="replace").strip()
        return None

    def _make_id(self) -> str:
        with contextlib.suppress(AlreadyExistsError):  # another gateway was quicker
            obstore.put(self._open(), _MARKER, secrets.token_hex(8).encode(), mode="create")
        self._sync(_MARKER)
        return self._get(_MARKER).decode()

    def _put(self, path: str, data: bytes) -> None:
        self._identify()  # or the write would make a missing folder again
        obstore.put(self._open(), path, data, use_multipart=False)
        self._identify()
        self._sync(path)  # last, since it fails if the folder was away for just the write

    def _read(self, path: str, span: tuple[int, int] | None = None) -> bytes:
        """An object is lost only if it is still missing once the store is known to be there."""
        with contextlib.suppress(FileLost):
            return self._get(path, span)
        self._identify()
        return self._get(path, span)

    def _get(self, path: str, span: tuple[int, int] | None = None) -> bytes:
        try:
            return bytes(obstore.get(self._open(), path, options={"range": span} if span else {}).bytes())
        except (FileNotFoundError, NotFoundError):
            raise FileLost("A part of this file is missing from the file store (--files)") from None

    def _open(self) -> ObjectStore:
        objects = self._objects = self._objects or self._connect()
        return objects

    def _connect(self) -> ObjectStore:
        raise NotImplementedError

    def _delete(self, folder: str) -> None:
        raise NotImplementedError

    def _sync(self, path: str) -> None:
        """Makes an object that was just written outlive a power cut."""


class FolderStore(FileStore):
    def __init__(self, root: Path) -> None:
        super().__init__(str(root))
        self._root = root

    def _connect(self) -> ObjectStore:
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
        return LocalStore(self._root)

    def _delete(self, folder: str) -> None:
        # obstore does not list the temporary file of a write that was killed.
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self._root / folder)

    def _sync(self, path: str) -> None:
        for each in (self._root / path, (self._root / path).parent):
            descriptor = os.open(each, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


class BucketStore(FileStore):
    """Its endpoint, region and credentials come from the usual AWS_ variables."""

    def _connect(self) -> ObjectStore:
        return S3Store.from_url(
            self.url,
            client_options={"allow_http": True},
            retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=10)},
        )

    def _delete(self, folder: str) -> None:
        for page in obstore.list(self._open(), folder, chunk_size=1000):
            obstore.delete(self._open(), [each["path"] for each in page])
