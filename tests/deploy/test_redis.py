"""The shipped Redis configuration and users, on a real server, over TLS."""

import shutil
import stat
import sys

import openai
import pytest
import redis
import trustme

import fabric
from fabric.testing import read
from tests.deploy.shipped import DEPLOY, make_secrets, run
from tests.support.ports import free_port
from tests.support.processes import Process
from tests.support.servers import server_program

pytestmark = pytest.mark.standalone

KEYS = "fabric:1:{keys}:table"


class ShippedRedis(Process):
    """Started from deploy/redis/tls.conf, with /etc/fabric and the port moved."""

    def __init__(self, folder):
        port, etc = free_port(), folder / "etc"
        shutil.copytree(DEPLOY / "redis", etc / "redis")
        for config in etc.glob("redis/*.conf"):
            config.write_text(config.read_text().replace("/etc/fabric", str(etc)).replace("6379", str(port)))
        (etc / "tls").mkdir()
        authority = trustme.CA()
        certificate = authority.issue_cert("127.0.0.1")
        authority.cert_pem.write_to_path(etc / "tls/ca.crt")
        certificate.cert_chain_pems[0].write_to_path(etc / "tls/server.crt")
        certificate.private_key_pem.write_to_path(etc / "tls/server.key")
        self.nobody = f"rediss://127.0.0.1:{port}?ssl_ca_certs={etc}/tls/ca.crt"
        self.urls = make_secrets(etc / "acl", self.nobody)
        self.url, self._starts = self.urls["admin"], 0
        super().__init__(
            [server_program(), etc / "redis/tls.conf", "--bind", "127.0.0.1"], folder / "redis.log"
        )

    def start(self):
        super().start()
        self._starts += 1
        self.until(lambda: self.log.count("Ready to accept connections") == self._starts)

    def mend(self):
        assert self.running

    def ask(self, user, *command):
        with redis.Redis.from_url(self.urls[user], protocol=2, decode_responses=True) as connection:
            return connection.execute_command(*command)


def test_the_whole_fabric_runs_as_the_shipped_users(rig):
    server = rig.use(ShippedRedis)
    as_gateway, as_worker, as_client = (["--redis", server.urls[u]] for u in ("gateway", "worker", "client"))
    key = rig.cli("keys", "create", "app", "--rpm", 100, "--max-jobs", 5, *as_gateway).stdout.strip()
    engines = {name: rig.engine(name=name) for name in "ab"}
    engines["a"].inject("hold", after=3)
    first = rig.worker(engines["a"], "--shard", 1, *as_worker)
    gateway = rig.gateway(*as_gateway)

    with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=key, max_retries=0) as api:
        chunks = api.chat.completions.create(
            model="m", messages=[{"role": "user", "content": "hi"}], stream=True
        )
        second = rig.worker(engines["b"], "--shard", 1, *as_worker)
        first.kill()
        answer = read("".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices))
        assert (answer.tokens, list(answer.engines)) == (16, ["a", "b"])
        with pytest.raises(openai.AuthenticationError):
            api.with_options(api_key="fk-wrong").models.list()

    with fabric.Client(server.urls["client"]) as client:
        assert (
            read(client.generate("hi", session="s", idempotency_key="k", preemptible=True).text).tokens == 16
        )
        client.submit("hi", requires=["none"]).cancel()
        assert rig.cli("drain", second.name, *as_client).returncode == 0
        queued = client.submit("hi")
        status = rig.cli("status", "--json", *as_client).stdout
        assert '"append_only": true' in status and '"eviction_policy": "noeviction"' in status
        assert [
            entry for entry in server.ask("admin", "ACL", "LOG") if "client|setinfo" not in str(entry)
        ] == []

        server.terminate()
        server.wait()
        server.start()
        assert rig.cli("drain", second.name, "--undo", *as_client).returncode == 0
        assert read(queued.result().text).tokens == 16
    assert "app" in rig.cli("keys", "list", *as_gateway).stdout


def test_users_are_confined_and_only_the_gateway_reaches_api_keys(rig):
    server = rig.use(ShippedRedis)
    assert rig.cli("keys", "create", "app", "--redis", server.urls["gateway"]).returncode == 0
    assert server.ask("gateway", "HGETALL", KEYS)
    own = "fabric:1:{0}:x"
    beyond_the_fabric = [
        ("GET", "other"),
        ("SPUBLISH", "other", "x"),
        ("KEYS", "*"),
        ("SCAN", 0),
        ("FLUSHALL",),
        ("CONFIG", "GET", "*"),
        ("ACL", "LIST"),
        ("CLIENT", "LIST"),
    ]
    to_api_keys = [
        ("HGETALL", KEYS),
        ("HSET", KEYS, "key:x", "{}"),
        ("DEL", KEYS),
        ("COPY", KEYS, own),
        ("EVAL", f"return redis.call('HGETALL', '{KEYS}')", 1, own),
    ]
    for user in ("gateway", "worker", "client"):
        for command in beyond_the_fabric + (to_api_keys if user != "gateway" else []):
            with pytest.raises(redis.ResponseError, match=r"(?i)permission|can't access"):
                server.ask(user, *command)

    for url, says in [(server.urls["client"], "permission"), (server.nobody, "refused the login")]:
        refused = rig.cli("keys", "list", "--redis", url)
        assert (refused.returncode, refused.stdout) == (1, "") and says in refused.stderr


def test_passwords_are_private_unique_and_never_replaced(tmp_path):
    folder = tmp_path / "secrets"
    urls = make_secrets(folder)
    passwords = {url.split(":")[2].removesuffix("@redis") for url in urls.values()}
    assert len(passwords) == 4 and not any(word in (folder / "users.acl").read_text() for word in passwords)
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (folder, *folder.glob("*.env"))} == {0}

    for args in (["--into", folder], ["host:6379", "--into", tmp_path / "new"]):
        refused = run(sys.executable, DEPLOY / "make_secrets.py", *args)
        assert refused.returncode == 1 and refused.stderr.count("\n") == 1
    assert urls["worker"] in (folder / "worker.env").read_text()
