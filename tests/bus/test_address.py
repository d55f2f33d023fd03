"""Redis URLs, as users write them."""

import pytest
import redis.asyncio
from cryptography.hazmat.primitives import serialization

import fabric
from fabric.bus.address import parse
from tests.support.access import AclRedis, TlsRedis, UnixRedis


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("redis://host", {"host": "host", "port": 6379}),
        (" REDIS://[::1]:7/3\n", {"host": "::1", "port": 7, "db": 3}),
        ("redis://me:p%40ss@h:1/", {"username": "me", "password": "p@ss", "host": "h", "port": 1}),
        ("redis://:a@b[c@h", {"password": "a@b[c", "host": "h", "port": 6379}),
        ("unix:///run/redis.sock?db=2", {"path": "/run/redis.sock", "db": 2}),
        ("unix://me:pw@/run/redis.sock", {"path": "/run/redis.sock", "username": "me", "password": "pw"}),
    ],
)
def test_plain_urls(url, expected):
    assert parse(url).options == expected


async def test_sentinel_and_cluster_urls():
    address = parse("redis+sentinel://u:p@a,b:1/main/2?sentinel_password=s&namespace=team")
    assert (address.seeds, address.service, address.namespace) == ((("a", 26379), ("b", 1)), "main", "team")
    assert (await address.credentials(), address.options["db"]) == (("u", "p"), 2)
    assert await address.credentials(sentinel=True) == ("s",)
    assert parse("rediss+cluster://a:1,[::1]:2").seeds == (("a", 1), ("::1", 2))


@pytest.mark.parametrize(
    "url",
    [
        "localhost:6379",
        "http://:secret@h",
        "redis://:secret@h:port",
        "redis://:secret/more@h",
        "redis://:secret#more@h",
        "redis://:secret?more@h",
        "redis://u:1?secret@h",
        "redis://:secret@h/db",
        "redis://:secret@a,b",
        "redis://:secret@h?tls=1",
        "redis://:secret@h?namespace={x}",
        "redis://:secret@h?patience=soon",
        "redis+sentinel://:secret@a:1",
        "unix://",
        "redis://:secret@h?accept=anything",
        "rediss://:secret@h?ssl_cert_reqs=maybe",
        "rediss://:secret@h?ssl_exclude_verify_flags=VERIFY_NOTHING",
    ],
)
def test_a_bad_url_is_refused_without_showing_its_password(url):
    with pytest.raises(fabric.InvalidRequest) as caught:
        parse(url)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("kind", [TlsRedis, AclRedis, UnixRedis])
def test_a_job_runs_over(rig, kind):
    rig.use(kind)
    rig.worker(rig.engine())
    with fabric.Client(rig.url) as client, client.stream("hi", max_tokens=3) as chunks:
        assert chunks.result().usage.output_tokens == 3


def test_an_encrypted_key_is_opened_with_ssl_password(rig):
    server, locked = rig.use(TlsRedis), rig.folder / "locked.pem"
    key = serialization.load_pem_private_key(server.key.read_bytes(), None)
    encryption = serialization.BestAvailableEncryption(b"sesame")
    locked.write_bytes(
        key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption)
    )
    url = f"rediss://127.0.0.1:{server.tls_port}?ssl_ca_certs={server.ca}&ssl_certfile={server.cert}"
    with fabric.Client(f"{url}&ssl_keyfile={locked}&ssl_password=sesame") as client:
        assert not client.workers()
    with fabric.Client(f"{url}&ssl_keyfile={locked}") as client, pytest.raises(fabric.BusUnavailable):
        client.workers()


def test_tls_files_that_are_wrong_give_a_typed_error(rig):
    server = rig.use(TlsRedis)
    for query in ("", f"?ssl_ca_certs={server.ca}", "?ssl_ca_certs=/no/such/file"):
        url = f"rediss://127.0.0.1:{server.tls_port}{query}"
        with fabric.Client(url) as client, pytest.raises(fabric.BusUnavailable):
            client.workers()


@pytest.mark.parametrize(
    ("rules", "denied"), [("~other:* &* +@all", "keys|permissions"), ("~* +@all", "channels")]
)
def test_missing_rights_are_named_before_anything_is_written(rig, rules, denied):
    server = rig.use(AclRedis, rules=rules)
    with fabric.Client(rig.url) as client, pytest.raises(fabric.BusUnavailable, match=f"(?i){denied}"):
        client.submit("hi", model="m")
    assert server.client.keys() == []
    server.url = f"redis://127.0.0.1:{server.port}"


def test_a_worker_with_the_wrong_password_says_so_and_exits(rig):
    server = rig.use(AclRedis)
    done = rig.cli(
        "worker", "--engine", rig.engine().url, "--redis", f"redis://fabric:wrong@127.0.0.1:{server.port}"
    )
    assert done.returncode == 1
    [line] = done.stderr.splitlines()
    assert "login" in line
    assert "wrong" not in line


def test_namespaces_are_separate_fabrics(rig):
    rig.worker(rig.engine())
    with fabric.Client(f"{rig.url}?namespace=other") as client, pytest.raises(fabric.UnknownModel):
        client.generate("hi", model="m")


async def test_the_callers_own_client_is_borrowed_whatever_its_settings(rig):
    rig.use(TlsRedis)
    rig.worker(rig.engine())
    async with redis.asyncio.from_url(rig.url, decode_responses=True, protocol=3, socket_timeout=9) as own:
        async with fabric.AsyncClient(own, name="my app") as client:
            assert (await client.generate("hi")).attempts == 1
            assert "my_app" in [connection["name"] for connection in await own.client_list()]
        assert await own.ping()
