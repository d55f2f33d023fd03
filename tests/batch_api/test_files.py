"""/v1/files."""

import hashlib
import http.client
import os
import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import obstore
import openai
import pytest

from fabric.gateway.files.store import CHUNK
from tests.batch_api.users import Store, client, rewrite, upload
from tests.support import until

FORM = {"Content-Type": "multipart/form-data; boundary=edge"}
PURPOSE = b'--edge\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n'
END = b"--edge--\r\n"


def file_part(content, name=b'filename="a.jsonl"'):
    return b'--edge\r\nContent-Disposition: form-data; name="file"; %b\r\n\r\n%b\r\n' % (name, content)


def post(gateway, body, headers=FORM):
    connection = http.client.HTTPConnection("127.0.0.1", gateway.port)
    try:
        connection.request("POST", "/v1/files", body, headers)
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


def begin_upload(rig, gateway, length, sent=b"", more=""):
    connection = rig.own(socket.create_connection(("127.0.0.1", gateway.port)))
    headers = f"Host: x\r\nContent-Type: {FORM['Content-Type']}\r\nContent-Length: {length}\r\n{more}"
    connection.sendall(f"POST /v1/files HTTP/1.1\r\n{headers}\r\n".encode() + sent)
    return connection


def test_a_file_comes_back_whole_through_any_gateway_and_is_not_in_redis(rig, store):
    one, other = store.gateway().api, store.gateway().api
    for size in (0, 1, CHUNK, 2 * CHUNK + 1):
        content = random.randbytes(size)
        file = upload(one, content, "Größe 1.jsonl")
        assert (file.bytes, file.filename, file.purpose) == (size, "Größe 1.jsonl", "batch")
        assert file.expires_at - file.created_at == 30 * 86_400
        assert other.files.retrieve(file.id) == file == other.files.wait_for_processing(file.id)
        assert (
            hashlib.sha256(other.files.content(file.id).content).digest() == hashlib.sha256(content).digest()
        )
        assert other.files.delete(file.id).deleted
        assert store.paths() == []
        for call in (one.files.retrieve, one.files.content, one.files.delete):
            with pytest.raises(openai.NotFoundError):
                call(file.id)


@pytest.mark.standalone
def test_redis_is_sent_none_of_a_file_and_keeps_nothing_of_a_deleted_one(rig, folder):
    api, redis = folder.gateway().api, rig.redis.client
    before = redis.info()["total_net_input_bytes"]
    file = upload(api, bytes(5 * CHUNK))
    assert redis.info()["total_net_input_bytes"] - before < CHUNK / 10
    api.files.delete(file.id)
    assert redis.keys("*{keys}*") == []


def test_files_are_listed_in_pages_also_while_they_are_deleted(folder):
    api = folder.gateway().api
    ids = [upload(api, b"x", purpose="user_data" if n == 1 else "batch").id for n in range(105)]
    assert [file.id for file in api.files.list(order="asc")] == ids
    assert [file.id for file in api.files.list(purpose="user_data")] == [ids[1]]
    page = api.files.list(limit=2)
    assert ([file.id for file in page.data], page.has_more) == (ids[:-3:-1], True)
    assert [api.files.delete(file.id).id for file in api.files.list(limit=10)] == ids[::-1]
    for query in ({"limit": 0}, {"order": "up"}, {"after": "x"}):
        with pytest.raises(openai.BadRequestError, match=next(iter(query))):
            api.files.list(**query)


def test_a_name_is_neither_a_path_nor_a_header(rig, folder):
    gateway = folder.gateway()
    for spelled, saved_as in [
        (b'filename="../../outside"', "outside"),
        (b"filename*=UTF-8''C%3A%5Cx%5C..profile", "profile"),
        (b"filename*=UTF-8''a%0D%0AX-Extra%3A%201%22%3B", "nX-Extra%3A%201%22%3B"),
        (b'filename="\xff\xc3\xa9"', "udcff%C3%A9"),
        (b'filename="%b"' % (b"x" * 999), "x" * 255),
    ]:
        assert post(gateway, file_part(b"<script>", spelled) + PURPOSE + END)[0] == 200
        file = gateway.api.files.list().data[0]
        assert file.filename.isprintable()
        headers = gateway.api.files.with_raw_response.content(file.id).headers
        assert headers["Content-Disposition"] == f"attachment; filename*=UTF-8''{saved_as}"
        assert (headers["Content-Type"], headers.get("X-Extra")) == ("application/octet-stream", None)
    assert {path.rpartition("/")[2] for path in folder.paths()} == {"000000"}
    assert not list(rig.folder.rglob("outside"))


