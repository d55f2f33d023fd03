"""Fixtures for every test.

FABRIC_TEST_SERVER=valkey|redis|PATH chooses the server, and FABRIC_TEST_CLUSTER=1 puts `rig` on a Cluster.
FABRIC_TEST_STRICT=1 fails a test that would be skipped, unless it needs a chat-tuned model and has none.
FABRIC_TEST_NO_FORK=1 starts each `fabric` command in a new interpreter: see support/forkserver.py.
"""

import contextlib
import gc
import os
import signal

import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support.engines import LlamaServer, Ollama  # noqa: E402
from tests.support.ports import release_ports  # noqa: E402
from tests.support.rig import ON_CLUSTER, Rig  # noqa: E402
from tests.support.stage import Stage  # noqa: E402

_FAILED = pytest.StashKey[bool]()


def pytest_configure(config):
    config.pluginmanager.import_plugin("tests.support.model")
    config.addinivalue_line("markers", "standalone: treats the rig's Redis as one server, so not for Cluster")
    # A shell's background job ignores SIGINT, and so would the commands that the tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # No test may reach a fabric or a collector that the developer has configured for real work.
    for name in list(os.environ):
        if name.startswith(("FABRIC_", "OTEL_", "AWS_")) and not name.startswith(
            ("FABRIC_TEST_", "FABRIC_CACHE_")
        ):
            del os.environ[name]


def pytest_sessionstart(session):
    """Has anyio run every async test. Its `anyio_mode` setting is newer than the oldest anyio we allow."""
    session.add_marker("anyio")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("real"):
            item.add_marker(pytest.mark.timeout(900))  # the first of them waits for the downloads
        if ON_CLUSTER and item.get_closest_marker("standalone"):
            item.add_marker(pytest.mark.skip("needs a single server"))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Hides what the test modules import from the garbage collector.

    The official clients are so large that one pass over them can stall a runner on a busy machine for
    a second, which to a client in that runner looks like a server that does not answer.
    """
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Tests mostly wait for their processes, so there is work for more runners than cores."""
    if "PYTEST_XDIST_AUTO_NUM_WORKERS" in os.environ:
        return None
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(3 * cores, 12)


def _may_skip(report):
    reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else ""
    excused = reason.removeprefix("Skipped: ").startswith("needs a chat-tuned model")
    return excused or not os.environ.get("FABRIC_TEST_STRICT")


def _without_skip(report):
    if report.skipped and not _may_skip(report):
        report.outcome, report.longrepr = "failed", f"FABRIC_TEST_STRICT allows no skip: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _without_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Shows a failed test's processes' logs."""
    report = _without_skip((yield))
    if report.failed:
        item.stash[_FAILED] = True
        rigs = [value for value in (item.funcargs or {}).values() if isinstance(value, Rig)]
        for log in sorted(log for rig in rigs for log in rig.folder.rglob("*.log")):
            report.sections.append((log.name, log.read_text(errors="replace")[-3000:]))
    return report


@pytest.fixture(scope="session", autouse=True)
def _data_home(tmp_path_factory):
    """Keeps the gateways' default folder of files out of the developer's home."""
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("data"))
    os.environ.pop("STATE_DIRECTORY", None)


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def _ports():
    yield
    release_ports()


@pytest.fixture
def rig(request, tmp_path_factory):
    """A private Redis and the processes that the test starts. Leaving keys behind fails the test."""
    rig = Rig(tmp_path_factory.mktemp("rig"))
    yield rig
    rig.close(check_leaks=_FAILED not in request.node.stash)


@pytest.fixture
async def stage(rig):
    """Workers that the test plays by hand, on the rig's Redis."""
    async with Stage(rig.url) as stage:
        yield stage


@pytest.fixture(scope="session")
def ollama(tmp_path_factory):
    """Shared, so not to be killed: for that, `rig.own(Ollama(rig.folder))`."""
    with contextlib.closing(Ollama(tmp_path_factory.mktemp("ollama"))) as server:
        yield server


@pytest.fixture(scope="session")
def llama_server(tmp_path_factory):
    """Shared, so not to be killed: for that, `rig.own(LlamaServer(rig.folder))`."""
    with contextlib.closing(LlamaServer(tmp_path_factory.mktemp("llama-server"))) as server:
        yield server
