"""Server-sent events, as bytes.

An event is kept raw, with its closing blank line, so that it can be passed on unchanged. Nothing is
decoded here, because `str.splitlines` also breaks at U+2028, which a model's output may contain.
"""

import re
from codecs import BOM_UTF8
from collections.abc import Iterator

CONTENT_TYPE = "text/event-stream"
DONE = b"[DONE]"
"""The payload that closes an OpenAI stream."""

# Two line ends in a row. After "\n\r" it waits for one more byte, which may be the rest of a CRLF.
_BLANK_LINE = re.compile(rb"\n\n|\n\r\n|\r\r\n?|\n\r(?=[^\n])")


def is_stream(content_type: str) -> bool:
    """Whether a reply with this content type is SSE."""
    return content_type[: len(CONTENT_TYPE)].lower() == CONTENT_TYPE


def split(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Yields (end offset, event) for each whole event. An unfinished last one is left out."""
    start = 0
    if b"\r" in data:
        for blank in _BLANK_LINE.finditer(data):
            yield blank.end(), data[start : blank.end()]
            start = blank.end()
    else:
        while (end := data.find(b"\n\n", start) + 2) > 1:
            yield end, data[start:end]
            start = end


def payload(event: bytes) -> bytes | None:
    """The event's data, or None if it has none, as a comment does."""
    if event.startswith(b"data: ") and event.find(b"\n") == len(event) - 2 and b"\r" not in event:
        return event[6:-2]
    lines = field(event, b"data")
    return b"\n".join(lines) if lines else None


def payloads(data: bytes) -> Iterator[bytes]:
    """The data of each whole event that has any."""
    return filter(None, (payload(event) for _, event in split(data)))


def field(event: bytes, name: bytes) -> list[bytes]:
    """The value of each line with this field name."""
    lines = (line.partition(b":") for line in event.removeprefix(BOM_UTF8).splitlines())
    return [value.removeprefix(b" ") for key, _, value in lines if key == name]


def encode(data: bytes) -> bytes:
    """The event for a payload of one line."""
    return b"data: %s\n\n" % data


class Splitter:
    """Cuts a stream into whole events, in linear time however many reads one event takes."""

    __slots__ = ("rest",)

    def __init__(self) -> None:
        self.rest = bytearray()
        """The start of an event that is not whole yet."""

    def feed(self, data: bytes) -> list[bytes]:
        """The events that this read completes."""
        rest = self.rest
        if rest:
            unsearched = max(len(rest) - 2, 0)
            rest += data
            if not _BLANK_LINE.search(rest, unsearched):
                return []
            data = bytes(rest)
            rest.clear()
        elif data.find(b"\n\n") == len(data) - 2 >= 0 and b"\r" not in data:
            return [data]
        events = [event for _, event in split(data)]
        rest += data[sum(map(len, events)) :]
        return events
