"""A module's tests share one fabric. A test that breaks or locks its fabric takes `rig` instead."""

import pytest

from tests.gateway.web import Web
from tests.support import until
from tests.support.rig import Rig


class Site:
    """An engine with the model "m", its worker, and a gateway."""

    def __init__(self, rig, *, engine=None, worker=(), gateway=()):
        self.rig = rig
        self.engine = rig.engine(**(engine or {}))
        self.gateway = rig.gateway(*gateway)
        self.worker = rig.worker(self.engine, "--max-failures", 1000, *worker)
        self.web = Web(rig, self.gateway.port)

    def another_gateway(self, *flags):
        """Its process, and a client of it."""
        gateway = self.rig.gateway(*flags)
        return gateway, Web(self.rig, gateway.port)

    def held(self, count=1):
        until(lambda: self.engine.stats().held == count)

    def model(self):
        return next(model for model in self.rig.fleet().models if model.name == "m")

    def idle(self):
        until(lambda: not any(model.queued or model.running for model in self.rig.fleet().models))
        until(lambda: not self.engine.stats().running)


@pytest.fixture(scope="module")
def shared(request, tmp_path_factory):
    """The module's `SITE`, if it has one, gives the engine's settings and the flags."""
    rig = Rig(tmp_path_factory.mktemp("site"))
    try:
        yield Site(rig, **getattr(request.module, "SITE", {}))
    finally:
        rig.close(check_leaks=True)


@pytest.fixture
def site(shared):
    settings = shared.engine.settings
    yield shared
    shared.engine.clear()
    shared.engine.release()
    shared.engine.configure(pace=settings.pace)
    shared.idle()
    assert "Traceback" not in shared.gateway.log


@pytest.fixture
def own_site(rig):
    """Makes a fabric for one test."""
    return lambda **options: Site(rig, **options)


@pytest.fixture
def web(site):
    return site.web


@pytest.fixture
def engine(site):
    return site.engine
