"""The records of a worker's journal, which carry a stream's newest output as deltas.

An engine's events differ from each other in little but their text. So each write is sent as a delta
against the one before: how many bytes they share at the start and at the end, and what lies between.
`JOURNAL_RECORD` in schema/messages.py has the layout, and lua/lib/journal.lua reads it too.
"""

from collections.abc import Iterator, Sequence

from fabric.bus.schema.messages import JOURNAL_DELTA, JOURNAL_RECORD

MAX_RECORD = 32 << 10
"""The most output in one record."""

_MAX_MIDDLE = 24  # bytes between the known prefix and suffix; with more, those two are worked out again
_number, _delta = int.from_bytes, JOURNAL_DELTA.pack


class Recorder:
    """Makes one attempt's records."""

    __slots__ = ("_attempt", "_prefix", "_suffix")

    def __init__(self, attempt: str) -> None:
        self._attempt = attempt.encode()
        self._prefix = self._suffix = b""  # the ends that the latest writes had in common

    def record(
        self, offset: int, base: bytes, writes: Sequence[bytes], token_ids: bytes, tokens: int = 0
    ) -> bytes:
        """`writes` start at `offset`. `base` is the last record's last write, or empty to stand alone."""
        deltas, previous = b"", base
        prefix, suffix = (self._prefix, self._suffix) if base else (b"", b"")
        for write in writes:
            start, end = len(prefix), len(write) - len(suffix)
            if not (0 <= end - start <= _MAX_MIDDLE and write.startswith(prefix) and write.endswith(suffix)):
                start, end = _differing(write, previous)
                prefix, suffix = write[:start], write[end:]
            deltas += _delta(start, len(suffix), end - start) + write[start:end]
            previous = write
        self._prefix, self._suffix = prefix, suffix
        return (
            JOURNAL_RECORD.pack(self._attempt, offset, tokens, len(base), len(deltas), len(token_ids))
            + deltas
            + token_ids
        )


def _differing(write: bytes, previous: bytes) -> tuple[int, int]:
    """The start and end of the part of `write` that lies between the prefix and suffix that the two share."""
    # As big numbers, two strings' XOR has a leading zero byte for each byte that they have in common.
    shorter = min(len(write), len(previous))
    start = shorter - ((_number(write[:shorter]) ^ _number(previous[:shorter])).bit_length() + 7) // 8
    suffix = rest = shorter - start
    if rest:
        suffix -= (
            (_number(write[-rest:], "little") ^ _number(previous[-rest:], "little")).bit_length() + 7
        ) // 8
    return start, len(write) - suffix


def records(packed: bytes) -> Iterator[tuple[str, int, int, bytes]]:
    """The attempt, the offset, the size of the base and the deltas of each record."""
    at = 0
    while at < len(packed):
        attempt, offset, _, base_size, deltas_size, ids_size = JOURNAL_RECORD.unpack_from(packed, at)
        start = at + JOURNAL_RECORD.size
        at = start + deltas_size + ids_size
        yield attempt.decode(), offset, base_size, packed[start : start + deltas_size]


def expand(base: bytes, deltas: bytes) -> bytes:
    """The output that a record's deltas stand for."""
    output, at = b"", 0
    while at < len(deltas):
        prefix, suffix, size = JOURNAL_DELTA.unpack_from(deltas, at)
        start = at + JOURNAL_DELTA.size
        at = start + size
        base = base[:prefix] + deltas[start:at] + base[len(base) - suffix :]
        output += base
    return output
