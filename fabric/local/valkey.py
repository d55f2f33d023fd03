"""A private Valkey, or Redis where that is what the machine has."""

import contextlib
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from fabric.local import programs
from fabric.local.server import Server, listening


def program() -> str:
    installed = filter(None, map(shutil.which, ("valkey-server", "redis-server")))
    return next(filter(_is_supported, installed), None) or programs.fetch(programs.VALKEY)


def _is_supported(path: str) -> bool:
    """Some distributions still have Redis 6, which cannot run the fabric's scripts."""
    try:
        version = subprocess.run([path, "--version"], capture_output=True).stdout
    except OSError:
        return False
    return bool((major := re.search(rb" v=(\d+)", version)) and int(major[1]) >= 7)


@contextlib.contextmanager
def serve(host: str, port: int) -> Iterator[Server]:
    """Runs a server that keeps nothing on disk."""
    path = program()
    # --dir is the program's own folder, so that a dump.rdb in the current one is not loaded.
    flags = ["--bind", host, "--port", str(port), "--save", "", "--dir", str(Path(path).parent)]
    with Server(Path(path).name, [path, *flags]) as server:
        server.wait_until(lambda: listening(host, port))
        yield server
