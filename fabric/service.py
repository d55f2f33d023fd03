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
    gc.freeze()  # imported modules live for ever, so the garbage collector can skip them
    gc.set_threshold(10_000)  # collecting rarely is cheap, since reference counts free a job's objects
    # Once glibc has freed a block this large, it reuses the memory of smaller ones. Until then it returns
    # each prompt's copies to the kernel, and the page faults are a fifth of a large request's cost.
    bytes(4 << 20)
    if sys.platform == "win32":
        return asyncio.run(main)
    import resource

    import uvloop

    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError):  # macOS refuses its own "unlimited"
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    return uvloop.run(main)


@functools.lru_cache(maxsize=1)
def _format_second(timestamp: int) -> str:
    return str(datetime.fromtimestamp(timestamp))


class _LineHandler(logging.Handler):
    """Writes one line per record, as text or JSON. Structured fields go in `extra={"fields": {...}}`."""

    def __init__(self) -> None:
        super().__init__()
        self.installed = self.as_json = False
        self.pending: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        trace = logging.Formatter().formatException(record.exc_info) if record.exc_info else ""
        message = record.getMessage() if self.as_json else printable(record.getMessage())
        self.add(record.levelname.lower(), message, getattr(record, "fields", {}), trace)
        self.flush()

    def add(self, level: str, message: str, fields: Mapping[str, object], trace: str = "") -> None:
        second, millisecond = divmod(time.time_ns() // 1_000_000, 1000)
        now = f"{_format_second(second)},{millisecond:03}"
        if self.as_json:
            record = {"time": now, "level": level, "message": message, **fields}
            line = json.dumps(record | {"trace": trace} if trace else record)
        else:
            pairs = "".join([f" {name}={value!r}" for name, value in fields.items()])
            line = f"{now} {level} {message}{pairs}"
            line = f"{line}\n{trace}" if trace else line
        self.pending.append(f"{line}\n")

    def flush(self) -> None:
        lines, self.pending = self.pending, []
        if lines:
            with contextlib.suppress(OSError):  # a full disk must not stop the jobs
                sys.stderr.write("".join(lines))


_handler = _LineHandler()


def log_to_stderr(*, as_json: bool = False) -> None:
    _handler.installed, _handler.as_json = True, as_json
    logging.basicConfig(handlers=[_handler], level=logging.WARNING, force=True)
    logging.getLogger("fabric").setLevel(logging.INFO)


def log_job(message: str, fields: Mapping[str, object]) -> None:
    """Logs a job's line. It bypasses `logging`, which would take a tenth of a short job's CPU time."""
    if _handler.installed:
        if not _handler.pending:  # jobs that end in one turn of the loop share one write
            asyncio.get_running_loop().call_soon(_handler.flush)
        _handler.add("info", message, fields)
