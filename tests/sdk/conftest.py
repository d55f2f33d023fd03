import pytest

import fabric
from fabric.sdk import retries
from tests.support import until
from tests.support.rig import Rig


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    """One worker with four slots, for a whole file's tests. It serves "m" and "e"."""
    rig = Rig(tmp_path_factory.mktemp("pool"))
    try:
        rig.sim = rig.engine(models=["m", "e"], pace=0)
        flags = "--name", "w", "--capacity", 4, "--capability", "gpu", "--route", "/speak"
        rig.worker(rig.sim, *flags, "--health-interval", 0)
        yield rig
    finally:
        rig.close(check_leaks=True)


@pytest.fixture
def engine(pool):
    """The pool's engine, with no counts or faults. A test that leaves a job behind fails."""
    pool.sim.start()
    yield pool.sim
    until(lambda: not any(model.queued or model.running for model in pool.fleet().models), timeout=20)


@pytest.fixture(scope="module")
def gateway(pool):
    """A gateway of the pool's, with no keys."""
    process = pool.gateway()
    yield process
    assert "Traceback" not in process.log


@pytest.fixture
def doomed(pool):
    """Another, for one test to break. It ends its open requests at once on SIGTERM."""
    process = pool.gateway("--grace", 0)
    yield process
    process.close()
    assert "Traceback" not in process.log


@pytest.fixture(params=["kill", "freeze", "terminate"])
def break_it(request, doomed, monkeypatch):
    """Breaks the doomed gateway, in each of the ways."""
    if request.param == "freeze":  # taking a live gateway for a frozen one only costs a new connection
        monkeypatch.setattr(retries, "READ_TIMEOUT", 1)
    return getattr(doomed, request.param)


@pytest.fixture(params=["redis", "http"])
def transport(request):
    return request.param


@pytest.fixture
def url(request, pool, transport):
    """Where a client finds the pool. A test that uses it runs on both transports."""
    return pool.url if transport == "redis" else request.getfixturevalue("gateway").url


@pytest.fixture
def variables(url, transport):
    """The same, for a process."""
    return (
        {"FABRIC_REDIS_URL": url}
        if transport == "redis"
        else {"FABRIC_URL": url, "FABRIC_REDIS_URL": "unused"}
    )


@pytest.fixture
def client(url, engine):
    with fabric.Client(url) as client:
        yield client


@pytest.fixture
async def aclient(url, engine):
    async with fabric.AsyncClient(url) as client:
        yield client
