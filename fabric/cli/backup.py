"""`fabric backup`"""

import collections
import os
import tempfile
from pathlib import Path
from typing import IO, Annotated

import msgspec
import typer

from fabric.cli._ask import ask
from fabric.cli._options import RedisUrl
from fabric.cli._print import note
from fabric.core import backup
from fabric.core.session import Session
from fabric.errors import InvalidRequest


def command(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Replaced only once the backup is whole.")],
    redis: RedisUrl = None,
) -> None:
    """Save the keys, as digests, and the usage. `fabric export` saves the rest."""
    if not file.parent.is_dir() or (file.exists() and not file.is_file()):
        raise InvalidRequest(f"{file} must be a plain file, in a folder that exists.")
    with tempfile.TemporaryDirectory(dir=file.parent) as folder:
        partial = Path(folder, "backup")
        partial.touch(0o600)
        with partial.open("wb") as output:
            lines = ask(redis, lambda session: _write(session, output))
            output.flush()
            os.fsync(output.fileno())
        partial.replace(file)
    note(
        f"Saved {lines[backup.BackupKey]:,} key(s) and {lines[backup.BackupDay]:,} day(s) of usage in {file}."
    )


async def _write(session: Session, output: IO[bytes]) -> collections.Counter[type]:
    lines = collections.Counter[type]()
    async for line in backup.dump(session):
        output.write(msgspec.json.encode(line) + b"\n")
        lines[type(line)] += 1
    return lines
