"""The faults that other tests rely on really happen."""

import contextlib
import socket
import sys
from pathlib import Path

import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support import until
from tests.support.access import AclRedis, TlsRedis, UnixRedis
from tests.support.servers import AOF, RedisServer
from tests.support.topologies import Cluster, Sentinels


def test_a_restart_keeps_data_only_with_aof(rig):
    servers = [rig.own(RedisServer(rig.folder, *flags)) for flags in (AOF, ())]
    for server in servers:
        server.client.set("k", "v")
        server.kill()
        server.start()
    assert [server.client.get("k") for server in servers] == [b"v", None]


@pytest.mark.parametrize("kind", [TlsRedis, AclRedis, UnixRedis])
def test_other_ways_in_reach_the_same_server(rig, kind):
    server = rig.own(kind(rig.folder))
    with redis.Redis.from_url(server.url) as client:
        client.set("fabric:k", "v")
    assert server.client.get("fabric:k") == b"v"


def test_sentinels_promote_the_replica(rig):
    sentinels = rig.own(Sentinels(rig.folder))
    heir = sentinels.replica
    sentinels.client.set("k", "v")
    until(lambda: heir.client.get("k"))
    sentinels.kill_primary()
    assert sentinels.primary is heir
    assert sentinels.client.append("k", "w") == 2


def test_a_cluster_moves_a_slot_and_survives_its_primary(rig):
    cluster = rig.own(Cluster(rig.folder))
    keys = [f"{{0}}:{i}" for i in range(25)]
    source, left = cluster.primary(), []
    source.client.mset(dict.fromkeys(keys, "v"))
    target = cluster.move_slot(midway=lambda: left.append(source.client.dbsize()))
    assert left == [15, 5, 0]
    until(lambda: sum(node.client.dbsize() for node in cluster.nodes) == 2 * len(keys))
    until(lambda: all(cluster._owner("{0}", asking=node) is target for node in cluster.nodes))
    assert cluster.kill_primary() is target
    assert cluster.primary().client.mget(keys) == [b"v"] * len(keys)


@pytest.fixture
def proxied(rig):
    server = rig.own(RedisServer(rig.folder))
    return server, rig.proxy(server.port)


def test_the_proxy_loses_one_reply_but_not_its_request(proxied):
    server, proxy = proxied
    with redis.Redis("127.0.0.1", proxy.port, retry=Retry(NoBackoff(), 0)) as client:
        swallowed = proxy.swallow_reply(b"INCR")
        with pytest.raises(redis.ConnectionError):
            client.incr("n")
        assert swallowed.is_set()
        assert server.client.get("n") == b"1"
        assert client.incr("n") == 2


def test_the_proxy_blackholes_mends_and_cuts(proxied):
    _, proxy = proxied
    with socket.create_connection(("127.0.0.1", proxy.port), timeout=0.2) as link:
        proxy.blackhole()
        link.sendall(b"PING\r\n")
        with pytest.raises(TimeoutError):
            link.recv(100)
        link.settimeout(None)
        proxy.mend()
        assert link.recv(100) == b"+PONG\r\n"
        proxy.cut()
        with contextlib.suppress(ConnectionResetError):
            assert link.recv(100) == b""


@pytest.mark.parametrize(
    "test",
    ["def test(): pytest.skip('no tool')", "pytest.importorskip('no_such_tool')"],
    ids=["test", "module"],
)
def test_a_strict_run_fails_on_a_skip(rig, test):
    (rig.folder / "test_it.py").write_text(f"import pytest\n{test}")
    (rig.folder / "test_other.py").write_text("def test(): pass")
    argv = [sys.executable, "-m", "pytest", "-p", "tests.conftest"]
    env = {"PYTHONPATH": str(Path(__file__).parents[2]), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    lenient, strict = (rig.process(*argv, env=env | {"FABRIC_TEST_STRICT": value}) for value in ("", "1"))
    assert lenient.wait() == 0
    assert strict.wait() != 0
    assert "allows no skip" in strict.log
