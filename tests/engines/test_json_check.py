"""JSON that was finished with no grammar reaches the reader only if its schema accepts it."""

import pytest

from fabric.worker.resume.json_check import is_valid

POINT = {
    "type": "object",
    "properties": {"x": {"type": "integer"}, "y": {"type": "integer"}},
    "required": ["x", "y"],
    "additionalProperties": False,
}
POINTS = {"type": "array", "minItems": 2, "items": {"anyOf": [POINT, {"type": "null"}]}}


@pytest.mark.parametrize(
    ("text", "cut_short", "valid"),
    [
        ('[{"x": 1, "y": 2}, null]', False, True),
        ('[{"x": 1, "y": 2}]', False, False),
        ('[{"x": 1, "', True, True),
        ('[{"x": 1, "z": 2, "', True, False),
        ('[{"x": 1}, {"x": 1, "', True, False),
    ],
)
async def test_an_answer_cut_by_its_limit_may_lack_only_what_was_still_to_come(text, cut_short, valid):
    assert await is_valid(text, POINTS, cut_short=cut_short) is valid
