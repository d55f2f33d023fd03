"""A batch's requests: checked whole before anything runs, then read back one at a time."""

import hashlib
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import msgspec
from msgspec import Struct

from fabric.core.session import MAX_BODY
from fabric.errors import InvalidRequest
from fabric.jobs import Request
from fabric.protocol import routes
from fabric.protocol.batch import HAS_NUL, RequestLine, parse_object, parse_request
from fabric.protocol.json import Json
from fabric.sdk import bodies

_SCHEMA = """
PRAGMA journal_mode = OFF;
CREATE TABLE lines (number INTEGER PRIMARY KEY, custom_id, digest, route, model, body);
CREATE TABLE ids (custom_id TEXT PRIMARY KEY, number, place) WITHOUT ROWID;
CREATE TABLE unanswered (digest, number, PRIMARY KEY (digest, number)) WITHOUT ROWID;
"""


class InputEntry(NamedTuple):
    """A line or a row of the input file."""

    place: str
    """Where a person finds it, such as "line 7"."""
    position: int
    """From 1, not counting blank lines. It is the `custom_id` of an entry that gives none."""
    fields: Json | InvalidRequest


class BatchLine(Struct, frozen=True):
    """One request of the batch. Its number counts from 1."""

    number: int
    custom_id: str | int
    digest: str
    """Of its route and body."""
    request: Request


class BatchInput:
    """The requests of a file with no bad line.

    They are kept in a temporary database: memory stays small, a pipe can be the input, and what runs is what
    was checked even if the file changes meanwhile.
    """

    def __init__(
        self,
        path: Path,
        entries: Iterable[InputEntry],
        *,
        model: str | None,
        max_tokens: int | None,
        complain: Callable[[str], None],
    ) -> None:
        """Tells `complain` of each bad entry, and then raises InvalidRequest if there was any."""
        self.count = 0
        self.targets: set[tuple[str | None, str]] = set()
        """Each model and route that is asked for."""
        self.responses_limit: int | None = None
        """`max_tokens`, if a Responses request got it. `digest` leaves that out, as release 0.1.0 did."""
        self._model = bodies.model_name(model)
        self._max_tokens = max_tokens
        self._hash = hashlib.sha256()
        self._db = sqlite3.connect("")  # on disk, and gone with the process
        try:
            self._db.executescript(_SCHEMA)
            self._load(path, entries, complain)
        except BaseException:
            self.close()
            raise
        self.digest = self._hash.hexdigest()[:24]
        """Names the requests, however the file spells them: spaces, line ends and a BOM do not count."""

    def close(self) -> None:
        self._db.close()

    def __iter__(self) -> Iterator[BatchLine]:
        return map(_line, self._db.execute("SELECT * FROM lines ORDER BY number"))

    def __getitem__(self, number: int) -> BatchLine:
        return _line(self._db.execute("SELECT * FROM lines WHERE number = ?", [number]).fetchone())

    def of_target(self, model: str | None, route: str) -> Iterator[BatchLine]:
        query = "SELECT * FROM lines WHERE model IS ? AND route = ? ORDER BY number"
        return map(_line, self._db.execute(query, [model, route]))

    def find(self, custom_id: str, digest: str) -> int:
        """The number of the line with this id and this request, or 0."""
        query = "SELECT number FROM ids JOIN lines USING (number) WHERE ids.custom_id = ? AND digest = ?"
        return _number(self._db.execute(query, [custom_id, digest]))

    def finder(self, wanted: Callable[[int], bool]) -> Callable[[str], int]:
        """A function from a digest to the number of a wanted line that has it, or 0. It gives each once."""
        self._db.execute("DELETE FROM unanswered")
        rows = (row for row in self._db.execute("SELECT digest, number FROM lines") if wanted(row[1]))
        self._db.executemany("INSERT INTO unanswered VALUES (?, ?)", rows)

        def take(digest: str) -> int:
            number = _number(
                self._db.execute("SELECT min(number) FROM unanswered WHERE digest = ?", [digest])
            )
            self._db.execute("DELETE FROM unanswered WHERE digest = ? AND number = ?", [digest, number])
            return number

        return take

    def _load(self, path: Path, entries: Iterable[InputEntry], complain: Callable[[str], None]) -> None:
        bad = 0
        for place, position, fields in entries:
            try:
                if isinstance(fields, InvalidRequest):
                    raise fields
                self._keep(_parse(fields, position), place)
            except InvalidRequest as error:
                bad += 1
                complain(f"{path}: {place}: {error}")
        if bad:
            raise InvalidRequest(f"Nothing was run: fix the {bad} bad line{'s' * (bad > 1)} of {path}")
        if not self.count:
            raise InvalidRequest(f"{path} holds no requests")

    def _keep(self, line: RequestLine, place: str) -> None:
        custom_id, route, body = line.custom_id, line.route, line.body
        if self._model and not line.model:
            body["model"] = self._model
        limited = "max_tokens" in body or "max_completion_tokens" in body
        if self._max_tokens and not limited and route in (routes.CHAT, routes.COMPLETIONS, routes.MESSAGES):
            body["max_tokens"] = self._max_tokens
        model, data = bodies.model_name(body.get("model")), bodies.encode(body)
        self._hash.update(msgspec.msgpack.encode((custom_id, route, data)))
        if self._max_tokens and route == routes.RESPONSES and "max_output_tokens" not in body:
            self.responses_limit = self._max_tokens
            data = bodies.encode(body | {"max_output_tokens": self._max_tokens})
        if len(data) > MAX_BODY:
            raise InvalidRequest(f"the request is over the limit of {MAX_BODY // 2**20} MiB")

        self.count += 1
        try:
            self._db.execute("INSERT INTO ids VALUES (?, ?, ?)", [str(custom_id), self.count, place])
        except sqlite3.IntegrityError:
            (first,) = self._db.execute(
                "SELECT place FROM ids WHERE custom_id = ?", [str(custom_id)]
            ).fetchone()
            raise InvalidRequest(f"duplicate custom_id {custom_id!r:.80}, first on {first}") from None
        digest = hashlib.sha256(route.encode() + data).hexdigest()[:24]
        row = self.count, custom_id, digest, route, model, data
        self._db.execute("INSERT INTO lines VALUES (?, ?, ?, ?, ?, ?)", row)
        self.targets.add((model, route))


