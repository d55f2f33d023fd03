"""Redis as people run it: behind one address, taking no writes for a while, or with commands disabled."""

import asyncio
import contextlib
import shutil
import socket
import ssl
import urllib.error
import urllib.request

import pytest
import redis.asyncio
from redis.credentials import CredentialProvider

import fabric
from fabric.bus import Bus, tls
from fabric.bus.address import parse
from fabric.bus.connection import pack
from fabric.bus.errors import BusRefused
from fabric.bus.scripts import Script
from fabric.core.session import Session
from tests.faults.streams import Streams
from tests.support import eventually, free_port, until
from tests.support.access import AclRedis, TlsRedis
from tests.support.proxy import Proxy
from tests.support.servers import AOF, RedisServer
from tests.support.topologies import Cluster

pytestmark = pytest.mark.standalone


class Endpoint(Proxy):
    """A DNS name or a Kubernetes Service: new connections go to the new server, and open ones stay."""

    def point_at(self, server):
        self._target = server.port


async def test_a_switchover_behind_one_address_is_a_pause(rig):
    new, old = rig.redis, rig.own(RedisServer(rig.folder))
    new.client.replicaof("127.0.0.1", old.port)
    until(lambda: new.client.info("replication")["master_link_status"] == "up")
    endpoint, engine = rig.own(Endpoint(old.port)), rig.engine()
    worker = rig.worker(engine, "--redis", endpoint.url, wait=False)
    async with fabric.AsyncClient(endpoint.url) as client:
        await eventually(client.workers)
        streams = await Streams.held(client, [engine], 4)
        written = old.client.info("replication")["master_repl_offset"]  # WAIT covers only its own client
        await eventually(lambda: new.client.info("replication")["slave_repl_offset"] >= written)
        new.client.replicaof("NO", "ONE")
        endpoint.point_at(new)
        old.client.replicaof("127.0.0.1", new.port)
        await eventually(lambda: len(new.client.client_list("pubsub")) == 2)
        await eventually(lambda: not old.client.client_list("pubsub"))
        engine.release()
        await streams.whole()
        assert (await client.generate("hi")).worker == worker.name


@contextlib.contextmanager
def cannot_save(server):
    (data := server.folder / "data").mkdir()
    server.client.config_set("dir", str(data))
    data.rmdir()
    server.client.config_set("save", "3600 1")
    server.client.bgsave()
    until(lambda: server.client.info("persistence")["rdb_last_bgsave_status"] == "err")
    yield
    server.client.config_set("save", "")


@contextlib.contextmanager
def too_few_replicas(server):
    server.client.config_set("min-replicas-to-write", 1)
    yield
    server.client.config_set("min-replicas-to-write", 0)


@contextlib.contextmanager
def busy(server):
    def is_busy():
        try:
            return not server.client.ping()
        except redis.ResponseError:
            return True

    server.client.config_set("busy-reply-threshold", 10)
    with socket.create_connection(("127.0.0.1", server.port)) as other:
        other.sendall(pack(("EVAL", "while true do end", 0)))
        until(is_busy)
        yield
        server.client.script_kill()


@contextlib.contextmanager
def loading(server):
    server.client.execute_command("DEBUG", "POPULATE", 5000, "ballast", 1000)
    server.client.config_set("key-load-delay", 20_000)
    server.client.config_set("loading-process-events-interval-bytes", 1024)
    with socket.create_connection(("127.0.0.1", server.port)) as other:
        other.sendall(pack(("DEBUG", "RELOAD")))
        until(lambda: server.client.info("persistence")["loading"])
        yield
        server.client.config_set("key-load-delay", 0)


@contextlib.contextmanager
def a_replica(server):
    server.client.replicaof("127.0.0.1", free_port())
    yield
    server.client.replicaof("NO", "ONE")


def ready(gateway):
    try:
        return urllib.request.urlopen(f"{gateway.url}/ready").status
    except urllib.error.HTTPError as error:
        return error.status


FAULTS = {"MISCONF": cannot_save, "NOREPLICAS": too_few_replicas, "BUSY": busy, "LOADING": loading}
FAULTS |= {"READONLY": a_replica}


@pytest.mark.parametrize("code", FAULTS)
async def test_a_refusal_that_will_pass_is_waited_out(rig, code):
    flags = ("--enable-debug-command", "yes", "--enable-protected-configs", "yes", "--rdbcompression", "no")
    server = rig.use(RedisServer, *flags)
    async with Session(f"{rig.url}?patience=0.1") as hasty, Session(f"{rig.url}?patience=60") as patient:
        await patient.ping()
        with FAULTS[code](server):
            waiting = asyncio.create_task(patient.configure(max_yields=7))
            with pytest.raises(fabric.BusUnavailable, match=code) as caught:
                await hasty.ping()
            assert not isinstance(caught.value, BusRefused)
            assert not waiting.done()
        assert (await waiting).max_yields == 7
        await hasty.ping()


async def test_reads_that_succeed_do_not_keep_a_refused_write_waiting(rig):
    async with Session(f"{rig.url}?patience=0.5") as session:
        with too_few_replicas(rig.redis):
            write = asyncio.create_task(session.ping())
            while not write.done():
                await session.bus.pool("{0}").call("GET", "anything")
        with pytest.raises(fabric.BusUnavailable, match="NOREPLICAS"):
            await write


def test_a_starting_worker_waits_and_a_gateway_is_not_ready_while_redis_takes_no_writes(rig):
    impatient = ("--redis", f"{rig.url}?patience=0.1")
    gateway = rig.gateway(*impatient)
    with too_few_replicas(rig.redis):
        worker = rig.worker(rig.engine(), *impatient, wait=False)
        assert ready(gateway) == 503
        worker.until(lambda: "NOREPLICAS" in worker.log)
    worker.until(lambda: rig.fleet().workers)
    assert ready(gateway) == 200


