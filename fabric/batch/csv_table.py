"""CSV as spreadsheets save it. The output is written in the input's dialect, so the same one opens it."""

import csv
import io
import re
from codecs import BOM_UTF8
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import BinaryIO, NamedTuple

from fabric.batch.source import text_lines
from fabric.batch.template import fold
from fabric.core.session import MAX_BODY
from fabric.errors import InvalidRequest

DELIMITERS = ",;\t|"
_SEP_LINE = re.compile(r'"?sep=([^"\r\n])"?[,;\t]*[\r\n]+', re.IGNORECASE)
_NOT_UTF8 = re.compile("[\udc80-\udcff]")


class Dialect(NamedTuple):
    delimiter: str = ","
    line_end: str = "\n"
    bom: bool = False
    sep_line: bool = False
    """Whether the file opens with a line such as `sep=;`, which tells Excel the delimiter."""


class CsvTable:
    """The first row that is not empty names the columns. Empty rows are left out."""

    def __init__(self, path: Path, file: BinaryIO, wanted: Collection[str]) -> None:
        """`wanted` are names that the header should have, which helps to tell the delimiter."""
        csv.field_size_limit(MAX_BODY)
        self.path = path
        file.seek(0)
        bom = file.read(len(BOM_UTF8)) == BOM_UTF8
        file.seek(0)
        # Bytes that are not UTF-8 are carried along, so that the line which holds them can be named.
        self._text = io.TextIOWrapper(file, "utf-8-sig", "surrogateescape", newline="")
        first = next(text_lines(path, self._text), "")
        declared = _SEP_LINE.fullmatch(first)
        self.dialect = Dialect(",", "\r\n" if first.endswith("\r\n") else "\n", bom, bool(declared))
        delimiter = declared[1] if declared else self._delimiter(wanted)
        self.dialect = self.dialect._replace(delimiter=delimiter)
        _, self.columns = next(self._records(delimiter), (0, []))
        if not self.columns:
            raise InvalidRequest(f"{path} is empty")

    def rows(self, indexes: Sequence[int]) -> Iterator[tuple[str, list[str]]]:
        """Each row's place, and its cells in these columns."""
        width, records = len(self.columns), self._records(self.dialect.delimiter)
        next(records)
        for place, cells in records:
            if any(cells[width:]):
                raise InvalidRequest(
                    f"{self.path}: line {place} has {len(cells)} cells and the header {width}. "
                    f"A cell with {self.dialect.delimiter!r} in it needs quotes around it"
                )
            yield f"line {place}", [cells[index] if index < len(cells) else "" for index in indexes]

    def spreadsheet_rows(self) -> Iterator[list[str]]:
        return (cells for _, cells in self.rows(range(len(self.columns))))

    def _delimiter(self, wanted: Collection[str]) -> str:
        """The one that finds the wanted names, and then the most columns. If several do, the rows decide."""

        def header_fit(delimiter: str) -> tuple[int, int]:
            try:
                _, header = next(self._records(delimiter), (0, []))
            except InvalidRequest:
                return -1, 0
            return len({*map(fold, wanted)} & {*map(fold, header)}), len(header)

        def rows_fit(delimiter: str) -> bool:
            try:
                return all(len(cells) <= best[1] for _, cells in self._records(delimiter))
            except InvalidRequest:
                return False

        fits = {delimiter: header_fit(delimiter) for delimiter in DELIMITERS}
        best = max(fits.values())
        tied = [delimiter for delimiter in DELIMITERS if fits[delimiter] == best]
        if "\t" in tied and self.path.suffix.lower() == ".tsv":
            return "\t"
        return next(filter(rows_fit, tied), tied[0]) if tied[1:] else tied[0]

    def _records(self, delimiter: str) -> Iterator[tuple[int, list[str]]]:
        """Each row that is not empty, after the line on which it starts."""
        self._text.seek(0)
        lines = text_lines(self.path, self._text)
        skipped = int(self.dialect.sep_line and bool(next(lines)))
        reader = csv.reader(lines, delimiter=delimiter, strict=True)
        place = skipped + 1
        try:
            for cells in reader:
                if _NOT_UTF8.search(text := "".join(cells)):
                    raise InvalidRequest(f'{self.path}: line {place} is not UTF-8. Save it as "CSV UTF-8"')
                if text.strip():
                    yield place, cells
                place = skipped + reader.line_num + 1
        except csv.Error as error:
            raise InvalidRequest(
                f"{self.path}: line {place} has a quote that does not close at its cell's end ({error}). "
                'In a cell that starts with ", write each other one as ""'
            ) from None


def write_csv(file: BinaryIO, dialect: Dialect, rows: Iterable[Sequence[str]]) -> None:
    def write(line: str) -> None:
        file.write((line.removesuffix("\r\n") + dialect.line_end).encode())

    file.write(BOM_UTF8 * dialect.bom)
    if dialect.sep_line:
        write(f"sep={dialect.delimiter}")
    # The writer quotes only the line breaks that its own terminator has, so that stays \r\n.
    csv.writer(SimpleNamespace(write=write), delimiter=dialect.delimiter).writerows(rows)
