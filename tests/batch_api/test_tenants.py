"""Batches on a fabric that teams share."""

import json
from pathlib import Path

import openai
import pytest

from fabric.gateway.batches.scheduler import MAX_TENANT_RUNS
from fabric.gateway.files.service import MAX_FILES
from fabric.gateway.routes.batches import MAX_BATCHES, MAX_READERS
from tests.batch_api.users import (
    CHAT,
    assert_all_answered,
    client,
    codes,
    completed,
    ended,
    hold,
    jsonl,
    request,
    requests,
    results,
    rewrite,
    start,
    upload,
    waiting,
)
from tests.support import until
from tests.support.access import AclRedis
from tests.teams.conftest import _not_across_midnight  # noqa: F401
from tests.teams.users import ask_json, chat, run

RELEASED_ACL = Path(__file__).parents[1] / "upgrade/releases/0.1.0/users.acl.template"


@pytest.fixture
def engine(rig):
    engine = rig.engine(models=["m", "other"], slots=4, pace=0)
    rig.worker(engine, "--capacity", 4)
    return engine


@pytest.fixture
def with_key(rig, folder):
    """Makes a key, and a client that has it."""

    def make(name, *flags, gateway=()):
        key = run(rig, "keys", "create", name, *flags)
        return client(rig, folder.gateway(*gateway).url, key)

    return make


@pytest.mark.parametrize("told_apart_by", ["key", "header"])
def test_another_tenant_sees_nothing(rig, folder, engine, with_key, told_apart_by):
    claim = {"default_headers": {"X-Fabric-Tenant": "a"}}
    if told_apart_by == "key":
        mine, theirs = with_key("a"), with_key("b").with_options(**claim)
    else:
        theirs = folder.gateway().api
        mine = theirs.with_options(**claim)
    once = {"extra_headers": {"Idempotency-Key": "k"}}
    batch = assert_all_answered(mine, start(mine, requests(2), **once), 2)

    assert list(theirs.files.list()) == list(theirs.batches.list()) == []
    for call, id in [
        (theirs.batches.retrieve, batch.id),
        (theirs.batches.cancel, batch.id),
        (theirs.files.retrieve, batch.input_file_id),
        (theirs.files.content, batch.output_file_id),
        (theirs.files.delete, batch.output_file_id),
        (
            lambda id: theirs.batches.create(input_file_id=id, endpoint=CHAT, completion_window="24h"),
            batch.input_file_id,
        ),
    ]:
        with pytest.raises(openai.NotFoundError):
            call(id)
    assert start(theirs, requests(2), **once).id != batch.id


def test_its_jobs_are_the_keys_own(rig, engine, with_key):
    api = with_key("app", "--tenant", "acme", "--requires", "eu", "--model", "m", "--max-priority", 0)
    european = rig.engine(pace=0)
    rig.worker(european, "--capability", "eu")
    batch = assert_all_answered(api, start(api, requests(20)), 20)
    assert (engine.stats().requests, european.stats().requests) == (0, 20)
    [row] = ask_json(rig, "usage", "--by", "tenant", "--by", "key")
    assert (row["tenant"], row["key"], row["requests"]) == ("acme", "app", 20)
    assert row["input_tokens"] + row["output_tokens"] == batch.usage.total_tokens
    assert {job["priority"] for job in ask_json(rig, "jobs", "list", "--since", "1h")} == {-10}

    [error] = ended(api, start(api, [request(0), request(1, model="other")])).errors.data
    assert (error.line, error.code) == (2, "forbidden")
    output, errors = results(api, ended(api, start(api, [request(0), request(1, Model="other")])))
    assert (list(output), codes(errors)) == (["r0"], {"invalid_request"})
    with pytest.raises(openai.PermissionDeniedError, match="highest priority"):
        start(api, requests(1), extra_headers={"X-Fabric-Priority": "1"})


def test_it_leaves_half_of_the_keys_jobs_to_other_requests(engine, with_key):
    api = with_key("app", "--max-jobs", 4)
    hold(engine)
    batch = start(api, requests(30, held=range(10, 30)))
    completed(api, batch, 10)
    assert chat(api).choices
    assert engine.stats().held == 2
    engine.release()
    assert_all_answered(api, batch, 30)


@pytest.mark.parametrize(
    ("limit", "cause"),
    [("--tokens-per-day", "tokens per day"), ("--requests-per-minute", "requests per minute")],
)
def test_it_waits_at_a_limit_and_goes_on_when_that_is_raised(rig, engine, with_key, limit, cause):
    api = with_key("app", limit, 20)
    batch = waiting(api, start(api, requests(60)), cause)
    assert batch.status == "in_progress"
    assert engine.stats().requests <= 20
    run(rig, "keys", "update", "app", limit, 1_000_000)
    assert assert_all_answered(api, batch, 60).waiting_for is None


def test_a_small_limit_on_bytes_only_slows_it(engine, with_key):
    api = with_key("app", "--max-bytes", 40_000)
    output, errors = results(api, ended(api, start(api, [*requests(20), request(20, "x" * 50_000)])))
    assert (len(output), list(errors), codes(errors)) == (20, ["r20"], {"request_too_large"})

    for _ in range(2):
        engine.reply(json.dumps({"padding": "x" * 200_000}), content_type="application/json")
    assert_all_answered(api, start(api, requests(1)), 1)
    assert engine.stats().requests == 20 + 3


