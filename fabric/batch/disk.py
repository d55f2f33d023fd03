"""Locks and replaces files so that a kill, or a second run, loses nothing."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from fabric.errors import InvalidRequest


def beside(path: Path, suffix: str, *, hidden: bool = False) -> Path:
    return path.with_name(f"{'.' * hidden}{path.name}.{suffix}")


def plain_file(path: Path) -> Path:
    """Where the path leads, so that replacing the file keeps a link to it."""
    if path.exists() and not path.is_file():
        raise InvalidRequest(f"--output must be a plain file, since a rerun reads it: {path} is not")
    return path.resolve()


def claim(path: Path) -> BinaryIO:
    """Opens it for this process alone. The lock goes when the process does, however that happens."""
    file = path.open("a+b")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        pass
    else:
        if os.path.samestat(os.fstat(file.fileno()), path.stat()):  # else another run has just replaced it
            return file
    file.close()
    raise InvalidRequest(f"Another `fabric batch` is writing to {path}. Wait for it, or stop it")


def sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


@contextlib.contextmanager
def replacing(path: Path, *, like: Path | None = None, keep_open: bool = False) -> Iterator[BinaryIO]:
    """A locked draft that becomes `path` in one step. It has the permissions of `like`, or of `path`."""
    draft = beside(path, "draft", hidden=True)
    with contextlib.ExitStack() as cleanup:
        file = cleanup.enter_context(claim(draft))
        cleanup.callback(draft.unlink, missing_ok=True)
        file.truncate(0)
        file.seek(0)
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(like or path, draft)
        yield file
        sync(file)
        draft.replace(path)
        cleanup.pop_all()
    if not keep_open:
        file.close()
