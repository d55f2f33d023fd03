"""Usage and history: what is counted, for whom, and how it is shown."""

import csv
import datetime
import io
import json
from pathlib import Path

import anthropic
import pytest

import fabric
from fabric.bus import linker, usage
from fabric.bus.schema.accounting import MAX_USAGE_ROWS, OTHERS, USAGE_DAYS
from fabric.bus.usage import Owners, UsageCounts
from fabric.cli.jobs import _phases
from fabric.core import reports
from fabric.jobs import FailedAttempt, JobStatus
from fabric.protocol.usage import estimate_input_tokens
from fabric.testing import read
from tests.gateway.web import Web
from tests.support import eventually, until
from tests.teams.users import HELLO, ask_json, chat, client, refusal, run, serve, status_of

COUNTS = ("requests", "input_tokens", "cached_tokens", "output_tokens", "estimated_requests")


def used(rig, *by):
    rows = ask_json(rig, "usage", *(f"--by={name}" for name in by))
    return {tuple(row[name] for name in by): tuple(row[name] for name in COUNTS) for row in rows}


@pytest.mark.parametrize("kind", ["vllm", "sglang", "ollama", "openai"])
def test_every_api_counts_the_engines_own_figures_whether_or_not_the_caller_asks(rig, kind):
    serve(rig, "m", kind=kind, cache=100_000)
    key = run(rig, "keys", "create", "ann", "--tenant", "team")
    gateway = rig.gateway()
    api, claude = client(rig, gateway, key), rig.own(anthropic.Anthropic(base_url=gateway.url, api_key=key))
    long = {"model": "m", "messages": [{"role": "user", "content": "word " * 500}], "max_tokens": 5}
    api.chat.completions.create(**long)
    told = api.chat.completions.create(**long).usage
    assert not any(
        chunk.usage or not chunk.choices for chunk in api.chat.completions.create(**long, stream=True)
    )
    list(claude.messages.create(**long, stream=True))
    list(api.responses.create(model="m", input=long["messages"], max_output_tokens=5, stream=True))

    cached = told.prompt_tokens_details.cached_tokens if told.prompt_tokens_details else 0
    assert cached or kind == "ollama"
    expected = 5, 5 * told.prompt_tokens, 4 * cached, 25, 0
    assert used(rig, "tenant", "key", "model") == {("team", "ann", "m"): expected}


def test_what_was_delivered_counts_once_however_the_job_ends(rig):
    first, sdk = serve(rig, "m"), rig.own(fabric.Client(rig.url))
    api = client(rig, rig.gateway())

    def after_seven(tenant):
        first.inject("hold", after=7)
        stream, text = chat(api, tokens=20, stream=True, extra_headers={"X-Fabric-Tenant": tenant}), ""
        while read(text).tokens < 7:
            text += next(stream).choices[0].delta.content or ""
        return stream

    after_seven("hung up").close()
    run(rig, "jobs", "cancel", after_seven("cancelled").response.headers["X-Request-Id"])
    first.inject("cut", after=7)
    with pytest.raises(fabric.StreamInterrupted):
        list(sdk.stream("hi", max_tokens=20, max_attempts=1, tenant="failed"))
    first.inject("status", status=400)
    with pytest.raises(fabric.EngineError):
        sdk.generate("hi", tenant="refused")
    sdk.submit("hi", requires=["nobody"], tenant="never ran").cancel()
    for _ in range(2):
        sdk.submit("hi", max_tokens=3, idempotency_key="once", tenant="repeated").result()

    moved, both = after_seven("moved"), after_seven("moved and cancelled")
    second = rig.engine(name="b")
    second.inject("hold", after=4, times=2)
    rig.worker(second)
    first.worker.kill()
    assert len([next(stream) for stream in (moved, both) for _ in range(4)]) == 8
    both.close()
    until(lambda: second.stats().running == 1)
    second.release()
    list(moved)

    by_tenant = {tenant: (row[0], row[3], row[4]) for (tenant,), row in used(rig, "tenant").items()}
    assert by_tenant == {
        "hung up": (1, 7, 1),
        "cancelled": (1, 7, 1),
        "failed": (1, 7, 1),
        "refused": (1, 0, 0),
        "never ran": (1, 0, 0),
        "repeated": (1, 3, 0),
        "moved": (1, 20, 0),
        "moved and cancelled": (1, 11, 1),
    }


