"""What an attempt keeps for a Redis failover, against plain bytes and lists."""

import random

import pytest

from fabric.bus import entries
from fabric.worker.retained import RetainedOutput, RetainedTokenIds

pytestmark = pytest.mark.parametrize("seed", range(5))


def test_output_comes_back_from_any_offset_compressed_or_not(seed):
    chance, kept, written = random.Random(seed), RetainedOutput(7), bytes(7)
    for _ in range(300):
        written += (data := chance.randbytes(chance.randint(1, 9)) * 5)
        packed = chance.random() < 0.5
        kept.append(len(data), entries.compress(data) if packed else data, compressed=packed)
        kept.trim(limit := chance.randint(100, 900))
        assert kept.end == len(written) and kept.end - kept.start <= limit
        if chance.random() < 0.2:
            offset = chance.randint(kept.start, kept.end)
            assert kept.cut(offset) == written[offset:]
            written = written[:offset]


def test_token_ids_belong_to_the_writes_that_end_in_a_range(seed):
    chance, kept, writes, end, trimmed = random.Random(seed), RetainedTokenIds(), [], 0, 0
    for _ in range(300):
        end += chance.randint(1, 30)
        writes.append((end, chance.randbytes(chance.randint(1, 16))))
        kept.append(*writes[-1])
        if chance.random() < 0.1:
            kept.trim(trimmed := chance.randint(trimmed, end))
        start, stop = sorted(chance.randint(trimmed, end) for _ in range(2))
        assert kept.between(start, stop) == b"".join(ids for at, ids in writes if start < at <= stop)
