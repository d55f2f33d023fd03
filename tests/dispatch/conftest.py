import pytest

from tests.support.stage import Stage


@pytest.fixture
async def stage(rig):
    async with Stage(rig.url) as stage:
        yield stage
