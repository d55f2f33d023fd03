"""Checks a batch's whole input before any of it runs."""

import collections
import hashlib
from collections.abc import Awaitable, Callable

from fabric.bus.schema.files import BatchError
from fabric.errors import InvalidRequest, UnknownModel
from fabric.gateway.batches import lines
from fabric.gateway.batches.lease import Lease
from fabric.gateway.errors import Forbidden
from fabric.gateway.files.store import FileStore
from fabric.protocol import body
from fabric.protocol.batch import RequestLine, parse_object, parse_request

MAX_REQUESTS = 2_000_000
MAX_LINES = 3 * MAX_REQUESTS  # with the blank ones
MAX_MODELS = 100
MAX_ERRORS = 100
MAX_DEPTH = 200
"""Of a line's JSON. The parser's limit varies with the stack, so a line could pass here and fail later."""

_ENDS_IN_CR = "the lines end in CR alone: save the file with LF or CRLF"


class Validation:
    def __init__(self, lease: Lease, resolve: Callable[[RequestLine], Awaitable[str]]) -> None:
        """`resolve` gives the full name of a line's model, or raises if the batch may not use it."""
        self.total = self.last_line = 0
        self.models: dict[str, str] = {}
        self.errors: list[BatchError] = []
        self._lease, self._batch, self._resolve = lease, lease.batch, resolve
        self._ids = _FirstSeen()

    async def run(self, store: FileStore, max_line: int) -> None:
        try:
            async for span, text in lines.read_lines(store, self._batch.input, lines.Span(), max_line):
                await self._check(span.number, text)
                if self.total > MAX_REQUESTS or span.number > MAX_LINES:
                    limits = f"{MAX_REQUESTS:,} requests, on at most {MAX_LINES:,} lines"
                    return self._note("too_many_requests", f"a batch has at most {limits}")
                if len(self.errors) == MAX_ERRORS or b"\0" in text or self._lease.batch.ending:
                    return None
        except lines.LineTooLong as error:
            self._note("request_too_large", str(error), error.number)
        if not (self.total or self.errors):
            self._note("empty_file", "the input file holds no requests")
        return None

    async def _check(self, number: int, text: bytes) -> None:
        if body.has_many_items(text):
            return self._note("request_too_large", f"over {body.MAX_ITEMS:,} commas and brackets", number)
        try:
            if (fields := parse_object(text.decode(errors="surrogateescape"))) is None:
                return None
        except InvalidRequest as error:
            cause = _ENDS_IN_CR if b"}\r{" in text else str(error)
            return self._note("invalid_json_line", cause, number)
        try:
            line = parse_request(fields)
        except InvalidRequest as error:
            return self._note(error.code, str(error), number)
        if text.count(b"[") + text.count(b"{") > MAX_DEPTH and _depth(fields) > MAX_DEPTH:
            return self._note("invalid_json_line", f"nested over {MAX_DEPTH} levels deep", number)
        self.total, self.last_line = self.total + 1, number
        if (first := self._ids.setdefault(str(line.custom_id), number)) != number:
            message = f"duplicate custom_id {line.custom_id!r:.80}, first on line {first}"
            self._note("duplicate_custom_id", message, number, "custom_id")
        elif line.route != self._batch.endpoint:
            message = f'"url" must be the batch\'s endpoint, {self._batch.endpoint}, not {line.route!r:.80}'
            self._note("invalid_url", message, number, "url")
        elif (line.model or "") not in self.models:
            await self._check_model(number, line)
        return None

    async def _check_model(self, number: int, line: RequestLine) -> None:
        try:
            if len(self.models) == MAX_MODELS:
                raise InvalidRequest(f"a batch may name at most {MAX_MODELS} models")
            self.models[line.model or ""] = await self._resolve(line)
        except (UnknownModel, Forbidden, InvalidRequest) as error:
            code = "model_not_found" if isinstance(error, UnknownModel) else error.code
            self._note(code, str(error), number, "body.model")

    def _note(self, code: str, message: str, line: int | None = None, param: str | None = None) -> None:
        self.errors.append(BatchError(code, message[:300], line, param))


def _depth(value: object) -> int:
    depth, level = 0, [value]
    while nested := [each for each in level if isinstance(each, dict | list)]:
        level = [item for each in nested for item in (each.values() if isinstance(each, dict) else each)]
        depth += 1
    return depth


class _FirstSeen:
    """The line on which each text first came. It takes 16 bytes for a text, where a dict takes over 100."""

    _DIGEST, _NUMBER, _BUCKETS = 12, 4, 8192

    def __init__(self) -> None:
        self._buckets = collections.defaultdict[int, bytearray](bytearray)

    def setdefault(self, text: str, number: int) -> int:
        digest = hashlib.blake2b(text.encode(), digest_size=self._DIGEST).digest()
        bucket = self._buckets[int.from_bytes(digest[:2]) % self._BUCKETS]
        if (at := bucket.find(digest)) >= 0:
            return int.from_bytes(bucket[at + self._DIGEST :][: self._NUMBER])
        bucket += digest + number.to_bytes(self._NUMBER)
        return number
