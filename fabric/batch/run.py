"""One run: read the input, have a back end answer what the output lacks, and write the table."""

import contextlib
from codecs import BOM_UTF8
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from fabric.batch.output import BatchOutput
from fabric.batch.source import BatchInput, jsonl_entries
from fabric.batch.tables import SUFFIXES, TableInput, TableOutput, is_table
from fabric.errors import InvalidRequest
from fabric.protocol.batch import parse_object
from fabric.protocol.json import Json

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_NOT_IN_EXTRA_BODY = ("messages", "prompt", "system", "custom_id", "url", "body")


class Backend(Protocol):
    async def check(self, source: BatchInput, path: Path) -> None:
        """Raises if the batch cannot start. It comes before the output at `path` is made or changed."""

    async def answer(self, source: BatchInput, output: BatchOutput) -> None:
        """Writes the lines that the output lacks."""


class Arguments(Struct, frozen=True, kw_only=True):
    """The command's flags that mean the same on either back end."""

    input: Path
    output: Path
    prompt: str | None = None
    system: str | None = None
    extra_body: str | None = None
    model: str | None = None
    max_tokens: int | None = None
    retry: bool = True
    overwrite: bool = False


class CommandRun:
    """Only `answer` needs an event loop, in which Ctrl-C would have to wait for a long file to be read."""

    def __init__(self, arguments: Arguments, note: Callable[[str], None]) -> None:
        """Reads and checks the input."""
        self._arguments, self._note = arguments, note
        self._path = path = arguments.output
        self._table = rows = None
        if path.exists() and path.samefile(arguments.input):
            raise InvalidRequest(f"{path} is the input. Choose another --output")
        with contextlib.ExitStack() as files:
            if _reads_table(arguments):
                rows = TableInput(arguments.input, arguments.prompt, arguments.system, _extra_body(arguments))
                files.callback(rows.close)
                if is_table(path):
                    self._table = TableOutput(path, rows.table, overwrite=arguments.overwrite)
                    self._path = self._table.answers_path
            elif path.suffix.lower() in SUFFIXES:
                note(f"Warning: {path} will hold JSON lines, not a table, since the input is not a table.")
            entries = rows.entries() if rows else jsonl_entries(arguments.input)
            self._source = BatchInput(
                arguments.input,
                entries,
                model=arguments.model,
                max_tokens=arguments.max_tokens,
                complain=note,
            )
            files.callback(self._source.close)
            self._files = files.pop_all()
        if rows and rows.skipped:
            note(f"Rows with nothing in the prompt's columns get no answer: {rows.skipped} of them.")

    def close(self) -> None:
        self._files.close()

    async def answer(self, backend: Backend) -> BatchOutput:
        """The output stays locked until the run is closed."""
        source, arguments = self._source, self._arguments
        await backend.check(source, self._path)
        output = BatchOutput(self._path, source, retry=arguments.retry, overwrite=arguments.overwrite)
        self._files.enter_context(output)
        if moved := output.set_aside:
            self._note(f"Answers whose requests changed or went: {moved}, moved to {output.stale_path}")
        await backend.answer(source, output)
        return output

    def finish(self, output: BatchOutput) -> None:
        """Writes the table, if that is what the output is to be."""
        if self._table:
            self._table.write(self._source, output)
            if self._table.cut_short:
                self._note(f"Answers that stopped at their token limit: {self._table.cut_short}.")


def _reads_table(arguments: Arguments) -> bool:
    """By the file's name. One that says nothing, such as a pipe's, is a CSV if there is a --prompt."""
    path = arguments.input
    if (arguments.prompt, arguments.system, arguments.extra_body) == (None, None, None):
        return not _starts_like_json(path) and is_table(path)
    if is_table(path) or (arguments.prompt is not None and path.suffix.lower() not in _JSON_SUFFIXES):
        return True
    raise InvalidRequest(f"--prompt, --system and --extra-body are for CSV and Parquet, not for {path}")


def _starts_like_json(path: Path) -> bool:
    """Release 0.1.0 reads JSON lines under any name. A pipe is not looked at, since that would use it up."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4096).removeprefix(BOM_UTF8).lstrip().startswith(b"{")


def _extra_body(arguments: Arguments) -> Json:
    try:
        fields = parse_object(arguments.extra_body or "") or {}
    except InvalidRequest:
        raise InvalidRequest("--extra-body must be a JSON object, such as '{\"temperature\": 0}'") from None
    if refused := [name for name in _NOT_IN_EXTRA_BODY if name in fields]:
        raise InvalidRequest(f"--extra-body cannot set {refused[0]}")
    return fields
