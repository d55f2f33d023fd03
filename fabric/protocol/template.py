"""Recognises an event that differs from an earlier one only in its text, without parsing it."""

import re
from typing import Self

import msgspec

_decode_string = msgspec.json.Decoder(str).decode


class EventTemplate:
    """An event with a hole where one JSON string was."""

    __slots__ = ("_prefix", "_suffix")

    def __init__(self, prefix: bytes, suffix: bytes) -> None:
        self._prefix, self._suffix = prefix, suffix

    @classmethod
    def around(cls, event: bytes, field: str, text: str) -> Self | None:
        """None unless `field` is named once in the event, with `text` as its value."""
        # Inside a JSON string these quotes would be escaped, so no text of the model's can match.
        found = list(re.finditer(rb'"%b": ?("(?:[^"\\]|\\.)*+")' % field.encode(), event))
        if len(found) != 1:
            return None
        template = cls(event[: found[0].start(1)], event[found[0].end() :])
        return template if template.text_of(event) == text else None

    def text_of(self, event: bytes) -> str | None:
        """The string in the hole, or None if the event differs in any other way."""
        prefix, suffix = self._prefix, self._suffix
        if not (event.startswith(prefix) and event.endswith(suffix)):
            return None
        try:
            return _decode_string(event[len(prefix) : -len(suffix)])
        except ValueError:
            return None
