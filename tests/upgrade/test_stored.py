"""Today's code opens what a release stored. The rig then checks that it also cleans all of that up."""

import json
import shutil

import msgspec
import pytest

import fabric
from fabric.testing import read
from tests.upgrade import snapshot
from tests.upgrade.surface import fetch

pytestmark = pytest.mark.standalone


@pytest.fixture
def client(stored):
    with fabric.Client(stored.url("client")) as client:
        yield client


def narrowed(current, released):
    """The current value without the fields that it has gained since the release."""
    if isinstance(released, dict) and isinstance(current, dict):
        return {name: narrowed(value, released[name]) for name, value in current.items() if name in released}
    if isinstance(released, list) and isinstance(current, list | tuple) and len(released) == len(current):
        return list(map(narrowed, current, released))
    return current


def text_after(job, cursor):
    return "".join(chunk.text for chunk in job.stream(after=cursor))


def test_the_recording_loads_without_loss(stored, rig, release):
    def without_ttl(keys):
        return {key: {**value, "ttl": "ttl" in value} for key, value in keys.items() if ":alive:" not in key}

    assert without_ttl(snapshot.dump(rig.redis.client)) == without_ttl(release.keys)


def test_jobs_in_every_state_have_the_status_that_they_had(client, release):
    statuses = release.expected["jobs"].values()
    assert {status["state"] for status in statuses} == {"queued", "running", "done", "failed", "cancelled"}
    for status in statuses:
        del status["waiting_for"]  # it describes the fleet, and is not stored
        assert narrowed(msgspec.to_builtins(client.job(status["id"]).status()), status) == status


def test_finished_jobs_give_their_results_and_errors(client, release):
    for name, expected in release.expected["results"].items():
        result = client.job(release.ids[name]).result()
        assert result.content.decode() == expected.pop("content")
        assert {field: getattr(result, field) for field in expected} == expected
        assert result.usage.output_tokens == 4
    with pytest.raises(fabric.EngineError, match="injected fault") as failure:
        client.job(release.ids["failed"]).result()
    assert failure.value.status == 400
    with pytest.raises(fabric.JobCancelled, match="not needed"):
        client.job(release.ids["cancelled"]).result()


def test_a_cursor_continues_where_it_was_taken(client, release):
    seen = release.expected["read"]["streamed"]
    rest = text_after(client.job(release.ids["streamed"]), seen["cursor"])
    assert seen["text"] + rest == release.expected["results"]["streamed"]["text"]


def test_idempotency_keys_still_find_their_jobs(client, release):
    done = client.submit("streamed", model="m", max_tokens=4, idempotency_key="order-1")
    queued = client.submit("queued", model="other", max_tokens=8, idempotency_key="order-2")
    assert [done.id, queued.id] == [release.ids["streamed"], release.ids["queued"]]
    with pytest.raises(fabric.InvalidRequest):
        client.submit("another body", model="m", idempotency_key="order-1")


def test_shard_settings_and_gateway_keys_keep_their_values(stored, release):
    for words, name in (["configure"], "settings"), (["keys", "list"], "keys"):
        listed = json.loads(stored.cli(*words, "--json", user="gateway"))
        assert narrowed(listed, release.expected[name]) == release.expected[name]


def test_the_minimum_version_is_raised_without_touching_the_releases_settings(stored, rig, release):
    shards = json.loads(stored.cli("configure", "--min-version", 2, "--json"))
    assert [shard["min_version"] for shard in shards] == [2, 2]
    # The release rejects a setting that it does not know, so this field must not gain one.
    anchor = "fabric:1:{0}:shard"
    settings = json.loads(rig.redis.client.hget(anchor, "settings"))
    assert settings == json.loads(release.keys[anchor]["hash"]["settings"])


def test_todays_workers_finish_the_jobs_of_the_releases_dead_ones(stored, client, release):
    _, d = stored.workers()
    for name, engines in ("running", ("a", "c")), ("ahead", ("b", "d")):
        seen = release.expected["read"][name]
        answer = read(seen["text"] + text_after(client.job(release.ids[name]), seen["cursor"]))
        assert (answer.tokens, answer.engines) == (8, engines)
    for name in "queued", "urgent":
        answer = read(client.job(release.ids[name]).result().text)
        assert (answer.tokens, answer.engines) == (8, ("d",)) and answer.answers(name)
    assert [request.headers["x-team"] for request in d.requests()] == ["search"] * 3

    retried = stored.cli("jobs", "retry", release.ids["failed"], "--json")
    assert read(client.job(json.loads(retried)["id"]).result().text).answers("failed")


def test_todays_gateway_honours_keys_stream_urls_event_ids_and_idempotency_keys(stored, release):
    url, secrets, job = stored.gateway().url, release.expected["secrets"], release.expected["detached"]
    good = {"X-Api-Key": secrets["good"]}

    def status(route, key):
        return fetch("GET", url + route, headers={"X-Api-Key": key})[0]

    assert [status(f"/v1/jobs/{job['id']}", key) for key in (*secrets.values(), "x")] == [200, 401, 401]
    assert status(f"/v1/jobs/{release.ids['streamed']}", secrets["good"]) == 404  # another tenant's

    _, _, rest = fetch("GET", url + job["stream_path"], headers={"Last-Event-ID": job["event_id"]})
    assert rest.decode() == job["rest"]

    again = good | {"Idempotency-Key": "order-3", "Prefer": "respond-async"}
    assert json.loads(fetch("POST", f"{url}/v1/chat/completions", job["body"], again)[2])["id"] == job["id"]
    too_high = good | {"X-Fabric-Priority": "6"}
    assert fetch("POST", f"{url}/v1/chat/completions", job["body"], too_high)[0] == 403


def test_a_half_done_batch_runs_only_its_failed_and_missing_lines(site, rig, release):
    for name in "batch.jsonl", "batch.out.jsonl":
        shutil.copy(release.folder / name, rig.folder)
    output = rig.folder / "batch.out.jsonl"
    succeeded = [line for line in output.read_text().splitlines() if not json.loads(line)["error"]]
    engine, _ = site.workers()

    site.cli(*release.expected["batch"])

    lines = output.read_text().splitlines()
    for kept, stored in zip(lines[:3], succeeded, strict=True):
        assert kept.startswith(stored.removesuffix("}") + ',"request_digest":')
    assert sorted(str(json.loads(line)["custom_id"]) for line in lines[3:]) == ["3", "5", "6"]
    assert len(engine.requests()) == 3
