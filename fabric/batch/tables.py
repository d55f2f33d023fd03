"""A table as a batch: a request from each row, and then the same table with the answers beside it."""

import contextlib
import hashlib
import io
import itertools
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, TypeAlias, cast

from fabric.batch import disk
from fabric.batch.csv_table import CsvTable, Dialect, write_csv
from fabric.batch.output import BatchOutput
from fabric.batch.records import describe
from fabric.batch.source import BatchInput, InputEntry
from fabric.batch.template import Template, column_of, fold
from fabric.errors import InvalidRequest
from fabric.protocol.json import Json, as_object, as_objects, as_string
from fabric.text import spreadsheet_text

if TYPE_CHECKING:
    from fabric.batch.parquet_table import ParquetTable

Table: TypeAlias = "CsvTable | ParquetTable"

PARQUET = (".parquet", ".pq")
SUFFIXES = (".csv", ".tsv", *PARQUET)
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")


def is_table(path: Path) -> bool:
    if path.suffix.lower() in WORKBOOKS:
        raise InvalidRequest(f'{path} is a workbook. Use a .csv file: Excel calls it "CSV UTF-8"')
    return path.suffix.lower() in SUFFIXES


class TableInput:
    """Reads a copy of the file, so that the answers go beside the rows that they were asked about."""

    def __init__(self, path: Path, prompt: str | None, system: str | None, extra_body: Json) -> None:
        self.skipped = 0
        """Rows with nothing in any column that the templates name. They get no request."""
        self._extra_body = extra_body
        self._templates = {"prompt": Template("--prompt", "{prompt}" if prompt is None else prompt)}
        if system is not None:
            self._templates["system"] = Template("--system", system)
        self._names = list(dict.fromkeys(name for each in self._templates.values() for name in each.names))
        if not self._names:
            raise InvalidRequest(
                "--prompt names no column, so every row would ask the same. Put {name} in it"
            )
        with contextlib.ExitStack() as cleanup:
            self._copy = cleanup.enter_context(tempfile.TemporaryFile())
            with path.open("rb") as file:
                shutil.copyfileobj(file, self._copy)
            self.table = _open(path, self._copy, self._names)
            try:
                self._indexes = [column_of(name, self.table.columns) for name in self._names]
            except InvalidRequest as error:
                example = f"--prompt 'Summarize: {{{self.table.columns[-1]:.40}}}'"
                why = f"say what to ask of each row, such as {example}" if prompt is None else error
                raise InvalidRequest(f"{path}: {why}") from None
            cleanup.pop_all()

    def close(self) -> None:
        self._copy.close()

    def entries(self) -> Iterator[InputEntry]:
        for position, (place, cells) in enumerate(self.table.rows(self._indexes), start=1):
            if not "".join(cells).strip():
                self.skipped += 1
                continue
            # A line break in a cell is saved as each system likes, and is the same prompt.
            named = {name: cell.replace("\r\n", "\n") for name, cell in zip(self._names, cells, strict=True)}
            messages = {field: template.fill(named) for field, template in self._templates.items()}
            yield InputEntry(place, position, self._extra_body | messages)


def _open(path: Path, file: BinaryIO, names: Sequence[str]) -> Table:
    if path.suffix.lower() not in PARQUET:
        return CsvTable(path, file, names)
    from fabric.batch.parquet_table import ParquetTable

    return ParquetTable(path, file)