def test_shards_add_up_with_prices_and_a_retired_one_still_counts(rig, tmp_path):
    serve(rig, "a"), (far := serve(rig, "b", "--shard", 3))
    sdk = rig.own(fabric.Client(rig.url))
    hostile = '=HYPERLINK("x"),\n"é'
    inputs = {
        sdk.generate("hi", model=model, max_tokens=10, tenant=hostile).usage.input_tokens for model in "ab"
    }
    line = (
        '{"custom_id": "1", "url": "/v1/completions", "body": {"model": "b", "prompt": "x", "max_tokens": 6}}'
    )
    (tmp_path / "in.jsonl").write_text(line)
    run(rig, "batch", tmp_path / "in.jsonl", "--output", tmp_path / "out.jsonl")
    far.worker.terminate()
    until(lambda: len(rig.fleet().workers) == 1)
    run(rig, "models", "remove", "b")
    run(rig, "models", "price", "a", "--input", 1000, "--output", 1)
    run(rig, "models", "price", "a", "--output", 5000)
    assert "Warning" in rig.cli("models", "price", "typo", "--input", 1).stderr

    [tokens] = inputs
    assert {name: row[3] for name, row in used(rig, "model").items()} == {("a",): 10, ("b",): 16}
    head, mine, batch = csv.reader(io.StringIO(run(rig, "usage", "--csv")))
    assert head == ["tenant", *COUNTS, "cost"] and batch[-1] == ""
    assert mine == [
        '\'=HYPERLINK("x"),\\n"é',
        "2",
        f"{2 * tokens}",
        "0",
        "20",
        "0",
        f"{tokens / 1000 + 0.05:f}",
    ]
    assert len(run(rig, "usage").splitlines()) == 3
    assert [job["model"] for job in ask_json(rig, "jobs", "list", "--tenant", hostile)] == ["b", "a"]


async def test_days_are_kept_for_over_13_months_and_can_be_chosen(rig, stage):
    today = await usage.today(stage.shard)
    days = [today - 400, today - 31, today - 1]
    rows = {Owners("t", key, "m"): UsageCounts(1, 10, 2, 5, 0) for key in "ab"}
    await usage.restore(stage.shard, dict.fromkeys([today - USAGE_DAYS - 1, *days], rows))
    dates = [usage.date_of(day).isoformat() for day in days]
    assert used(rig, "day", "tenant") == {(date, "t"): (2, 20, 4, 10, 0) for date in dates}
    assert ask_json(rig, "usage", "--since", dates[1])[0]["requests"] == 4
    assert ask_json(rig, "usage", "--since", "40d", "--until", dates[1])[0]["requests"] == 2
    assert ask_json(rig, "usage", "--tenant", "other") == []
    for arguments in (
        "--since 2026-13-01",
        "--since soon",
        "--by team",
        "--json --csv",
        "--since 1d --until 9d",
    ):
        refusal(rig, "usage", *arguments.split())


async def test_made_up_tenants_share_one_row_once_a_day_is_full(stage):
    today = await usage.today(stage.shard)
    full = {Owners(f"t{n}", "", "m"): UsageCounts(1, 0, 0, 0, 0) for n in range(MAX_USAGE_ROWS)}
    await usage.restore(stage.shard, {today: full})
    for tenant in ("t0", "new", "newer"):
        await stage.session.cancel(await stage.submit(tenant=tenant))
    requests = {
        row["tenant"]: row["requests"] for row in await reports.usage_report(stage.session, ["tenant"])
    }
    assert (len(requests), requests[OTHERS]) == (MAX_USAGE_ROWS + 1, 2)


def test_lua_knows_the_first_of_each_month(rig):
    module = (Path(linker.__file__).parent / "lua/lib/calendar.lua").read_text()
    script = module.replace(
        "return first_of_month",
        "local days = {} for day = 1, 60000 do days[day] = first_of_month(day) end return days",
    )
    expected = [usage.day_of(usage.date_of(day).replace(day=1)) for day in range(1, 60_001)]
    assert rig.redis.client.eval(script, 1, "{0}") == expected


def test_an_estimate_leaves_out_encoded_media():
    text = b'{"messages":[{"content":[{"text":"%b"}%b]}]}'
    image = b',{"image_url":{"url":"data:image/png;base64,%b"}}' % (b"Ab+\\/" * 100_000)
    assert 1000 < estimate_input_tokens(text % (b"word" * 1000, image)) < 1030


