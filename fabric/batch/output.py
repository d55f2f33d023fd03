"""The output file, which is also the record of a batch's progress.

Each line has the digest of the request that it answers. So the file itself says what is left to do, wherever
it is moved and however the input is edited. An answer to a request that the input no longer has is set aside
in a second file, and taken from there if the request comes back.
"""

import contextlib
import io
import os
from array import array
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, Self

from fabric.batch import disk, records
from fabric.batch.records import OutputLine, Tally
from fabric.batch.source import BatchInput, BatchLine
from fabric.errors import InvalidRequest
from fabric.protocol.json import Json


class _Pairs:
    """Which request each earlier line answers."""

    def __init__(self) -> None:
        self.numbers = array("I")
        """For each line of the output and then of the stale file: its request's number, or 0."""
        self.in_output = 0
        """How many of those lines are the output's."""
        self.unpaired = 0
        """The output's answers that fit no request."""
        self.related = False
        """Whether any line fits one."""
        self.released = False
        """Whether release 0.1.0 wrote any."""
        self.tidy = True
        """Whether the output can stay as it is."""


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

    def __getitem__(self, number: int) -> OutputLine:
        self._file.seek(self._offsets[number])
        return records.decode(self._file.readline())

    def write(self, line: BatchLine, outcome: Json) -> None:
        """Once this returns, the line outlives the process."""
        self._append(self._file, line, outcome)
        self._file.flush()

    def sync(self) -> None:
        """Once this returns, the lines outlive a power cut."""
        disk.sync(self._file)

    def adopt(self, answers: Iterable[OutputLine]) -> None:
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
        record = OutputLine(self._source.digest, line.number, line.custom_id, line.digest, outcome)
        self._count(line.number, self._size, record)
        self._size += file.write(record.encode())

    def _count(self, number: int, offset: int, record: OutputLine) -> None:
        self._offsets[number] = offset
        self.tally.add(record)

    def _resume(self, *, retry: bool, overwrite: bool) -> None:
        """Pairs earlier lines with requests. It reads everything before it changes anything."""
        pairs = self._pair_unmoved(retry)
        if pairs.tidy and not self.stale_path.exists():
            return
        with self._open_stale() as stale:
            self._pair_moved(pairs, stale, retry)
            if pairs.unpaired and not (pairs.related or overwrite):
                advice = " An earlier release wrote it: run it once with the input as it was, and then edit."
                raise InvalidRequest(
                    f"{self.path} holds the answers to a different input, prompt, --model or --max-tokens."
                    f"{advice * pairs.released} Choose another --output, or pass --overwrite"
                )
            if not pairs.tidy:
                self._rewrite(pairs, stale)

    def _pair_unmoved(self, retry: bool) -> _Pairs:
        """Goes by id and request together, so that equal requests keep their own answers."""
        self._clear()
        pairs = _Pairs()
        for offset, record in records.read(self.path, self._file):
            if (number := self._same_line(record)) and number in self:
                raise InvalidRequest(f"{self.path} has two lines for request {number}. Remove one")
            pairs.related |= bool(number)
            pairs.released |= not record.request_digest
            if number and not (record.failed and retry):
                self._count(number, offset, record)
            else:
                number = 0
                pairs.unpaired += not record.failed
            pairs.numbers.append(number)
            pairs.tidy &= bool(
                number and record.request_digest and record.input_digest == self._source.digest
            )
        pairs.in_output = len(pairs.numbers)
        self._size = self._file.seek(0, os.SEEK_END)
        pairs.tidy &= not self._size or os.pread(self._file.fileno(), 1, self._size - 1) == b"\n"
        return pairs

    def _pair_moved(self, pairs: _Pairs, stale: BinaryIO, retry: bool) -> None:
        """Goes by request alone, for one that has a new id or has come back."""
        find = self._source.finder(lambda number: number not in self)
        for index, record in self._earlier(stale):
            if index >= pairs.in_output:
                pairs.numbers.append(0)
            if pairs.numbers[index] or (record.failed and retry):
                continue
            if not (digest := record.request_digest) and (number := self._same_line(record)):
                digest = self._source[number].digest
            if digest and (number := find(digest)):
                pairs.numbers[index], pairs.related, pairs.tidy = number, True, False
                pairs.unpaired -= index < pairs.in_output and not record.failed

    def _rewrite(self, pairs: _Pairs, stale: BinaryIO) -> None:
        """After each step every answer is in one file or the other, so a kill loses none."""
        numbers, in_output = pairs.numbers, pairs.in_output

        def answers(wanted: Callable[[int], bool]) -> Iterator[OutputLine]:
            return (record for index, record in self._earlier(stale) if wanted(index) and not record.failed)

        if pairs.unpaired:
            self.set_aside += pairs.unpaired
            self._write_stale(answers(lambda index: index >= in_output or not numbers[index]))
        self._clear()
        with disk.replacing(self.path, keep_open=True) as file:
            for index, record in self._earlier(stale):
                if numbers[index]:
                    self._append(file, self._source[numbers[index]], record.outcome)
        try:
            if any(numbers[in_output:]):
                self._write_stale(answers(lambda index: not numbers[index]))
        finally:
            self._file.close()
            self._file = file

    def _earlier(self, stale: BinaryIO) -> Iterator[tuple[int, OutputLine]]:
        """The lines of the output and then of the stale file, as they were when opened, with their index."""
        both = records.read(self.path, self._file), records.read(self.stale_path, stale)
        return enumerate(record for lines in both for _, record in lines)

    def _same_line(self, record: OutputLine) -> int:
        """The number of the line that has the record's id and request, or 0."""
        if record.request_digest:
            return self._source.find(str(record.custom_id), record.request_digest)
        same_input = record.input_digest == self._source.digest and record.number <= self._source.count
        return record.number if same_input else 0

    def _open_stale(self) -> BinaryIO:
        with contextlib.suppress(FileNotFoundError):
            return self.stale_path.open("rb")
        return io.BytesIO()

    def _write_stale(self, *answers: Iterable[OutputLine]) -> None:
        with disk.replacing(self.stale_path, like=self.path) as file:
            file.writelines(record.encode() for some in answers for record in some)
        if not self.stale_path.stat().st_size:
            self.stale_path.unlink()
