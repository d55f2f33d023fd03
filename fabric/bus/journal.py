"""The records of a worker's journal, which carry a stream's newest output as deltas.

An engine's events differ from each other in little but their text. So each write is sent as a delta
against the one before: how many bytes they share at the start and at the end, and what lies between.
`JOURNAL_RECORD` in schema/messages.py has the layout, and lua/lib/journal.lua reads it too.
"""

from collections.abc import Iterator, Sequence

from fabric.bus.schema.messages import JOURNAL_DELTA, JOURNAL_RECORD

MAX_RECORD = 32 << 10
"""The most output in one record."""

_number = int.from_bytes


def record(attempt: bytes, offset: int, base: bytes, writes: Sequence[bytes], token_ids: bytes) -> bytes:
    """`writes` start at `offset`. `base` is the write before them, or empty if the record stands alone."""
    deltas, previous = b"", base
    for write in writes:
        # As big numbers, two strings' XOR has a leading zero byte for each byte that they have in common.
        shorter = min(len(write), len(previous))
        prefix = shorter - ((_number(write[:shorter]) ^ _number(previous[:shorter])).bit_length() + 7) // 8
        suffix = rest = shorter - prefix
        if rest:
            differing = _number(write[-rest:], "little") ^ _number(previous[-rest:], "little")
            suffix -= (differing.bit_length() + 7) // 8
        middle = write[prefix : len(write) - suffix]
        deltas += JOURNAL_DELTA.pack(prefix, suffix, len(middle)) + middle
        previous = write
    return JOURNAL_RECORD.pack(attempt, offset, len(base), len(deltas), len(token_ids)) + deltas + token_ids


def records(packed: bytes) -> Iterator[tuple[str, int, int, bytes]]:
    """The attempt, the offset, the size of the base and the deltas of each record."""
    at = 0
    while at < len(packed):
        attempt, offset, base_size, deltas_size, ids_size = JOURNAL_RECORD.unpack_from(packed, at)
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
