"""An event is taken by its template only if a full parse would find the same text and nothing else new."""

import json

import pytest

from fabric.protocol.template import EventTemplate


def event(content, rest=b"null"):
    return b'data: {"choices":[{"delta":{"content":%b},"finish_reason":%b}]}\n\n' % (content, rest)


TEMPLATE = EventTemplate.around(event(b'"one"'), "content", "one")


@pytest.mark.parametrize("text", ["two", '"},"finish_reason":"stop', "\\", "a\n\nb", "é😀\u2028"])
@pytest.mark.parametrize("ascii_only", [True, False])
def test_any_text_is_found(text, ascii_only):
    assert TEMPLATE.text_of(event(json.dumps(text, ensure_ascii=ascii_only).encode())) == text


@pytest.mark.parametrize(
    "other",
    [
        event(b'"two"', b'"stop"'),
        event(b'"two","tool_calls":"x"'),
        event(b"null"),
        event(b""),
        event(b'"\\ud83d"'),
        event(b'"\xff"'),
        event(b'"one"') * 2,
    ],
)
def test_anything_else_is_left_to_the_parser(other):
    assert TEMPLATE.text_of(other) is None


def test_a_field_that_is_named_twice_gives_no_template():
    assert EventTemplate.around(event(b'"one"', b'{"content":"one"}'), "content", "one") is None
