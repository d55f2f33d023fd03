"""The user's cache of programs and models. An entry whose build was interrupted is built again."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from fabric.errors import FabricError
from fabric.local.console import say

_COMPLETE = ".whole"
"""The file that marks an entry as complete."""


def root() -> Path:
    if chosen := os.environ.get("FABRIC_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fabric"


def has(name: str) -> bool:
    return os.path.exists(root() / name / _COMPLETE)


def entry(name: str, build: Callable[[Path], None]) -> Path:
    """The folder called `name`, which `build` fills if no process has yet.

    It is built in place and then marked, not renamed, because conda packages embed their own path.
    """
    folder = root() / name
    if has(name):
        return folder
    try:
        with _locked(folder.with_name(f"{folder.name}.lock")):
            if not has(name):
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                build(folder)
                (folder / _COMPLETE).touch()
    except OSError as error:
        raise FabricError(
            f"Cannot write to {folder}: {error.strerror}. FABRIC_CACHE_DIR chooses another place."
        ) from None
    return folder


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"Waiting for another process to fetch {path.stem}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield
