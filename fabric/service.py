"""What the fabric's own long-running processes share: their event loop and their log."""

import asyncio
import contextlib
import functools
import gc
import json
import logging
import sys
import time
from collections.abc import Coroutine, Mapping
from datetime import datetime
from typing import Any, TypeVar

from fabric.text import printable

T = TypeVar("T")


def run(main: Coroutine[Any, Any, T]) -> T:
    """Runs on uvloop where there is one, with as many sockets as the system allows."""
    gc.freeze()  # what was imported stays, so the collector need never look at it
    gc.set_threshold(10_000)  # and a job's objects are mostly gone by the time that it looks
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


class _Lines(logging.Handler):
    """One line per record. Facts go in `extra={"fields": {...}}`, and so stay apart in JSON."""

    def __init__(self) -> None:
        super().__init__()
        self.installed = self.as_json = False
        self.unwritten: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        trace = logging.Formatter().formatException(record.exc_info) if record.exc_info else ""
        message = record.getMessage() if self.as_json else printable(record.getMessage())
        self.add(record.levelname.lower(), message, getattr(record, "fields", {}), trace)
        self.flush()

    def add(self, level: str, message: str, fields: Mapping[str, object], trace: str = "") -> None:
        second, millisecond = divmod(time.time_ns() // 1_000_000, 1000)
        now = f"{_second(second)},{millisecond:03}"
        if self.as_json:
            record = {"time": now, "level": level, "message": message, **fields}
            line = json.dumps(record | {"trace": trace} if trace else record)
        else:
            facts = "".join([f" {name}={value!r}" for name, value in fields.items()])
            line = f"{now} {level} {message}{facts}"
            line = f"{line}\n{trace}" if trace else line
        self.unwritten.append(f"{line}\n")

    def flush(self) -> None:
        lines, self.unwritten = self.unwritten, []
        if lines:
            with contextlib.suppress(OSError):  # a full disk must not stop the jobs
                sys.stderr.write("".join(lines))


_lines = _Lines()


def log_to_stderr(*, as_json: bool = False) -> None:
    _lines.installed, _lines.as_json = True, as_json
    logging.basicConfig(handlers=[_lines], level=logging.WARNING, force=True)
    logging.getLogger("fabric").setLevel(logging.INFO)


def log_job(message: str, fields: Mapping[str, object]) -> None:
    """The line that every job gets. By way of `logging` it would be a tenth of a short job's cost."""
    if _lines.installed:
        if not _lines.unwritten:  # jobs that end in one turn of the loop share one write
            asyncio.get_running_loop().call_soon(_lines.flush)
        _lines.add("info", message, fields)
