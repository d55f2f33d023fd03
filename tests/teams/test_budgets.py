"""Limits that hold across gateways and shards, and tenants' shares."""

import collections
import datetime

import openai
import pytest

import fabric
from fabric.bus import usage
from fabric.bus.schema.accounting import SPENDING, SPENDING_SLOT
from fabric.bus.usage import Spending
from fabric.config import Limits
from fabric.core.budgets import _allowances
from fabric.core.operator import Operator
from fabric.jobs import JobOptions, Request
from fabric.protocol.routes import CHAT
from tests.support import until
from tests.teams.users import HELLO, ask_json, chat, client, refusal, run, serve, status_of


def raw(api, model="m", **more):
    return api.chat.completions.with_raw_response.create(model=model, messages=HELLO, max_tokens=10, **more)


@pytest.mark.parametrize("period", ["minute", "day", "month"])
def test_two_keys_on_two_gateways_share_their_tenants_budget(rig, period):
    serve(rig, "m"), serve(rig, "far", "--shard", 1)
    run(rig, "tenants", "set", "team", f"--tokens-per-{period}", 100)
    keys = [run(rig, "keys", "create", name, "--tenant", "team") for name in ("ann", "bob")]
    outsider, gateways = run(rig, "keys", "create", "eve"), [rig.gateway(), rig.gateway()]
    ann, bob = (client(rig, gateway, key) for gateway, key in zip(gateways, keys, strict=True))

    each, spent = chat(client(rig, gateways[0], outsider), tokens=10).usage.total_tokens, 0
    for turn in range(-(-100 // each)):
        reply = raw(bob, "far", stream=True) if turn % 2 else raw(ann)
        list(reply.parse())
        assert reply.headers["x-ratelimit-limit-tokens"] == "100"
        assert reply.headers["x-ratelimit-remaining-tokens"] == str(100 - spent)
        spent += each
        until(lambda: not any(model.running for model in rig.fleet().models))

    for api in (ann, bob):
        with pytest.raises(
            openai.RateLimitError, match=f"tenant has used its 100 tokens per {period}"
        ) as refused:
            chat(api)
        headers = refused.value.response.headers
        assert refused.value.code == ("rate_limit_exceeded" if period == "minute" else "insufficient_quota")
        assert headers["x-ratelimit-remaining-tokens"] == "0"
        assert 0 < int(headers["Retry-After"]) <= {"minute": 60, "day": 86_400, "month": 31 * 86_400}[period]
    assert status_of(client(rig, gateways[1], outsider)) == 200
    with fabric.Client(rig.url) as sdk, pytest.raises(fabric.QueueFull, match="tokens per"):
        sdk.generate("hi", model="m", tenant="team")
    run(rig, "tenants", "set", "team", "--unset", f"tokens-per-{period}")
    until(lambda: status_of(ann) == 200)


def test_a_keys_budget_counts_what_it_used_before_and_spares_its_tenants_other_keys(rig):
    serve(rig, "m")
    keys = [run(rig, "keys", "create", name, "--tenant", "team") for name in ("ann", "bob")]
    gateway = rig.gateway()
    ann, bob = (client(rig, gateway, key) for key in keys)
    assert "x-ratelimit-limit-tokens" not in raw(ann).headers
    run(rig, "keys", "update", "ann", "--tokens-per-month", 10)
    rotated = client(rig, gateway, run(rig, "keys", "rotate", "ann"))
    assert (status_of(rotated), status_of(bob)) == (429, 200)


def test_a_spent_budget_still_gives_the_answer_that_spent_it(rig):
    serve(rig, "m")
    key = run(rig, "keys", "create", "ann", "--tokens-per-day", 1)
    api = client(rig, rig.gateway(), key)
    first, again = (chat(api, extra_headers={"Idempotency-Key": "once"}) for _ in range(2))
    assert first == again and status_of(api, extra_headers={"Idempotency-Key": "another"}) == 429


def test_a_tenants_other_limits_bind_all_its_keys(rig):
    engine = serve(rig, "m")
    serve(rig, "other")
    limits = "--rpm", 5, "--max-jobs", 2, "--max-bytes", 100_000, "--model", "m", "--max-priority", 1
    run(rig, "tenants", "set", "team", *limits)
    keys = [run(rig, "keys", "create", name, "--tenant", "team", "--rpm", 50) for name in ("ann", "bob")]
    gateway = rig.gateway()
    ann, bob = (client(rig, gateway, key) for key in keys)
    assert status_of(ann, "other") == status_of(bob, extra_headers={"X-Fabric-Priority": "2"}) == 403
    assert status_of(ann, extra_body={"padding": "x" * 100_000}) == 413

    engine.inject("hold", after=1, times=2)
    replies = [raw(api, stream=True) for api in (ann, bob)]
    assert [reply.headers["x-ratelimit-remaining-requests"] for reply in replies] == ["3", "2"]
    with pytest.raises(openai.RateLimitError, match="2 jobs at once"):
        chat(ann)
    engine.release()
    assert all(list(reply.parse()) for reply in replies)
    until(lambda: not any(model.running for model in rig.fleet().models))
    assert status_of(bob) == 200
    with pytest.raises(openai.RateLimitError, match="tenant's limit is 5 requests"):
        chat(ann)


def test_bad_limits_get_one_line_and_change_nothing(rig):
    run(rig, "tenants", "set", "team", "--max-jobs", 3)
    run(rig, "keys", "create", "ann")
    before = ask_json(rig, "tenants", "list"), ask_json(rig, "keys", "list"), run(rig, "audit")
    for arguments in (
        "tenants set team --tokens-per-day -1",
        "tenants set team --tokens-per-minute 0",
        "tenants set team --weight 0",
        "tenants set team --unset colour",
        "tenants set team --max-jobs 1 --unset max-jobs",
        "tenants remove nobody",
        "keys update ann --tokens-per-month -5",
        "keys update ann --expires 2026-02-30",
        "keys update ann --expires 2001-01-01",
        "keys update ann --unset tenant",
        "keys update ann --default nonsense=1",
        "keys update nobody --max-jobs 1",
        "keys rotate ann --overlap -1",
        "keys rotate nobody",
        "keys create bob --expires never",
    ):
        refusal(rig, *arguments.split())
    assert (ask_json(rig, "tenants", "list"), ask_json(rig, "keys", "list"), run(rig, "audit")) == before


@pytest.mark.parametrize(
    ("slots", "remaining", "reset"),
    [
        ([0, 0, 0, 0, 0, 0], 100, 0),
        ([10, 0, 0, 0, 20, 0], 70, 17),
        ([500, 0, 0, 0, 0, 0], 0, 57),
        ([60, 30, 0, 30, 0, 50], 0, 27),
    ],
)
def test_a_minutes_tokens_come_back_as_their_slots_pass(slots, remaining, reset):
    [minute] = _allowances("key", Limits(tokens_per_minute=100), [Spending(1003, 0, 0, slots)])
    assert (minute.remaining, minute.reset) == (remaining, reset)


def test_a_day_and_a_month_end_at_midnight_utc():
    now = datetime.datetime(2028, 2, 28, 23, tzinfo=datetime.UTC).timestamp()
    limits = Limits(tokens_per_day=10, tokens_per_month=100)
    found = _allowances("key", limits, [Spending(now, 40, 4, []), Spending(now, 2, 2, [])])
    assert [(each.remaining, each.reset) for each in found] == [(4, 3600), (58, 25 * 3600)]


async def test_what_was_spent_ages_by_rediss_clock(stage):
    [(now, *_)] = await usage.spending(stage.shard, ["key:a"])
    slot, first = int(now) // SPENDING_SLOT, usage.day_of(usage.date_of(int(now) // usage.DAY).replace(day=1))
    key, call = stage.shard.key("spending", str(first)), stage.shard.pool.call
    for name, slots_ago in (("key:a", 2), ("key:b", usage.DAY // SPENDING_SLOT)):
        await call("HSET", key, name, SPENDING.pack(900, 21, slot - slots_ago, 1, 2, 3, 4, 5, 6))
    await call("EXPIRE", key, 60)
    recent, yesterday = await usage.spending(stage.shard, ["key:a", "key:b"])
    passed = int(recent.now) // SPENDING_SLOT - slot + 2
    assert recent.minute == ([0] * passed + [1, 2, 3, 4, 5, 6])[:6]
    assert yesterday[1:] == (900, 0, [0] * 6)


@pytest.mark.parametrize("capacity", [1, 14])
@pytest.mark.filterwarnings("ignore:No worker")
async def test_busy_slots_are_shared_by_weight(stage, capacity):
    weights = {"large": 4, "middle": 2, "small": 1}
    for name, weight in weights.items():
        await Operator(stage.session, "test").update("tenants", name, {"weight": weight})
    await stage.session.models()
    tenants = {
        await stage.session.submit(Request(CHAT, b"{}", "m"), JobOptions(tenant=name)): name
        for name in weights
        for _ in range(100)
    }
    first = (await (await stage.worker(capacity=capacity)).work_through())[:140]
    served = collections.Counter(tenants[job] for job in first)
    assert all(abs(served[name] - 20 * weight) <= 4 for name, weight in weights.items()), served