def test_its_output_counts_toward_the_quota(engine, with_key):
    api = with_key("app", gateway=("--file-quota", 100_000))
    ballast = api.files.create(file=bytes(80_000), purpose="user_data")
    hold(engine)
    batch = waiting(api, start(api, requests(80, held=range(40, 80))), "--file-quota")
    engine.release()
    until(lambda: not engine.stats().running)
    assert engine.stats().requests <= 48
    api.files.delete(ballast.id)
    assert_all_answered(api, batch, 80)


@pytest.mark.standalone
def test_its_output_counts_toward_the_number_of_files(rig, folder, engine):
    api, redis = folder.gateway().api, rig.redis.client
    file = upload(api, jsonl(requests(1)))
    [listing] = redis.keys("*:files:default")
    redis.zadd(listing, {f"file-{n:032x}": 0 for n in range(MAX_FILES - 2)})
    asked = {"input_file_id": file.id, "endpoint": CHAT, "completion_window": "24h"}
    assert_all_answered(api, api.batches.create(**asked), 1)
    with pytest.raises(openai.PermissionDeniedError, match="10,000 files"):
        api.batches.create(**asked)


def test_it_outlives_a_rotation_of_its_key_and_ends_with_a_revocation(rig, engine, with_key):
    api, colleague = with_key("app", "--tenant", "acme"), with_key("colleague", "--tenant", "acme")
    hold(engine)
    batch = start(api, requests(20, held=range(10, 20)))
    run(rig, "keys", "rotate", "app", "--overlap", 0)
    doomed = start(with_key("doomed", "--tenant", "acme"), requests(5, held=range(5)))
    completed(colleague, batch, 10)
    until(lambda: colleague.batches.retrieve(doomed.id).in_progress_at)
    run(rig, "keys", "revoke", "doomed")
    run(rig, "keys", "create", "doomed", "--tenant", "acme")

    doomed = ended(colleague, doomed)
    assert (doomed.status, doomed.errors.data[0].code) == ("failed", "invalid_api_key")
    assert codes(list(results(colleague, doomed))[1]) == {"batch_failed"}
    engine.release()
    assert_all_answered(colleague, batch, 20)


def test_one_tenants_many_batches_wait_for_each_other_and_hold_up_nobody_else(rig, folder, engine):
    gateway = folder.gateway()
    greedy = client(
        rig, gateway.url, default_headers={"X-Fabric-Tenant": "greedy", "X-Fabric-Requires": "gpu"}
    )
    batches = [start(greedy, requests(3)) for _ in range(3 * MAX_TENANT_RUNS)]
    assert_all_answered(gateway.api, start(gateway.api, requests(3)), 3)
    assert sum(batch.status == "in_progress" for batch in greedy.batches.list()) == MAX_TENANT_RUNS

    assert ended(greedy, start(greedy, requests(3), completion_window="1s")).status == "expired"
    greedy.batches.cancel(batches[-1].id)
    assert ended(greedy, batches.pop()).status == "cancelled"
    rig.worker(rig.engine(pace=0), "--capability", "gpu")
    for batch in batches:
        assert_all_answered(greedy, batch, 3)


@pytest.mark.slow
@pytest.mark.standalone
def test_a_tenants_batches_are_bounded_and_the_oldest_that_has_ended_makes_room(rig, folder, engine):
    api = client(rig, folder.gateway().url, default_headers={"X-Fabric-Requires": "gpu"})

    def create(file, **more):
        return api.batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="24h", **more)

    *files, spare = [upload(api, jsonl(requests(1))) for _ in range(MAX_BATCHES // MAX_READERS + 1)]
    oldest = create(files[0], extra_headers={"Idempotency-Key": "k"})
    for file in (files * MAX_READERS)[1:]:
        create(file)
    with pytest.raises(openai.RateLimitError, match="the oldest are unfinished"):
        create(spare)
    api.batches.cancel(oldest.id)
    ended(api, oldest)
    rewrite(rig, oldest.id, purge_at=None)
    create(spare)
    assert len(list(api.batches.list(limit=100))) == MAX_BATCHES
    assert not rig.redis.client.keys(f"*{oldest.id}") + rig.redis.client.keys("*record:once-*")


@pytest.mark.standalone
def test_the_gateways_user_of_the_first_release_may_do_it_all(rig, folder):
    [rules] = [line.split(" ", 4)[4] for line in RELEASED_ACL.read_text().splitlines() if " gateway " in line]
    redis = rig.use(AclRedis, rules=rules)
    limited, redis.url = redis.url, f"redis://127.0.0.1:{redis.port}"
    engine = rig.engine()
    rig.worker(engine)
    api = folder.gateway("--redis", limited).api
    hold(engine)
    batch = completed(api, start(api, requests(3, held=[2]), extra_headers={"Idempotency-Key": "k"}), 2)
    api.batches.cancel(batch.id)
    assert ended(api, batch).status == "cancelled"
    assert [api.files.delete(file.id).deleted for file in api.files.list()] == [True] * 3
    assert redis.client.acl_log() == []