def test_a_request_is_explained_by_its_id_after_it_is_gone(rig):
    engine = serve(rig, "m", "--name", "gpu-1", prefill=0.02, pace=0.01)
    key = run(rig, "keys", "create", "ann", "--tenant", "team")
    api = client(rig, rig.gateway(), key)
    engine.inject("cut", after=3)
    stream = chat(api, tokens=8, stream=True, temperature=1)
    words = "".join(chunk.choices[0].delta.content or "" for chunk in stream).split()
    job_id = stream.response.headers["X-Request-Id"]
    until(lambda: not rig.redis.client.exists(f"fabric:1:{{0}}:job:{job_id}"))

    job = ask_json(rig, "jobs", "show", job_id)
    assert [job[name] for name in ("state", "tenant", "key", "model", "worker")] == [
        "done",
        "team",
        "ann",
        "m",
        "gpu-1",
    ]
    assert (job["attempts"], job["output_tokens"], job["estimated"]) == (2, 8, False)
    assert "closed the connection" in job["setbacks"][0]["reason"]
    assert job["submitted"] <= job["started"] < job["first_output"] - 0.02 < job["ended"]
    story = run(rig, "jobs", "show", job_id)
    assert all(word in story for word in ("queued", "prefill", "decoding", "Left gpu-1", "8 output"))
    stored = rig.redis.client.hget("fabric:1:{0}:history", job_id)
    assert not any(word.encode() in stored for word in (HELLO[0]["content"], *words))

    def listed(*filters):
        return [job["id"] for job in ask_json(rig, "jobs", "list", *filters)]

    assert listed("--tenant", "team", "--model", "m", "--since", "1h", "--state", "done") == [job_id]
    tomorrow = datetime.date.today() + datetime.timedelta(2)
    assert (
        listed("--kept")
        == listed("--tenant", "ann")
        == listed("--model", "x")
        == listed("--since", tomorrow)
        == []
    )


async def test_the_history_keeps_only_the_latest_jobs(stage):
    async def remembered():
        return [job.id for job in await stage.session.jobs()]

    await stage.session.configure(history=3)
    jobs = [(await stage.session.cancel(await stage.submit(keep=0, priority=2**53))).id for _ in range(5)]
    assert set(await remembered()) == set(jobs[2:])
    assert (await stage.session.explain(jobs[-1])).priority == 2**53
    await stage.session.configure(history=0)
    await eventually(lambda: forgotten(stage))
    assert (await reports.usage_report(stage.session, ["tenant"]))[0]["requests"] == 5


async def forgotten(stage):
    await stage.session.fleet()  # which sweeps
    return not await stage.shard.pool.call(
        "EXISTS", stage.shard.key("history"), stage.shard.key("history_order")
    )


def test_metrics_show_tenants_but_never_a_callers_own_text(rig):
    serve(rig, "m")
    run(rig, "tenants", "set", "team")
    web, sdk = Web(rig, rig.gateway().port), rig.own(fabric.Client(rig.url))
    for tenant in ("team", "made up", "also made up"):
        sdk.generate("hi", max_tokens=3, tenant=tenant)
    tokens = [
        s for s in web.samples() if s.name == "fabric_tenant_tokens_total" and s.labels["kind"] == "output"
    ]
    assert {sample.labels["tenant"]: sample.value for sample in tokens} == {"team": 3, OTHERS: 6}
    assert b"team" not in Web(rig, rig.gateway("--no-tenant-metrics").port).get("/metrics").body


async def test_a_caller_cannot_make_its_history_record_large(stage):
    job = await stage.submit(requires=tuple(f"{n}{'x' * 250}" for n in range(32)))
    await stage.session.cancel(job, "aé" * 500)
    assert len(await stage.shard.pool.call("HGET", stage.shard.key("history"), job)) < 600
    assert (await stage.session.explain(job)).reason == "aé" * 133 + "a..."


def test_a_unary_reply_with_no_usage_is_estimated_and_spends_the_budget(rig):
    engine, key = serve(rig, "m"), run(rig, "keys", "create", "ann", "--tokens-per-day", 100)
    answer = {"choices": [{"index": 0, "message": {"content": "word" * 200}, "finish_reason": "stop"}]}
    engine.reply(json.dumps({"data": [{"embedding": [0.25] * 1000}]}), route="/v1/embeddings")
    engine.reply(json.dumps(answer), times=None)
    api = client(rig, rig.gateway(), key)
    api.embeddings.create(model="m", input="hi", encoding_format="float")
    assert [status_of(api) for _ in range(2)] == [200, 429]
    requests, inputs, _, outputs, estimated = used(rig, "key")["ann",]
    assert (requests, estimated) == (2, 2) and 20 < inputs < 60 and 200 < outputs < 230


def test_waits_between_attempts_are_not_shown_as_work():
    setbacks = FailedAttempt("w", 1, 2, "failed", 0), FailedAttempt("w", 4, 10, "lost", 9)
    fields = {
        "id": "j",
        "model": "m",
        "route": "r",
        "tenant": "t",
        "priority": 0,
        "detached": False,
        "streamed": True,
    }
    job = JobStatus(
        **fields, state="done", submitted=0, started=1, first_output=7, began=50, ended=55, setbacks=setbacks
    )
    assert _phases(job) == "queued 43.0 s, failed attempts 1.0 s, prefill 3.0 s, decoding 8.0 s"
