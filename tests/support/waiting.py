"""Waits on conditions. The timeouts only end a test that has failed, so they are long."""

import asyncio
import inspect
import time

PATIENCE = 60


def until(condition, timeout=PATIENCE):
    """Polls until `condition()` is true, and returns its value."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still {value!r} after {timeout} s"
        time.sleep(0.02)
    return value


async def eventually(condition, timeout=PATIENCE):
    """`until` that lets the event loop run. The condition may be async."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while True:
        value = condition()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        assert time.monotonic() < deadline, f"still {value!r} after {timeout} s"
        await asyncio.sleep(0.02)