def jsonl_entries(path: Path) -> Iterator[InputEntry]:
    position = 0
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for place, text in enumerate(text_lines(path, file), start=1):
            fields: Json | InvalidRequest | None
            try:
                fields = parse_object(text)
            except InvalidRequest as error:
                fields = error
            if fields is not None:
                position += 1
                yield InputEntry(f"line {place}", position, fields)


def text_lines(path: Path, file: TextIO) -> Iterator[str]:
    """Stops at once on a binary file, since there is no use in naming each of its lines."""
    for place, text in enumerate(iter(lambda: file.readline(MAX_BODY + 1), ""), start=1):
        if "\0" in text:
            raise InvalidRequest(f"{path}: line {place} {HAS_NUL}")
        if len(text) > MAX_BODY:
            raise InvalidRequest(f"{path}: line {place} is over the limit of {MAX_BODY // 2**20} MiB")
        yield text


def _parse(fields: Json, position: int) -> RequestLine:
    if "body" not in fields and "url" not in fields:
        if "prompt" not in fields:
            raise InvalidRequest('a line has custom_id, url and body, or a "prompt"')
        custom_id = fields.pop("custom_id", str(position))
        body = {"messages": bodies.messages(fields.pop("prompt"), fields.pop("system", None)), **fields}
        fields = {"custom_id": custom_id, "url": routes.CHAT, "body": body}
    line = parse_request(fields)
    if line.route == routes.CHAT:
        bodies.messages(line.body["messages"])
    return line


def _line(row: Any) -> BatchLine:
    number, custom_id, digest, route, model, body = row
    return BatchLine(number, custom_id, digest, Request(route, body, model))


def _number(rows: sqlite3.Cursor) -> int:
    row = rows.fetchone()
    return (row and row[0]) or 0
