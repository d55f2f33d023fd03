"""Prefill and decode workers, paired for each job."""

import json

import pytest

import fabric
from fabric.bus.schema.messages import REFUSED
from fabric.testing import read
from tests.support import until

PREFILL = {"role": "prefill", "pairs_with": ("x",)}
DECODE = {"role": "decode", "pairs_with": ("x",)}


async def test_both_slots_are_taken_together_and_prefills_is_given_back_first(stage):
    decode = await stage.worker("d", capacity=2, prefill_first=True, **DECODE)
    first, second = await stage.submit(), await stage.submit()
    assert not await decode.jobs()

    prefill = await stage.worker("p", **PREFILL)
    assert [list(await worker.jobs()) for worker in (prefill, decode)] == [[first], [first]]
    assert (await decode.start(first))[1] is None
    await prefill.write(first, b"blocks", kind="done")
    assert (await decode.start(first))[1].handoff == b"blocks"
    assert list(await prefill.jobs()) == [second]


async def test_the_prefill_worker_with_least_prompt_in_flight_is_chosen(stage):
    await stage.worker("d", capacity=9, **DECODE)
    prefills = [await stage.worker(name, capacity=9, **PREFILL) for name in "pq"]
    await stage.submit("long " * 1000)
    for _ in range(3):
        await stage.submit("short")
    assert sorted([len(await prefill.jobs()) for prefill in prefills]) == [1, 3]


async def test_a_mixed_worker_takes_the_job_only_when_no_pair_is_free(stage):
    await stage.worker("mixed", pace=0.001)
    await stage.worker("d", capacity=5, pace=1, **DECODE)
    await stage.worker("p", **PREFILL)
    await stage.worker("incompatible", role="prefill", pairs_with=("y",))
    assert [await stage.where(await stage.submit()) for _ in range(3)] == ["d", "mixed", "queued"]


@pytest.mark.parametrize("failing", [0, 1])
async def test_either_legs_failure_frees_both_and_fences_the_other(stage, failing):
    legs = [await stage.worker("p", **PREFILL), await stage.worker("d", **DECODE)]
    job = await stage.submit()
    attempt = (await legs[0].jobs())[job]
    legs[failing].heartbeat.state = "unhealthy"
    await legs[failing].end(job, "failed")
    assert [await leg.jobs() for leg in legs] == [{}, {}]
    assert await legs[1 - failing].flush(job, attempt, 0, b"late") == REFUSED
    assert await stage.where(job) == "queued"


@pytest.mark.parametrize("failing", [0, 1])
async def test_the_only_pair_gets_a_retry_as_soon_as_its_backoff_is_over(stage, failing):
    legs = [await stage.worker("p", **PREFILL), await stage.worker("d", **DECODE)]
    await stage.worker("partnerless", role="decode", pairs_with=("y",))
    job = await stage.submit()
    await legs[failing].end(job, "failed")
    await stage.end_backoff(job)
    assert job in await legs[1].jobs()


@pytest.mark.parametrize("half", [PREFILL, DECODE])
async def test_a_job_says_that_half_a_pair_is_not_enough(stage, half):
    await stage.worker(**half)
    assert "compatible partner" in (await stage.session.status(await stage.submit())).waiting_for


def pair(rig, kind, role, **settings):
    engine = rig.engine(kind=kind, role=role, name=role, **settings)
    peer = []
    if kind == "fastdeploy":
        ranks = range(engine.settings.tp_size)
        peer = [f"connector_port={engine.settings.link_port}", f"device_ids={','.join(map(str, ranks))}"]
        peer += [f"rdma_ports={','.join(str(7671 + rank) for rank in ranks)}"]
    engine.worker = rig.worker(engine, "--role", role, *(word for text in peer for word in ("--peer", text)))
    return engine


@pytest.mark.parametrize("kind", ["vllm", "sglang", "fastdeploy"])
def test_engines_are_paired_and_a_failure_of_either_leg_is_retried(rig, kind):
    prefill, decode = pair(rig, kind, "prefill"), pair(rig, kind, "decode")
    with fabric.Client(rig.url) as client:
        assert read(client.generate("hi", max_tokens=9).text).engines == ("decode",)
        assert read(client.submit("hi", max_completion_tokens=7, min_tokens=2).result().text).tokens == 7
        assert decode.stats().transfers == 2

        for leg, fault in ((prefill, "cut"), (prefill, "status"), (decode, "status")):
            leg.inject(fault, status=500)
            # Decode may have begun when prefill is cut, and FastDeploy can then only replay.
            result = client.submit("hi", max_tokens=9, temperature=0).result()
            assert (read(result.text).tokens, result.attempts) == (9, 2)
        until(lambda: not any(worker.running for worker in client.workers()))
    until(lambda: prefill.stats().running == decode.stats().running == 0)
    roles = [worker["role"] for worker in json.loads(rig.cli("status", "--json").stdout)["workers"]]
    assert sorted(roles) == ["decode", "prefill"]


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_a_pair_continues_an_answer_that_was_cut(rig, kind):
    pair(rig, kind, "prefill")
    pair(rig, kind, "decode").inject("cut", after=4)
    with fabric.Client(rig.url) as client:
        result = client.submit("hi", max_tokens=12).result()
    assert (read(result.text).tokens, result.usage.output_tokens, result.attempts) == (12, 12, 2)


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_a_prefill_leg_that_hangs_is_given_up(rig, kind):
    prefill = rig.engine(kind=kind, role="prefill")
    rig.worker(prefill, "--role", "prefill", "--first-token-timeout", 2)
    pair(rig, kind, "decode")
    prefill.inject("hold")
    with fabric.Client(rig.url) as client:
        assert read(client.submit("hi", max_tokens=5).result().text).tokens == 5
    until(lambda: prefill.stats().running == 0)


def test_engines_of_different_kinds_are_never_paired(rig):
    engines = [pair(rig, "vllm", "prefill"), pair(rig, "sglang", "decode")]
    with fabric.Client(rig.url) as client, pytest.raises(fabric.JobTimeout):
        client.generate("hi", queue_timeout=0.3)
    assert [engine.stats().requests for engine in engines] == [0, 0]
