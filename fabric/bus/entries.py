"""The entries of a job's output stream, as lua/lib/output.lua writes them."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from fabric import zstd

_compressor = zstd.ZstdCompressor(level=1)


class Entry(NamedTuple):
    attempt: str
    data: bytes
    token_ids: bytes


def compress(data: bytes) -> bytes:
    return _compressor.compress(data, _compressor.FLUSH_FRAME)


def read_entries(reply: Iterable[Any], offset: int) -> Iterator[Entry]:
    """The output after `offset` in an XRANGE reply. Raises ValueError if an entry is damaged."""
    for entry_id, (attempt, data, *more) in reply:
        fields = dict(zip(more[::2], more[1::2], strict=True))
        try:
            data = zstd.decompress(data) if b"zstd" in fields else data
        except zstd.ZstdError as error:
            raise ValueError(error) from None
        # An entry's id is the offset of its end. Its start may lie before `offset`.
        end = int(entry_id.partition(b"-")[0])
        if len(data) < end - offset:
            raise ValueError("an entry is missing")
        yield Entry(attempt.decode(), data[offset - end :], fields.get(b"token_ids", b""))
        offset = end
