"""The output file, which is also the only record of a batch's progress.

Each line's id names the input and the request's number in it. So the file itself says which input it
belongs to and what is left to do, wherever it is moved.
"""

import fcntl
import json
import os
import shutil
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, Self

from fabric.batch.source import BatchInput, BatchLine
from fabric.errors import FabricError, InvalidRequest
from fabric.protocol.batch import HAS_NUL, output_line
from fabric.sdk.results import BaseResult


class BatchOutput:
    """Appends one line for each request. A lock keeps a second process from the same file."""

    def __init__(self, path: Path, source: BatchInput, *, retry: bool) -> None:
        """Reads the lines of an earlier run. With `retry`, its failures are taken out, to be run again."""
        if path.exists() and not path.is_file():
            raise InvalidRequest(f"--output must be a plain file, since a rerun reads it: {path} is not")
        self.path = path.resolve()
        self.succeeded = self.failed = 0
        self._prefix = f"batch_req_{source.digest}_"
        self._written = bytearray(source.count + 1)
        self._file = _claim(self.path)
        try:
            self._resume(retry)
        except BaseException:
            self._file.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._file:
            os.fsync(self._file.fileno())

    def __contains__(self, line: BatchLine) -> bool:
        return bool(self._written[line.number])

    def write(self, line: BatchLine, result: BaseResult | FabricError) -> None:
        """Once this returns, the line outlives the process."""
        self._file.write(output_line(f"{self._prefix}{line.number}", line.custom_id, result))
        self._file.flush()
        self._count(line.number, failed=isinstance(result, FabricError))

    def _count(self, number: int, *, failed: bool) -> None:
        self._written[number] = True
        self.failed += failed
        self.succeeded += not failed

    def _resume(self, retry: bool) -> None:
        """Reads the whole file before it changes anything."""
        tidy_size = 0
        for number, failed, text in self._records():
            if self._written[number]:
                raise InvalidRequest(f"{self.path} has two lines for request {number}. Remove one")
            if not (failed and retry):
                self._count(number, failed=failed)
                tidy_size += len(text)
        self._file.seek(-min(self._file.tell(), 1), os.SEEK_END)
        if self._file.read() not in (b"", b"\n") or self._file.tell() != tidy_size:
            self._rewrite(text for _, failed, text in self._records() if not (failed and retry))

    def _records(self) -> Iterator[tuple[int, bool, bytes]]:
        """Each whole line's number, whether it failed, and its text. A torn last line is left out."""
        self._file.seek(0)
        opening, ours = f'{{"id":"{self._prefix}'.encode(), False
        for place, raw in enumerate(self._file, start=1):
            if not (text := raw.removeprefix(BOM_UTF8).strip()):
                continue
            try:
                record = json.loads(text.decode())
                id, failed = str(record["id"]), record["error"] is not None
            except (ValueError, LookupError, TypeError, RecursionError):
                if not raw.endswith(b"\n") and (ours or opening.startswith(text[: len(opening)])):
                    return
                fault = HAS_NUL if b"\0" in raw else "is not batch output in UTF-8. Repair it"
                raise InvalidRequest(
                    f"{self.path}: line {place} {fault}, or choose another --output"
                ) from None
            number = id.removeprefix(self._prefix)
            if number == id or not (number.isdecimal() and int(number) < len(self._written)):
                raise InvalidRequest(
                    f"{self.path} holds the output of a different input, --model or --max-tokens. "
                    "Choose another --output"
                )
            ours = True
            yield int(number), failed, text + b"\n"

    def _rewrite(self, lines: Iterable[bytes]) -> None:
        """Replaces the file in one step, so a kill leaves the old one or the new."""
        draft = self.path.with_name(f".{self.path.name}.draft")
        file = _claim(draft)
        file.truncate(0)
        shutil.copymode(self.path, draft)
        file.writelines(lines)
        file.flush()
        os.fsync(file.fileno())
        draft.replace(self.path)
        self._file.close()
        self._file = file


def _claim(path: Path) -> BinaryIO:
    """Opens it for this process alone. The lock goes when the process does, however that happens."""
    file = path.open("a+b")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        pass
    else:
        if os.path.samestat(os.fstat(file.fileno()), path.stat()):  # else another run has just replaced it
            return file
    file.close()
    raise InvalidRequest(f"Another `fabric batch` is writing to {path}. Wait for it, or stop it")