def test_a_bad_upload_is_refused_and_leaves_nothing(folder):
    gateway = folder.gateway()
    large = file_part(bytes(CHUNK + 99_999))
    for body, headers, status, words in [
        (b"{}", {"Content-Type": "application/json"}, 400, "multipart/form-data"),
        (b"x", {"Content-Type": "multipart/form-data"}, 400, "not a whole multipart form"),
        (b"x", FORM | {"Content-Encoding": "gzip"}, 415, "Content-Encoding"),
        (b"", FORM, 400, "not a whole multipart form"),
        (PURPOSE + END, FORM, 400, "no `file`"),
        (large + END, FORM, 400, "purpose"),
        (large + PURPOSE.replace(b"batch", b"batch_output") + END, FORM, 400, "purpose"),
        (PURPOSE + large, FORM, 400, "not a whole multipart form"),
        (PURPOSE + file_part(b"a") * 2 + END, FORM, 400, "more than one"),
        (PURPOSE * 20 + file_part(b"a") + END, FORM, 400, "under 16 fields"),
        (PURPOSE.replace(b"batch", bytes(2000)) + END, FORM, 400, "too long"),
    ]:
        refusal = post(gateway, body, headers)
        assert (refusal[0], words in refusal[1]) == (status, True), refusal
    assert (list(gateway.api.files.list()), folder.paths()) == ([], [])
    assert "Traceback" not in gateway.log


def test_a_file_over_the_limit_is_refused_before_it_is_sent_if_its_length_is_known(rig, folder):
    gateway = folder.gateway("--max-file", 1000)
    assert upload(gateway.api, bytes(1000)).bytes == 1000
    with pytest.raises(openai.APIStatusError, match=r"413.*1,000 bytes \(--max-file\)"):
        upload(gateway.api, bytes(1001))
    assert post(gateway, iter([PURPOSE, file_part(bytes(1001)), END]))[0] == 413
    expect = "Expect: 100-continue\r\n"
    assert begin_upload(rig, gateway, 10**12, more=expect).recv(12) == b"HTTP/1.1 413"
    assert begin_upload(rig, gateway, 500, more=expect).recv(12) == b"HTTP/1.1 100"


def test_the_quota_holds_for_each_tenant_and_for_uploads_side_by_side(rig, folder):
    gateway = folder.gateway("--file-quota", 1000)
    api, other = gateway.api, client(rig, gateway.url, default_headers={"X-Fabric-Tenant": "other"})
    first = upload(api, bytes(700))
    with pytest.raises(openai.PermissionDeniedError, match="--file-quota"):
        upload(api, bytes(301))
    assert upload(other, bytes(1000))
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda _: post(gateway, PURPOSE + file_part(bytes(200)) + END), range(8)))
    assert sum(file.bytes for file in api.files.list()) <= 1000
    api.files.delete(first.id)
    assert upload(api, bytes(800))


def test_an_expired_file_is_gone_with_its_bytes(store):
    api = store.gateway("--file-quota", 10).api
    file = upload(api, bytes(10), expires_after={"anchor": "created_at", "seconds": 1})
    assert file.expires_at - file.created_at == 1
    until(lambda: not store.paths())
    assert list(api.files.list()) == []
    with pytest.raises(openai.BadRequestError, match="--file-expiry"):
        upload(api, b"", expires_after={"anchor": "created_at", "seconds": 10**9})


def test_an_expired_file_frees_its_quota_even_if_its_store_is_gone(rig, folder):
    gone = Store(rig, name="gone").gateway()
    file = upload(gone.api, bytes(10))
    gone.kill()
    api = folder.gateway("--file-quota", 10).api
    with pytest.raises(openai.PermissionDeniedError):
        upload(api, b"x")
    rewrite(rig, file.id, expires=1, purge_at=1)
    assert upload(api, b"x")


