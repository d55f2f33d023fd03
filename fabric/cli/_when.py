"""Moments, as a user types them: a date, a date and a time, or a span such as `30d`."""

import contextlib
import re
from datetime import UTC, datetime, timedelta

from fabric.errors import InvalidRequest

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def past(text: str) -> datetime:
    """A span counts back from now."""
    return _parse(text, -1)


def future(text: str) -> datetime:
    """A span counts on from now."""
    if (moment := _parse(text, 1)) <= datetime.now(UTC):
        raise InvalidRequest(f"{text!r:.80} is not in the future.")
    return moment


def _parse(text: str, direction: int) -> datetime:
    """In UTC, which is also the zone of a time that names none."""
    with contextlib.suppress(ValueError, OverflowError):
        if span := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw])", text.strip().lower()):
            return datetime.now(UTC) + direction * timedelta(**{_UNITS[span[2]]: float(span[1])})
        moment = datetime.fromisoformat(text.strip().upper())
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    raise InvalidRequest(
        f"{text!r:.80} is not a time. Write it like 2026-03-01, 2026-03-01T09:30, 90m or 30d."
    )
