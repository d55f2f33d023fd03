import pytest

from tests.support.leaks import assert_no_leaks


@pytest.mark.standalone
@pytest.mark.parametrize("key", ["fabric:1:{0}:out:job-0-stray", "fabric:1:{0}:running:gone"])
def test_the_leak_check_can_fail(rig, key):
    rig.redis.client.set(key, 1)
    with pytest.raises(AssertionError, match="keys left"):
        assert_no_leaks(rig.url, patience=0)
    rig.redis.client.delete(key)
