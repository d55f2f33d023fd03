"""What engines write comes back the same, also where it is not strictly JSON."""

import pytest

from fabric.protocol.json import dumps, loads


@pytest.mark.parametrize(
    "text",
    ['{"a":[1,-0.5,null,"é\\n"]}', "[-Infinity,Infinity,NaN]", '"\\ud83d"', str(2**70)],
)
def test_dumps_is_the_inverse_of_loads(text):
    assert dumps(loads(text.encode())) == text.encode()
