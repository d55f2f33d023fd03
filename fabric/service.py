"""What the fabric's own long-running processes share: their event loop and their log."""

import asyncio
import contextlib
import functools
import json
import logging
import sys
from collections.abc import Coroutine
from datetime import datetime
from typing import Any, TypeVar

from fabric.text import printable

T = TypeVar("T")


def run(main: Coroutine[Any, Any, T]) -> T:
    """Runs on uvloop where there is one, with as many sockets as the system allows."""
    if sys.platform == "win32":
        return asyncio.run(main)
    import resource

    import uvloop

    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError):  # macOS refuses its own "unlimited"
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return uvloop.run(main)


@functools.lru_cache(maxsize=1)
def _second(timestamp: int) -> str:
    return str(datetime.fromtimestamp(timestamp))


class _Lines(logging.Formatter):
    """One line per record. Facts go in `extra={"fields": {...}}`, and so stay apart in JSON."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = f"{_second(int(record.created))},{record.msecs:03.0f}"
        level, message = record.levelname.lower(), record.getMessage()
        fields = getattr(record, "fields", {})
        trace = {"trace": self.formatException(record.exc_info)} if record.exc_info else {}
        if self._as_json:
            return json.dumps({"time": time, "level": level, "message": message, **fields, **trace})
        facts = "".join(f" {name}={value!r}" for name, value in fields.items())
        return "\n".join([f"{time} {level} {printable(message)}{facts}", *trace.values()])


def log_to_stderr(*, as_json: bool = False) -> None:
    # There is a line for each job, so a record gathers nothing that the line does not show.
    logging._srcfile = None
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    handler = logging.StreamHandler()
    handler.setFormatter(_Lines(as_json))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("fabric").setLevel(logging.INFO)
