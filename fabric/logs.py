"""Logging for faults that repeat."""

import logging
import time
from collections.abc import Hashable


class RateLimitedLog:
    """Logs each kind of message at most once in `interval` seconds, and counts those left out.

    A message's kind is its format string and `key`. Keys must come from a small set, such as the
    names of the scripts, since each is remembered.
    """

    def __init__(self, logger: logging.Logger, interval: float = 30) -> None:
        self._logger, self._interval = logger, interval
        self._kinds: dict[Hashable, tuple[float, int]] = {}  # when it is next due, and how many were left out

    def info(self, message: str, *args: object, key: Hashable = None) -> None:
        self._log(logging.INFO, message, args, key)

    def warning(self, message: str, *args: object, key: Hashable = None) -> None:
        self._log(logging.WARNING, message, args, key)

    def error(self, message: str, *args: object, key: Hashable = None) -> None:
        self._log(logging.ERROR, message, args, key)

    def exception(self, message: str, *args: object, key: Hashable = None) -> None:
        """An error with the traceback of the exception that is being handled."""
        self._log(logging.ERROR, message, args, key, exc_info=True)

    def _log(
        self, level: int, message: str, args: tuple[object, ...], key: Hashable, exc_info: bool = False
    ) -> None:
        now = time.monotonic()
        due, left_out = self._kinds.get((message, key), (now, 0))
        if now < due:
            self._kinds[message, key] = due, left_out + 1
            return
        self._kinds[message, key] = now + self._interval, 0
        suffix = f" ({left_out} more like it were not logged)" if left_out else ""
        self._logger.log(level, message + suffix, *args, exc_info=exc_info, stacklevel=3)
