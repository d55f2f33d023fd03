"""A private Ollama, which shares no port, models or settings with one that the user runs."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from fabric.local import programs
from fabric.local.server import HOST, Server, listening

SLOTS = 4


def program() -> str:
    return programs.find(programs.OLLAMA)


def environment(store: Path, port: int) -> dict[str, str]:
    """For the server that keeps its models in `store`, and for commands that talk to it."""
    return {
        **os.environ,
        "HOME": str(store),
        "OLLAMA_HOST": f"{HOST}:{port}",
        "OLLAMA_MODELS": str(store / "models"),
        "OLLAMA_NUM_PARALLEL": str(SLOTS),
        "OLLAMA_NO_CLOUD": "1",
    }


@contextlib.contextmanager
def serve(store: Path, port: int) -> Iterator[Server]:
    with Server("Ollama", [program(), "serve"], env=environment(store, port)) as server:
        server.wait_until(lambda: listening(HOST, port))
        yield server
