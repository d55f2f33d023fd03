import pytest

import fabric
from fabric.core.session import Session


@pytest.fixture
def redis(rig):
    """A module chooses another by a fixture of this name."""
    return rig.redis


@pytest.fixture
async def caller(redis):
    async with Session(redis.url) as caller:
        # The rig blocks this loop while a process starts, which must not pass for a vanished caller.
        await caller.configure(caller_grace=3600)
        yield caller


@pytest.fixture
def client(caller):
    return fabric.AsyncClient(caller)
