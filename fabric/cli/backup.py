"""`fabric backup`"""

import os
import tempfile
from pathlib import Path
from typing import IO, Annotated

import msgspec
import typer

from fabric.cli._ask import on_redis
from fabric.cli._options import RedisUrl
from fabric.cli._print import note
from fabric.core import backup
from fabric.core.session import Session
from fabric.errors import InvalidRequest


def command(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Replaced only once the backup is whole.")],
    redis: RedisUrl = None,
) -> None:
    """Save the keys, as digests, the usage, and all that `fabric export` prints."""
    if not file.parent.is_dir() or (file.exists() and not file.is_file()):
        raise InvalidRequest(f"{file} must be a plain file, in a folder that exists.")
    if file.exists() and not _may_replace(file):
        raise InvalidRequest(f"{file} is there already, and is no backup. Choose another name.")
    with tempfile.TemporaryDirectory(dir=file.parent) as folder:
        partial = Path(folder, "backup")
        partial.touch(0o600)
        with partial.open("wb") as output:
            keys = on_redis(redis, lambda session: _write(session, output))
            output.flush()
            os.fsync(output.fileno())
        partial.replace(file)
    note(f"Saved the configuration, {keys:,} key(s) and the usage in {file}.")


def _may_replace(file: Path) -> bool:
    with file.open("rb") as existing:
        start = existing.read(32)
    return not start or b'{"type":"start",' in start


async def _write(session: Session, output: IO[bytes]) -> int:
    """Returns how many keys there are."""
    keys = 0
    async for line in backup.dump(session):
        output.write(msgspec.json.encode(line) + b"\n")
        keys += isinstance(line, backup.BackupKey)
    return keys
