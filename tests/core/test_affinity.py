"""Prefix hashes of prompts in every shape."""

import json

import pytest

from fabric.core import affinity
from fabric.jobs import JobOptions, Request
from fabric.protocol import routes


def hashes(**body):
    return affinity.prefix_hashes(
        Request(routes.CHAT, json.dumps(body).encode(), "m", False), "m", JobOptions()
    )


@pytest.mark.parametrize(
    ("field", "turn"),
    [
        ("messages", [{"role": "user", "content": "word " * 300}]),
        ("messages", [0] * 3000),
        ("messages", [{"role": "user", "content": "a, " * 60_000}]),
        ("input", [{"role": "user", "content": "word " * 300}]),
        ("input", "word " * 300),
        ("prompt", "word " * 300),
        ("prompt", [7] * 500),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_longer_prompt_shares_a_hash_and_another_shares_none(field, turn):
    first, longer = hashes(**{field: turn * 2}), hashes(**{field: turn * 3})
    assert set(first) & set(longer) and first != longer
    other = ("other " if isinstance(turn, str) else ["other"]) + turn * 2
    assert not set(first) & set(hashes(**{field: other}))


@pytest.mark.parametrize("field", ["messages", "input", "prompt"])
def test_millions_of_tiny_items_are_never_made_into_objects(monkeypatch, field):
    monkeypatch.delattr(affinity, "_decode_conversation")
    body = b'{"%s":[%s0]}' % (field.encode(), b"0," * 2_000_000)
    assert 0 < len(affinity._parts(body)) < 10
