import pytest


@pytest.fixture
def engine(rig):
    engine = rig.engine(pace=0)
    rig.worker(engine, "--capacity", 4)
    return engine


@pytest.fixture(params=["redis", "gateway"])
def backend(request, rig, engine):
    """The flags that choose it."""
    return ("--url", rig.gateway("--files", rig.folder / "files").url) if request.param == "gateway" else ()
