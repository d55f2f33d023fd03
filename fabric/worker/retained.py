"""What an attempt keeps of its output in case Redis loses it, in forms that take little memory."""

import bisect
from array import array

from fabric import zstd


class RetainedOutput:
    """The output from `start` to `end`, in the pieces that Redis acknowledged."""

    __slots__ = ("_pieces", "end", "start")

    def __init__(self, offset: int = 0) -> None:
        self.start = self.end = offset
        self._pieces: list[tuple[int, bytes, bool]] = []  # the size, the data, and whether that is compressed

    def append(self, size: int, data: bytes, *, compressed: bool = False) -> None:
        self._pieces.append((size, data, compressed))
        self.end += size

    def cut(self, offset: int) -> bytes:
        """Removes and returns all that follows `offset`, which must not be before `start`."""
        output = b"".join(zstd.decompress(data) if packed else data for _, data, packed in self._pieces)
        size = offset - self.start
        self._pieces, self.end = [(size, output[:size], False)], offset
        return output[size:]

    def trim(self, keep: int) -> bool:
        """Drops the oldest pieces until at most `keep` bytes of output are left. Returns whether it did."""
        dropped = 0
        while self.end - self.start > keep:
            self.start += self._pieces[dropped][0]
            dropped += 1
        del self._pieces[:dropped]
        return dropped > 0


class RetainedTokenIds:
    """The packed token ids of each write. Objects for each would take five times the memory of arrays."""

    __slots__ = ("_offsets", "_packed", "_positions")

    def __init__(self) -> None:
        self._offsets = array("Q")  # where each write ends in the output
        self._positions = array("Q", [0])  # where its ids start and end, counting those that were trimmed
        self._packed = bytearray()

    def append(self, offset: int, token_ids: bytes) -> None:
        self._offsets.append(offset)
        self._positions.append(self._positions[-1] + len(token_ids))
        self._packed += token_ids

    def between(self, start: int, end: int) -> bytes:
        """The ids of the output after `start`, up to `end`."""
        offsets, positions = self._offsets, self._positions
        first, last = positions[bisect.bisect(offsets, start)], positions[bisect.bisect(offsets, end)]
        return bytes(self._packed[first - positions[0] : last - positions[0]])

    def trim(self, offset: int) -> None:
        """Drops the ids of the output up to `offset`."""
        count = bisect.bisect(self._offsets, offset)
        del self._packed[: self._positions[count] - self._positions[0]]
        del self._offsets[:count], self._positions[:count]
