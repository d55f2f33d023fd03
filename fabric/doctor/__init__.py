"""The checks behind `fabric doctor`: one module each for a Redis, an engine and a gateway."""

from typing import Literal

from msgspec import Struct


class Finding(Struct, frozen=True):
    """The result of one check. Unless it is `ok`, its message says what to change."""

    result: Literal["ok", "warn", "fail"]
    message: str
