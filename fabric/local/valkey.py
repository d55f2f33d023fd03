"""A private Valkey, or Redis where that is what the machine has."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from fabric.local import programs
from fabric.local.server import Server, listening


def program() -> str:
    return programs.find(programs.VALKEY, "redis-server")


@contextlib.contextmanager
def serve(host: str, port: int) -> Iterator[Server]:
    """Runs one that keeps nothing on disk."""
    path = program()
    # It would load a dump.rdb that it found in the current folder, so it gets the program's.
    flags = ["--bind", host, "--port", str(port), "--save", "", "--dir", str(Path(path).parent)]
    with Server(Path(path).name, [path, *flags]) as server:
        server.wait_until(lambda: listening(host, port))
        yield server