@pytest.mark.parametrize("disabled", ["CLIENT", "INFO"])
def test_a_job_runs_without(rig, disabled):
    rig.use(RedisServer, *AOF, config=f'rename-command {disabled} ""')
    rig.worker(rig.engine())
    with fabric.Client(rig.url, name="app") as client:
        assert client.generate("hi").attempts == 1
    assert ["INFO" in warning for warning in rig.fleet().warnings] == [True] * (disabled == "INFO")


@pytest.mark.parametrize(("rules", "risk", "says"), [("", "no-aof", "AOF"), ("-info", "no-info", "INFO")])
async def test_a_warning_can_be_accepted(rig, rules, risk, says):
    rig.use(AclRedis, rules=f"~* &* +@all {rules}")
    async with Session(rig.url) as wary, Session(f"{rig.url}?accept={risk}") as content:
        [warning] = (await wary.fleet()).warnings
        assert says in warning and f"accept={risk}" in warning
        assert (await content.fleet()).warnings == ()


async def test_a_subscription_that_is_denied_says_so_and_works_once_it_is_allowed(rig, caplog):
    server = rig.use(AclRedis, rules="~* &* +@all -ssubscribe")
    bus, subscribed = Bus(rig.url), asyncio.Event()
    task = asyncio.create_task(bus.shard(0).subscribe("inbox:a", print, subscribed.set).run())
    await eventually(lambda: "Cannot subscribe with SSUBSCRIBE" in caplog.text)
    server.client.execute_command("ACL", "SETUSER", server.USER, "+ssubscribe")
    await subscribed.wait()
    task.cancel()
    await bus.aclose()


async def test_a_server_that_knows_no_script_flags_is_named(rig):
    """Redis 6 and Dragonfly hand `#!lua` to Lua's parser, as any server does on a script's second line."""
    script, bus = Script("permit"), Bus(rig.url)
    script.text = "\n" + script.text
    with pytest.raises(BusRefused, match=r"#!lua\. Use Redis 7\.0"):
        await bus.pool("{0}").run(script, [], [])
    await bus.aclose()


async def test_an_unknown_commands_arguments_are_not_quoted(rig):
    bus = Bus(rig.url)
    with pytest.raises(BusRefused, match="NOSUCH") as caught:
        await bus.pool("{0}").call("NOSUCH", "a private prompt")
    assert "private" not in str(caught.value)
    await bus.aclose()


async def test_a_cluster_that_names_no_hosts_is_followed(rig):
    cluster = rig.use(Cluster, replicas=False)
    for node in cluster.nodes:
        node.client.config_set("cluster-preferred-endpoint-type", "unknown-endpoint")
    async with Session(rig.url) as session:
        await session.configure(max_yields=7)
        cluster.move_slot()
        assert (await session.configure()).max_yields == 7


async def test_verify_flags_from_the_url_reach_the_handshake(rig):
    rig.use(TlsRedis)
    crl_check = "ssl_include_verify_flags=VERIFY_CRL_CHECK_LEAF"  # which fails, as the test's CA has no CRL
    async with Session(f"{rig.url}&{crl_check}") as session:
        with pytest.raises(fabric.BusUnavailable, match="CRL"):
            await session.ping()
    url = f"{rig.url}&{crl_check}&ssl_exclude_verify_flags=VERIFY_CRL_CHECK_LEAF,VERIFY_X509_STRICT"
    async with Session(url) as session:
        await session.ping()
    assert not tls.context(parse(url).tls).verify_flags & ssl.VERIFY_X509_STRICT


async def test_a_certificate_that_is_replaced_on_disk_is_used_for_new_connections(rig):
    server, stranger = rig.use(TlsRedis), rig.own(TlsRedis(rig.folder))
    ca = shutil.copy(stranger.ca, rig.folder / "ca.pem")
    url = f"rediss://127.0.0.1:{server.tls_port}?ssl_ca_certs={ca}"
    async with Session(f"{url}&ssl_certfile={server.cert}&ssl_keyfile={server.key}") as session:
        with pytest.raises(fabric.BusUnavailable, match="certificate"):
            await session.ping()
        shutil.copy(server.ca, ca)
        await session.ping()


async def test_a_credential_provider_is_asked_for_each_connection(rig):
    server = rig.use(AclRedis)

    class Tokens(CredentialProvider):
        current = server.PASSWORD

        async def get_credentials_async(self):
            return server.USER, self.current

    own = redis.asyncio.Redis(host="127.0.0.1", port=server.port, db=2, credential_provider=Tokens())
    async with own, Session(own) as session:
        await session.configure(max_yields=7)
        Tokens.current = "rotated"
        server.client.execute_command("ACL", "SETUSER", server.USER, ">rotated")
        assert server.client.client_kill_filter(user=server.USER)
        assert (await session.configure()).max_yields == 7
    assert list(server.client.info("keyspace")) == ["db2"]


async def test_a_client_from_sentinel_master_for_is_borrowed(rig):
    config = f"sentinel monitor main 127.0.0.1 {rig.redis.port} 1"
    sentinel = rig.own(RedisServer(rig.folder, "--sentinel", config=config))
    sentinels = redis.asyncio.Sentinel([("127.0.0.1", sentinel.port)])
    async with sentinels.sentinels[0], sentinels.master_for("main") as own, Session(own) as session:
        await session.configure(max_yields=7)
    assert rig.fleet().shards[0].settings.max_yields == 7


async def test_a_missing_password_is_named(rig):
    server = rig.use(AclRedis, "--requirepass", "secret")
    async with Session(f"redis://127.0.0.1:{server.port}") as session:
        with pytest.raises(BusRefused, match="login"):
            await session.ping()
