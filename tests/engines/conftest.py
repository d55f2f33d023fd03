import pytest

import fabric
from fabric.worker.engine.engine import Engine
from tests.engines.scripted import ScriptedEngine


@pytest.fixture
async def server():
    async with ScriptedEngine() as server:
        yield server


@pytest.fixture
async def connect(server):
    """Makes an Engine for the server. With `kind`, it has been found to be of that kind."""
    engines = []

    async def connect(kind=None, url=None, **options):
        engines.append(engine := Engine(url or server.url, **options))
        if kind:
            server.poses_as(kind)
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
