import pytest

import fabric
from fabric.worker.engine.engine import Engine
from tests.engines.wire import Wire


@pytest.fixture
async def wire():
    async with Wire() as wire:
        yield wire


@pytest.fixture
async def connect(wire):
    """Makes an Engine for the wire. With `kind`, it has been found to be of that kind."""
    engines = []

    async def connect(kind=None, url=None, **options):
        engines.append(engine := Engine(url or wire.url, **options))
        if kind:
            wire.poses_as(kind)
            await engine.describe()
        return engine

    yield connect
    for engine in engines:
        engine.close()


@pytest.fixture
async def engine(connect):
    return await connect("vllm")


@pytest.fixture
def client(rig):
    with fabric.Client(rig.url) as client:
        yield client
