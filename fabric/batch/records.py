"""The lines of an output file: OpenAI's, with the digest of the request that each one answers."""

import json
import re
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from fabric.errors import InvalidRequest
from fabric.protocol.batch import HAS_NUL, format_line
from fabric.protocol.json import Json, as_object

_OPENING = b'{"id":"batch_req_'
_ID = re.compile(r"batch_req_([0-9a-f]{24})_([0-9]{1,12})")
_NUMBERS = re.compile(r"[0-9a-f-]*[0-9][0-9a-f-]*")
_MAX_CAUSES = 1000


class OutputLine(NamedTuple):
    input_digest: str
    number: int
    """The request's number in that input."""
    custom_id: str | int
    request_digest: str | None
    """Release 0.1.0 wrote none."""
    outcome: Json
    """The line's `response` and `error`."""

    @property
    def failed(self) -> bool:
        return self.outcome["error"] is not None

    def encode(self) -> bytes:
        head = {"id": f"batch_req_{self.input_digest}_{self.number}", "custom_id": self.custom_id}
        return format_line({**head, **self.outcome, "request_digest": self.request_digest})


def decode(text: bytes) -> OutputLine:
    """Raises ValueError if the text is not a line that this command wrote."""
    try:
        fields = json.loads(text.removeprefix(BOM_UTF8).decode())
        found = _ID.fullmatch(fields.pop("id"))
        custom_id, digest = fields.pop("custom_id"), fields.pop("request_digest", None)
        f"{custom_id}{digest}".encode()
    except (LookupError, TypeError, AttributeError, RecursionError):
        raise ValueError from None
    if not (found and "error" in fields and isinstance(digest, str | None)):
        raise ValueError
    return OutputLine(found[1], int(found[2]), custom_id, digest, fields)


def read(path: Path, file: BinaryIO) -> Iterator[tuple[int, OutputLine]]:
    """Each line's offset and record. A torn last line is left out."""
    file.seek(0)
    end, ours = 0, False
    for place, raw in enumerate(file, start=1):
        offset, end = end, end + len(raw)
        if not (text := raw.removeprefix(BOM_UTF8).strip()):
            continue
        try:
            record = decode(text)
        except ValueError:
            begun = _OPENING.startswith(text[: len(_OPENING)]) and not _is_json(text)
            if not raw.endswith(b"\n") and (ours or begun):
                return
            fault = HAS_NUL if b"\0" in raw else "is not this command's output in UTF-8. Repair it"
            raise InvalidRequest(f"{path}: line {place} {fault}, or choose another --output") from None
        ours = True
        yield offset, record


def _is_json(text: bytes) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def describe(error: object) -> str:
    fields = as_object(error)
    return f"{fields.get('code')}: {fields.get('message')}"


class Tally:
    """Counts how lines ended. Errors that differ only in their numbers and ids are one cause."""

    def __init__(self) -> None:
        self.succeeded = self.failed = 0
        self._causes: Counter[str] = Counter()
        self._examples: dict[str, str] = {}

    def add(self, record: OutputLine) -> None:
        if not record.failed:
            self.succeeded += 1
            return
        self.failed += 1
        text = describe(record.outcome["error"])[:300]
        cause = _NUMBERS.sub("", text)
        if cause not in self._causes and len(self._causes) >= _MAX_CAUSES:
            cause = text.partition(":")[0]
        self._causes[cause] += 1
        self._examples.setdefault(cause, f"such as {record.custom_id!r:.60}: {text}")

    def commonest_causes(self) -> list[str]:
        return [f"{count} failed, {self._examples[cause]}" for cause, count in self._causes.most_common(3)]
