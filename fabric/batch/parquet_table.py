"""Parquet, read and written some rows at a time. It needs pyarrow, so import it when needed."""

import contextlib
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from fabric.batch.csv_table import CsvTable, Dialect
from fabric.errors import InvalidRequest
from fabric.text import spreadsheet_text

try:
    import pyarrow as pa
    import pyarrow.parquet as pq
except ImportError:
    raise InvalidRequest("Parquet needs pyarrow. Install the extra `parquet`, or use CSV") from None

ROWS_AT_A_TIME = 256
ROW_GROUP_BYTES = 16 << 20


class ParquetTable:
    dialect = Dialect()

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path = path
        with self._reading():
            # Without these two options, a whole row group is read into memory.
            self._file = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            self.schema = self._file.schema_arrow
        self.columns: list[str] = self.schema.names

    def batches(self) -> Iterator[Any]:
        with self._reading():
            yield from self._file.iter_batches(ROWS_AT_A_TIME, use_threads=False)

    def rows(self, indexes: Sequence[int]) -> Iterator[tuple[str, list[str]]]:
        """Each row's place, and its cells in these columns as text."""
        numbers = itertools.count(1)
        for batch in self.batches():
            for cells in zip(*(self._texts(batch, index) for index in indexes), strict=True):
                yield f"row {next(numbers)}", list(cells)

    def spreadsheet_rows(self) -> Iterator[list[str]]:
        """A string has never been a formula, and must not become one. A negative number stays a number."""
        kinds = [field.type for field in self.schema]
        numeric = [pa.types.is_primitive(kind) or pa.types.is_decimal(kind) for kind in kinds]
        for _, cells in self.rows(range(len(kinds))):
            yield [
                cell if number else spreadsheet_text(cell)
                for cell, number in zip(cells, numeric, strict=True)
            ]

    def _texts(self, batch: Any, index: int) -> list[str]:
        """A null is empty, and a list, a map or a struct is JSON."""
        column = batch.column(index)
        try:
            if not (pa.types.is_nested(column.type) or isinstance(column.type, pa.BaseExtensionType)):
                return [text or "" for text in column.cast(pa.large_string()).to_pylist()]
            return [_text(value) for value in column.to_pylist()]
        except (pa.ArrowException, ValueError):
            raise InvalidRequest(
                f"{self.path}: column {self.columns[index]!r:.60} holds {column.type} that is not text, "
                "so it cannot go in a prompt or a CSV"
            ) from None

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError) as error:
            raise InvalidRequest(f"{self.path} cannot be read as Parquet: {error}") from None


def _text(value: object) -> str:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=_text)
    return "" if value is None else value.decode() if isinstance(value, bytes) else str(value)


def write_parquet(
    file: BinaryIO,
    table: CsvTable | ParquetTable,
    names: Sequence[str],
    added: Iterator[Sequence[str | None]],
) -> None:
    """The table with more columns of text. `names` are those of all columns."""
    strings = [pa.field(name, pa.string()) for name in names]
    width = len(table.columns)
    batches: Iterator[list[Any]]
    if isinstance(table, ParquetTable):
        schema = table.schema
        for field in strings[width:]:
            schema = schema.append(field)
        batches = (batch.columns for batch in table.batches())
    else:
        schema, rows = pa.schema(strings), table.spreadsheet_rows()
        batches = map(_arrays, iter(lambda: list(itertools.islice(rows, ROWS_AT_A_TIME)), []))
    with pq.ParquetWriter(file, schema) as writer:
        group, size = [], 0
        for columns in batches:
            more = _arrays(list(itertools.islice(added, len(columns[0]))))
            group.append(pa.RecordBatch.from_arrays([*columns, *more], schema=schema))
            if (size := size + group[-1].nbytes) >= ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group))
                group, size = [], 0
        if group:
            writer.write_table(pa.Table.from_batches(group))


def _arrays(rows: Sequence[Sequence[str | None]]) -> list[Any]:
    return [pa.array(column, pa.string()) for column in zip(*rows, strict=True)]
