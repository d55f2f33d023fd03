import pytest

from tests.tracing.collector import Collector


@pytest.fixture
def collector(rig):
    return rig.own(Collector())
