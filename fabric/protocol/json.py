"""JSON as engines write it, which strict parsers refuse: it may hold -Infinity or a lone surrogate."""

import contextlib
import json
from typing import Any

import msgspec

Json = dict[str, Any]
"""A JSON object."""


def loads(data: bytes) -> Any:
    """Raises ValueError if the data is not JSON."""
    try:
        return json.loads(data.decode("utf-8-sig", "replace"), strict=False)
    except RecursionError:
        raise ValueError("JSON nested too deeply") from None


def loads_object(data: bytes) -> Json:
    """The JSON object, or an empty one if the data is anything else."""
    try:
        return as_object(loads(data))
    except ValueError:
        return {}


def dumps(value: object) -> bytes:
    """The inverse of `loads`. A lone surrogate is written as its escape."""
    # msgspec is several times as fast, which a failover of long answers needs. It writes NaN as null.
    with contextlib.suppress(UnicodeEncodeError):
        encoded = msgspec.json.encode(value)
        if b"null" not in encoded or msgspec.json.decode(encoded) == value:
            return encoded
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")


def as_object(value: object) -> Json:
    """The value if it is an object, else an empty one."""
    return value if isinstance(value, dict) else {}


def as_objects(value: object) -> list[Json]:
    """The objects in a list. Anything but a list has none."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def as_string(value: object) -> str:
    """The value if it is a string, else an empty one."""
    return value if isinstance(value, str) else ""


def without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