def test_what_an_unfinished_upload_wrote_is_deleted(rig, store):
    gateway = store.gateway()
    opening = PURPOSE + file_part(bytes(2 * CHUNK))
    connection = begin_upload(rig, gateway, 9 * CHUNK, opening)
    until(store.paths)
    assert list(gateway.api.files.list()) == []
    connection.close()
    until(lambda: not store.paths())

    begin_upload(rig, gateway, 9 * CHUNK, opening)
    id = until(store.paths)[0].split("/")[1]
    gateway.kill()
    rewrite(rig, id, purge_at=1)
    store.gateway()
    until(lambda: not store.paths())


def test_an_upload_that_was_given_up_for_dead_cannot_become_a_file_with_a_hole(rig, folder):
    gateway, body = folder.gateway(), PURPOSE + file_part(bytes(3 * CHUNK)) + END
    connection = begin_upload(rig, gateway, len(body), body[: CHUNK * 3 // 2])
    rewrite(rig, until(folder.paths)[0].split("/")[1], purge_at=1)
    until(lambda: not folder.paths())
    connection.sendall(body[CHUNK * 3 // 2 :])
    assert connection.recv(12) == b"HTTP/1.1 408"
    assert (list(gateway.api.files.list()), folder.paths()) == ([], [])


def test_what_redis_has_forgotten_is_deleted_once_its_day_has_passed(store):
    today = time.strftime("%Y-%m-%d", time.gmtime(time.time() + 600))
    kept = ["notes/2001-01-01", f"until-{today}/file-b/000000"]
    for path in (*kept, "until-2001-01-01/file-a/000000"):
        obstore.put(store.objects, path, b"x")
    store.gateway()
    until(lambda: store.paths() == kept)


def test_a_download_that_lacks_a_chunk_does_not_pass_as_whole(store):
    gateway = store.gateway()
    file = upload(gateway.api, bytes(CHUNK + 1))
    first, second = store.paths()
    obstore.delete(store.objects, second)
    with pytest.raises(openai.APIConnectionError):
        gateway.api.files.content(file.id)
    obstore.delete(store.objects, first)
    with pytest.raises(openai.APIStatusError, match=r"410.*missing from the file store"):
        gateway.api.files.content(file.id)
    assert "Traceback" not in gateway.log


def test_a_gateway_with_another_folder_says_why_it_cannot_give_a_file(rig, folder):
    here, there = folder.gateway().api, Store(rig, name="elsewhere").gateway().api
    file = upload(here, b"x")
    assert there.files.retrieve(file.id) == file
    with pytest.raises(openai.ConflictError, match="Give every gateway the same --files"):
        there.files.content(file.id)
    there.files.delete(file.id)
    until(lambda: not folder.paths())


def test_the_default_folder_is_private_and_outlives_the_gateway(rig):
    gateway = rig.gateway(env={"XDG_DATA_HOME": str(rig.folder)})
    api = client(rig, gateway.url)
    file = upload(api, b"kept")
    assert (rig.folder / "fabric/files").stat().st_mode & 0o777 == 0o700
    gateway.kill()
    gateway = rig.gateway(env={"STATE_DIRECTORY": str(rig.folder / "fabric")})
    assert client(rig, gateway.url).files.content(file.id).content == b"kept"


def test_a_gateway_that_cannot_make_its_folder_serves_all_else(rig):
    (blocker := rig.folder / "home").touch()
    rig.worker(rig.engine())
    gateway = rig.gateway(env={"XDG_DATA_HOME": str(blocker)})
    api = client(rig, gateway.url)
    assert api.chat.completions.create(model="m", messages=[{"role": "user", "content": "hi"}]).choices
    with pytest.raises(openai.InternalServerError, match=r"503.*--files") as refusal:
        upload(api, b"x")
    assert str(blocker) not in str(refusal.value)
    assert gateway.log.count(f"Cannot use the file store {blocker}") == 1
    os.remove(blocker)
    assert upload(api, b"x")


@pytest.mark.parametrize("flags", ["--files gs://b", "--files s3://", "--max-file 0", "--file-expiry nan"])
def test_a_bad_setting_gives_one_line(rig, flags):
    done = rig.cli("gateway", *flags.split())
    assert done.returncode
    [line] = done.stderr.splitlines()
    assert flags.split()[0] in line
