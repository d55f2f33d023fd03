"""An attempt's output against a server that now and then loses the newest of it."""

import random
from unittest.mock import Mock

import pytest

from fabric.worker import attempt as attempts
from fabric.worker.attempt import Attempt


def streaming():
    attempt = Attempt("job", "token", False, Mock())
    attempt.streamed = True
    return attempt


def flush(attempt, stored):
    """One update, as flush.lua takes it. Returns whether another is due at once."""
    [(_, _, offset, data, *_)] = attempt.updates()
    if offset > len(stored):
        attempt.rewind(len(stored))
        return True
    stored += data[len(stored) - offset :]
    return attempt.acknowledge()


@pytest.mark.parametrize("seed", range(10))
def test_what_was_lost_is_sent_again_at_the_same_offsets(monkeypatch, seed):
    monkeypatch.setattr(attempts, "_PIECE", 40)
    chance, attempt, written, stored = random.Random(seed), streaming(), b"", bytearray()
    for _ in range(200):
        written += (event := chance.randbytes(chance.randint(1, 30)))
        attempt.write(event, "continue", 1)
        if chance.random() < 0.3:
            flush(attempt, stored)
        if chance.random() < 0.1:
            del stored[chance.randint(0, len(stored)) :]
        assert written.startswith(stored)
    while flush(attempt, stored):
        pass
    assert stored == written


@pytest.mark.parametrize(("survives", "recovers"), [(80, True), (70, False)])
def test_only_what_was_kept_can_be_sent_again(survives, recovers):
    attempt, stored = streaming(), bytearray()
    for digit in b"0123456789":
        attempt.write(bytes([digit]) * 10, "continue", 1)
        flush(attempt, stored)
    whole = bytes(stored)
    attempt.trim(25)
    del stored[survives:]
    while flush(attempt, stored):
        pass
    assert (stored, attempt.result is None) == (whole if recovers else whole[:survives], recovers)
