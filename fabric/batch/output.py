"""The output file, which is also the record of a batch's progress.

Each line has the digest of the request that it answers. So the file itself says what is left to do, wherever
it is moved and however the input is edited. An answer to a request that the input no longer has is set aside
in a second file, and taken from there if the request comes back.
"""

import contextlib
import io
import os
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, Self

from fabric.batch import disk, records
from fabric.batch.records import Record, Tally
from fabric.batch.source import BatchInput, BatchLine
from fabric.errors import InvalidRequest
from fabric.protocol.json import Json


class BatchOutput:
    """Appends one line for each request. A lock keeps a second process from the same file."""

    def __init__(self, path: Path, source: BatchInput, *, retry: bool, overwrite: bool = False) -> None:
        """Reads the lines of an earlier run.

        Args:
            retry: Take its failures out, to be run again.
            overwrite: Go on even if none of its answers is to a request of this input.
        """
        self.path = disk.plain_file(path)
        self.stale_path = disk.beside(self.path, "stale")
        self.set_aside = 0
        """How many answers this run has moved to `stale_path`."""
        self._source = source
        self._file = disk.claim(self.path)
        try:
            self._resume(retry=retry, overwrite=overwrite)
        except BaseException:
            self._file.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._file:
            self.sync()

    def __contains__(self, number: int) -> bool:
        return self._offsets[number] >= 0

    def __getitem__(self, number: int) -> Record:
        self._file.seek(self._offsets[number])
        return records.decode(self._file.readline())

    def write(self, line: BatchLine, outcome: Json) -> None:
        """Once this returns, the line outlives the process."""
        self._append(self._file, line, outcome)
        self._file.flush()

    def sync(self) -> None:
        """Once this returns, the lines outlive a power cut."""
        disk.sync(self._file)

    def adopt(self, answers: Iterable[Record]) -> None:
        """Takes answers to an earlier input: those that fit this one are written, and the rest set aside."""
        with self._open_stale() as stale:
            self._write_stale((record for _, record in records.read(self.stale_path, stale)), answers)
        self._resume(retry=False, overwrite=True)

    def is_ascii(self) -> bool:
        self._file.seek(0)
        return all(map(bytes.isascii, self._file))

    def _clear(self) -> None:
        self.tally = Tally()
        self._size = 0
        self._offsets = array("q", [-1]) * (self._source.count + 1)

    def _append(self, file: BinaryIO, line: BatchLine, outcome: Json) -> None:
        record = Record(self._source.digest, line.number, line.custom_id, line.digest, outcome)
        self._count(line.number, self._size, record)
        self._size += file.write(record.encode())

    def _count(self, number: int, offset: int, record: Record) -> None:
        self._offsets[number] = offset
        self.tally.add(record)

    def _resume(self, *, retry: bool, overwrite: bool) -> None:
        """Pairs earlier lines with requests. It reads everything before it changes anything."""
        self._clear()
        numbers = array("I")  # for each record, of the output and then the stale file: its request's, or 0
        tidy, related, unpaired = True, False, 0
        advice = ""
        for offset, record in records.read(self.path, self._file):
            if (number := self._same_line(record)) and number in self:
                raise InvalidRequest(f"{self.path} has two lines for request {number}. Remove one")
            related |= bool(number)
            if number and not (record.failed and retry):
                self._count(number, offset, record)
            else:
                number = 0
                unpaired += not record.failed
            numbers.append(number)
            tidy &= bool(number and record.request_digest and record.input_digest == self._source.digest)
            if not record.request_digest:
                advice = " An earlier release wrote it: run it once with the input as it was, and then edit."
        in_output = len(numbers)
        self._size = self._file.seek(0, os.SEEK_END)
        tidy &= not self._size or os.pread(self._file.fileno(), 1, self._size - 1) == b"\n"
        if tidy and not self.stale_path.exists():
            return

        with self._open_stale() as stale:

            def earlier() -> Iterator[tuple[int, Record]]:
                both = records.read(self.path, self._file), records.read(self.stale_path, stale)
                return enumerate(record for lines in both for _, record in lines)

            # A request that has moved, or has a new custom_id, is still the same request.
            moved_to = self._source.finder(lambda number: number not in self)
            for index, record in earlier():
                if index >= in_output:
                    numbers.append(0)
                if numbers[index] or (record.failed and retry):
                    continue
                if not record.request_digest and (number := self._same_line(record)):
                    record = record._replace(request_digest=self._source[number].digest)
                if number := moved_to(record.request_digest or ""):
                    numbers[index], related, tidy = number, True, False
                    unpaired -= index < in_output and not record.failed
            if tidy:
                return
            if unpaired and not (related or overwrite):
                raise InvalidRequest(
                    f"{self.path} holds the answers to a different input, prompt, --model or --max-tokens."
                    f"{advice} Choose another --output, or pass --overwrite"
                )

            # At each step every answer is in one file or the other, so a kill loses none.
            if unpaired:
                self.set_aside += unpaired
                self._write_stale(
                    r for i, r in earlier() if not r.failed and (i >= in_output or not numbers[i])
                )
            self._clear()
            with disk.replacing(self.path, keep_open=True) as file:
                for index, record in earlier():
                    if numbers[index]:
                        self._append(file, self._source[numbers[index]], record.outcome)
            try:
                if any(numbers[in_output:]):
                    self._write_stale(r for i, r in earlier() if not (r.failed or numbers[i]))
            finally:
                self._file.close()
                self._file = file

    def _same_line(self, record: Record) -> int:
        """The number of the line that has the record's id and request, or 0."""
        if record.request_digest:
            return self._source.find(str(record.custom_id), record.request_digest)
        same_input = record.input_digest == self._source.digest and record.number <= self._source.count
        return record.number if same_input else 0

    def _open_stale(self) -> BinaryIO:
        with contextlib.suppress(FileNotFoundError):
            return self.stale_path.open("rb")
        return io.BytesIO()

    def _write_stale(self, *answers: Iterable[Record]) -> None:
        with disk.replacing(self.stale_path, like=self.path) as file:
            file.writelines(record.encode() for some in answers for record in some)
        if not self.stale_path.stat().st_size:
            self.stale_path.unlink()