class TableOutput:
    """The table that is written at the end, from the output in `answers_path`.

    A checksum beside it shows whether the file that it would replace is just an earlier run's.
    """

    def __init__(self, path: Path, table: Table, *, overwrite: bool) -> None:
        """Raises now whatever would stop the table from being written later."""
        self.path = disk.plain_file(path)
        self.answers_path = disk.beside(self.path, "jsonl")
        self.cut_short = 0
        """Answers that ended at their token limit."""
        self._checksums = disk.beside(self.path, "sha256", hidden=True)
        self._suffix = path.suffix.lower()
        self._table = table
        self._overwrite = overwrite
        self._check_replaceable()
        if self._suffix in PARQUET:
            import fabric.batch.parquet_table  # noqa: F401
        elif not isinstance(table, CsvTable):
            for _ in table.spreadsheet_rows():
                pass

    def write(self, source: BatchInput, output: BatchOutput) -> None:
        table, answers = self._table, self._answers(source, output)
        added = _new_names(table.columns)
        with disk.replacing(self.path) as file:
            if self._suffix in PARQUET:
                from fabric.batch.parquet_table import write_parquet

                write_parquet(file, table, [*_distinct(table.columns), *added], answers)
            else:
                own = table.columns if isinstance(table, CsvTable) else map(spreadsheet_text, table.columns)
                rows = (
                    [*cells, *(spreadsheet_text(text or "") for text in next(answers))]
                    for cells in table.spreadsheet_rows()
                )
                write_csv(file, self._dialect(output), itertools.chain([[*own, *added]], rows))
            replaced = self._check_replaceable()
            file.seek(0)
            with disk.replacing(self._checksums) as checksums:  # both, since a kill may leave either
                checksums.write(f"{replaced}\n{_checksum(file)}\n".encode())

    def _dialect(self, output: BatchOutput) -> Dialect:
        """The input's, as far as a spreadsheet would read it rightly under the output's name."""
        dialect = self._table.dialect
        if self._suffix == ".tsv":
            dialect = dialect._replace(delimiter="\t")
        elif dialect.delimiter == "\t" and self._table.path.suffix.lower() != ".csv":
            dialect = dialect._replace(delimiter=",")
        if dialect.line_end == "\r\n" and not output.is_ascii():
            dialect = dialect._replace(bom=True)  # without one, Excel does not read UTF-8
        return dialect

    def _check_replaceable(self) -> str:
        """The checksum of the file that is there, if it has to be checked."""
        if self._overwrite or not (self.path.exists() and self.path.stat().st_size):
            return ""
        with self.path.open("rb") as file:
            checksum = _checksum(file)
        if not (self._checksums.exists() and checksum.encode() in self._checksums.read_bytes()):
            fault = "is not as this command left it, or is some other file"
        elif not self.answers_path.exists():
            fault = f"would be run afresh, since {self.answers_path.name} is gone"
        else:
            return checksum
        raise InvalidRequest(f"{self.path} {fault}. Move it, choose another --output, or pass --overwrite")

    def _answers(self, source: BatchInput, output: BatchOutput) -> Iterator[tuple[str | None, str | None]]:
        """The answer and the error of each row, without end. A row that has no request has neither."""
        position = 0
        for line in source:
            yield from itertools.repeat((None, None), int(line.custom_id) - position - 1)
            position = int(line.custom_id)
            if line.number not in output:
                yield None, "not run"
            elif (record := output[line.number]).failed:
                yield None, _encodable(describe(record.outcome["error"]))
            else:
                body = as_object(as_object(record.outcome.get("response")).get("body"))
                choice = next(iter(as_objects(body.get("choices"))), {})
                self.cut_short += choice.get("finish_reason") == "length"
                yield _encodable(_content(as_object(choice.get("message")))), None
        yield from itertools.repeat((None, None))


def _content(message: Json) -> str:
    parts = "".join(as_string(part.get("text")) for part in as_objects(message.get("content")))
    return as_string(message.get("content")) or parts or as_string(message.get("refusal"))


def _encodable(text: str) -> str:
    """An answer that was cut short may end in half a surrogate pair."""
    return text.encode(errors="replace").decode()


def _checksum(file: BinaryIO) -> str:
    return hashlib.file_digest(cast(io.BufferedIOBase, file), "sha256").hexdigest()


def _new_names(columns: Sequence[str]) -> tuple[str, str]:
    taken = set(map(fold, columns))
    suffixes = itertools.chain([""], (f"_{number}" for number in itertools.count(2)))
    return next(names for s in suffixes if taken.isdisjoint(names := (f"answer{s}", f"error{s}")))


def _distinct(columns: Sequence[str]) -> list[str]:
    """A CSV may repeat a name, but Parquet's readers refuse that."""
    names: dict[str, None] = {}
    for column in columns:
        name = column
        while name in names or (name != column and name in columns):
            name += "_"
        names[name] = None
    return list(names)
