"""The input file: checked whole before anything runs, then read back one request at a time."""

import hashlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from fabric.core.session import MAX_BODY
from fabric.errors import InvalidRequest
from fabric.jobs import Request
from fabric.protocol import routes
from fabric.protocol.batch import HAS_NUL, parse_object, parse_request
from fabric.sdk import bodies


class BatchLine(Struct, frozen=True, array_like=True):
    """One request of the file. Its number counts from 1, and blank lines do not count."""

    number: int
    custom_id: str | int
    request: Request


class BatchInput:
    """The requests of a file with no bad line.

    They are kept in a temporary file: memory stays small, a pipe can be the input, and what runs is what
    was checked even if the file changes meanwhile.
    """

    def __init__(
        self, path: Path, *, model: str | None, max_tokens: int | None, complain: Callable[[str], None]
    ) -> None:
        """Tells `complain` of each bad line, and then raises InvalidRequest if there was any."""
        self.count = 0
        self.targets: set[tuple[str | None, str]] = set()
        """Each model and route that is asked for."""
        self._model = bodies.model_name(model)
        self._max_tokens = max_tokens
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115 - closed with the source
        self._hash = hashlib.sha256()
        try:
            self._load(path, complain)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._spool.close()

    def __iter__(self) -> Iterator[BatchLine]:
        self._spool.seek(0)
        while size := int.from_bytes(self._spool.read(4)):
            yield msgspec.msgpack.decode(self._spool.read(size), type=BatchLine)

    @property
    def digest(self) -> str:
        """Names the requests, however the file spells them: spaces, line ends and a BOM do not count."""
        return self._hash.hexdigest()[:24]

    def _load(self, path: Path, complain: Callable[[str], None]) -> None:
        first_seen: dict[str, int] = {}
        bad = 0
        for place, text in _texts(path):
            self.count += 1
            try:
                line = self._parse(text)
                if (first := first_seen.setdefault(str(line.custom_id), place)) != place:
                    raise InvalidRequest(f"duplicate custom_id {line.custom_id!r:.80}, first on line {first}")
            except InvalidRequest as error:
                bad += 1
                complain(f"{path}: line {place}: {error}")
            else:
                self._keep(line)
        if bad:
            raise InvalidRequest(f"Nothing was run: fix the {bad} bad line{'s' * (bad > 1)} of {path}")
        if not self.count:
            raise InvalidRequest(f"{path} holds no requests")

    def _keep(self, line: BatchLine) -> None:
        request = line.request
        self._hash.update(msgspec.msgpack.encode((line.custom_id, request.route, request.body)))
        packed = msgspec.msgpack.encode(line)
        self._spool.write(len(packed).to_bytes(4) + packed)
        self.targets.add((request.model, request.route))

    def _parse(self, text: str) -> BatchLine:
        fields = parse_object(text) or {}
        if "prompt" in fields and "body" not in fields and "url" not in fields:
            custom_id = fields.pop("custom_id", str(self.count))
            body = {"messages": bodies.messages(fields.pop("prompt"), fields.pop("system", None)), **fields}
            fields = {"custom_id": custom_id, "url": routes.CHAT, "body": body}
        elif "body" not in fields and "url" not in fields:
            raise InvalidRequest('a line has custom_id, url and body, or a "prompt"')
        line = parse_request(fields)
        if line.route == routes.CHAT:
            bodies.messages(line.body["messages"])
        request = bodies.service(
            line.route, self._complete(line.route, line.body), None, {}, streamed=False, content_type=None
        )
        return BatchLine(self.count, line.custom_id, request)

    def _complete(self, route: str, body: dict[str, Any]) -> dict[str, Any]:
        """The body with the command's defaults."""
        if self._model and not body.get("model"):
            body["model"] = self._model
        limited = "max_tokens" in body or "max_completion_tokens" in body
        if self._max_tokens and not limited and route in (routes.CHAT, routes.COMPLETIONS, routes.MESSAGES):
            body["max_tokens"] = self._max_tokens
        return body


def _texts(path: Path) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, after its place in the file."""
    # Bytes that are not UTF-8 are carried along, so that the line which holds them can be named.
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for place, text in enumerate(iter(lambda: file.readline(MAX_BODY + 1), ""), start=1):
            if "\0" in text:  # no use in naming every line of such a file
                raise InvalidRequest(f"{path}: line {place} {HAS_NUL}")
            if len(text) > MAX_BODY:
                raise InvalidRequest(f"{path}: line {place} is over the limit of {MAX_BODY // 2**20} MiB")
            if text := text.lstrip("\ufeff").strip():  # files that were joined have a BOM each
                yield place, text
