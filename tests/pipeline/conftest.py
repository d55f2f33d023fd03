import pytest

import fabric
from tests.services.server import HttpService
from tests.support.rig import Rig


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """One fabric for a module's tests, with a simulated engine for the model "m"."""
    rig = Rig(tmp_path_factory.mktemp("rig"))
    try:
        rig.llm = rig.engine()
        rig.worker(rig.llm)
        yield rig
    finally:
        rig.close(check_leaks=True)


@pytest.fixture
def engine(shared):
    settings = shared.llm.settings
    yield shared.llm
    shared.llm.clear()
    shared.llm.release()
    shared.llm.configure(reasoning=settings.reasoning, pace=settings.pace)


@pytest.fixture
def client(shared):
    with fabric.Client(shared.url) as client:
        yield client


@pytest.fixture
def service(rig):
    return rig.own(HttpService({}))
