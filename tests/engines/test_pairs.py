"""Prefill and decode on two engines that refuse a wrong handshake."""

import contextlib

import pytest

import fabric
from fabric.errors import InvalidRequest
from fabric.protocol import routes
from fabric.testing import read
from fabric.worker.engine.call import Leg
from tests.engines.scripted import ASKS_USAGE, attempt, chat, document
from tests.support import free_port, until
from tests.support.rig import Rig


def peer_of(engine):
    """What FastDeploy has to be told about itself."""
    if engine.settings.kind != "fastdeploy":
        return {}
    ranks = range(engine.settings.tp_size)
    return {
        "connector_port": str(engine.settings.link_port),
        "device_ids": ",".join(map(str, ranks)),
        "rdma_ports": ",".join(str(7671 + rank) for rank in ranks),
    }


def start(rig, kind, role, *flags, **settings):
    engine = rig.engine(kind=kind, role=role, name=role, link_port=free_port(), **settings)
    peer = [f"--peer={key}={value}" for key, value in peer_of(engine).items()]
    engine.worker = rig.worker(engine, "--name", role, "--role", role, "--capacity", 1, *peer, *flags)
    return engine


class Pair:
    """Each half has one slot, so a slot that is not given back stops the next job."""

    def __init__(self, rig, client, kind):
        self.client, self.kind = client, kind
        flags = "--health-interval", 0, "--max-failures", 1000
        self.prefill = start(rig, kind, "prefill", *flags)
        self.decode = start(rig, kind, "decode", *flags)

    def wait_until_idle(self):
        until(lambda: not any(worker.running for worker in self.client.workers()))
        until(lambda: self.prefill.stats().running == self.decode.stats().running == 0)


KINDS = ["vllm", "sglang", "fastdeploy"]


@pytest.fixture(scope="module", params=KINDS)
def shared(request, tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("pair"))
    with contextlib.ExitStack() as stack:
        stack.callback(rig.close, check_leaks=True)
        yield Pair(rig, stack.enter_context(fabric.Client(rig.url)), request.param)


@pytest.fixture
def pair(shared):
    shared.prefill.start()
    shared.decode.start()
    yield shared
    shared.wait_until_idle()


def test_any_request_is_prefilled_on_one_engine_and_answered_by_the_other(pair):
    limits = [({}, 16), ({"max_tokens": 5}, 5), ({"max_completion_tokens": 7, "min_tokens": 7}, 7)]
    for limit, tokens in limits:
        whole, stream = pair.client.generate("hi", **limit), pair.client.stream("hi", **limit).result()
        completion = pair.client.request(routes.COMPLETIONS, {"prompt": "hi", **limit}, model="m")
        for text in (whole.text, stream.text, completion["choices"][0]["text"]):
            assert read(text)[:2] == (tokens, ("decode",))
        assert (whole.attempts, stream.attempts, stream.worker, stream.usage.output_tokens) == (
            1,
            1,
            "decode",
            tokens,
        )
    assert (pair.decode.stats().transfers, pair.prefill.stats().tokens) == (9, 9)


def test_the_prefill_slot_is_free_while_decode_goes_on(pair):
    pair.decode.inject("hold", after=3)
    job = pair.client.submit("hi")
    until(lambda: pair.decode.stats().held)
    until(lambda: {w.name: w.running for w in pair.client.workers()} == {"prefill": 0, "decode": 1})
    job.cancel()


@pytest.mark.parametrize("leg", ["prefill", "decode"])
def test_a_leg_that_fails_frees_both_and_the_job_is_retried(pair, leg):
    getattr(pair, leg).inject("status", status=503)
    result = pair.client.stream("hi").result()
    assert (read(result.text).tokens, result.attempts) == (16, 2)


@pytest.mark.parametrize("leg", ["prefill", "decode"])
def test_a_leg_that_refuses_the_request_frees_both_and_is_not_retried(pair, leg):
    getattr(pair, leg).inject("status", status=400)
    with pytest.raises(fabric.EngineError) as error:
        pair.client.generate("hi")
    assert error.value.status == 400
    assert getattr(pair, leg).stats().requests == 1


def test_cancelling_in_prefill_frees_both(pair):
    hang(pair.prefill)
    job = pair.client.submit("hi")
    until(lambda: pair.prefill.stats().held)
    job.cancel()
    pair.wait_until_idle()
    assert pair.prefill.stats().aborted == 1


def test_a_broken_answer_goes_on_through_a_new_handshake(pair):
    pair.decode.inject("cut", after=4)
    result = pair.client.stream("hi", max_tokens=12, temperature=0).result()
    assert (read(result.text).tokens, result.usage.output_tokens, result.attempts) == (12, 12, 2)
    replayed = 4 if pair.kind == "fastdeploy" else 0
    assert (pair.decode.stats().transfers, pair.decode.stats().tokens) == (2, 12 + replayed)


def hang(engine):
    """Its next request gets no reply, and never comes to the transfer."""
    engine.reply("never sent")
    engine.inject("hold")


@pytest.mark.parametrize("kind", KINDS)
def test_a_prefill_leg_that_hangs_is_given_up(rig, client, kind):
    """Only the prefill worker is impatient, so it is not the timeout of the decode leg that helps."""
    prefill = start(rig, kind, "prefill", "--first-token-timeout", 1)
    decode = start(rig, kind, "decode")
    for ask in (client.generate, lambda *args, **options: client.stream(*args, **options).result()):
        hang(prefill)
        result = ask("hi", max_attempts=10)
        assert (read(result.text).tokens, result.attempts > 1) == (16, True)
        until(lambda: prefill.stats().running == decode.stats().running == 0)


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_a_decode_leg_that_hangs_is_given_up(rig, client, kind):
    prefill = start(rig, kind, "prefill")
    hang(decode := start(rig, kind, "decode", "--first-token-timeout", 1))
    result = client.stream("hi", max_attempts=10).result()
    assert (read(result.text).tokens, result.attempts > 1) == (16, True)
    until(lambda: prefill.stats().running == decode.stats().running == 0)


def test_a_mixed_worker_takes_the_job_when_the_pair_is_busy_or_broken(rig, client):
    prefill, decode = start(rig, "sglang", "prefill"), start(rig, "sglang", "decode")
    start(rig, "sglang", "mixed")
    decode.inject("hold", after=2)
    first = client.submit("hi")
    until(lambda: decode.stats().held)
    assert client.generate("hi").worker == "mixed"
    decode.release()
    assert first.result().worker == "decode"

    hang(prefill)
    job = client.submit("hi")
    until(lambda: prefill.stats().held and decode.stats().running)
    prefill.worker.kill()
    assert read(job.result().text)[:2] == (16, ("mixed",))
    until(lambda: decode.stats().running == 0)


def test_fastdeploy_pairs_unequal_sizes_only_where_it_can(rig, client):
    prefill, unfit = (
        start(rig, "fastdeploy", "prefill", tp_size=2),
        start(rig, "fastdeploy", "decode", tp_size=4),
    )
    job = client.submit("hi")
    assert job.status().state == "queued"
    start(rig, "fastdeploy", "decode", tp_size=1)
    assert (job.result().attempts, unfit.stats().requests) == (1, 0)
    assert prefill.requests()[0].json["disaggregate_info"]["transfer_protocol"] == "rdma"


FAR = {"host": "10.0.0.1"}
FD = FAR | {"connector_port": "9000", "device_ids": "0"}


@pytest.mark.parametrize(
    ("prefill", "decode", "paired"),
    [
        (("vllm", {}), ("vllm", {}), True),
        (("vllm", {}), ("sglang", {}), False),
        (("vllm", {"group": "x"}), ("vllm", {"group": "x"}), True),
        (("vllm", {"group": "x"}), ("vllm", {}), False),
        (("sglang", FAR, {"page_size": 64}), ("sglang", {}, {"page_size": 64}), True),
        (("sglang", FAR, {"page_size": 64}), ("sglang", {}, {"page_size": 1}), False),
        (("sglang", FAR, {"disaggregation_transfer_backend": "nixl"}), ("sglang", {}), False),
        (("sglang", FAR), ("sglang", {}), True),
        (("sglang", {}), ("sglang", {}), False),
        (("fastdeploy", FD), ("fastdeploy", FD), True),
        (("fastdeploy", FD), ("fastdeploy", FD | {"host": "10.0.0.2"}), False),
        (
            ("fastdeploy", FD | {"rdma_ports": "1"}),
            ("fastdeploy", FD | {"host": "b", "rdma_ports": "1"}),
            True,
        ),
        (("fastdeploy", FD | {"host": "::1"}), ("fastdeploy", FD | {"host": "::1"}), False),
    ],
)
async def test_who_may_be_paired_across_two_machines(server, connect, monkeypatch, prefill, decode, paired):
    async def tags(role, kind, peer, server_info=()):
        monkeypatch.setattr("socket.gethostname", lambda: role)
        server.pages["/server_info"] = document(dict(server_info))
        return set((await (await connect(kind)).pairing(role, peer)).pairs_with)

    assert bool(await tags("prefill", *prefill) & await tags("decode", *decode)) == paired


@pytest.mark.parametrize(
    ("kind", "peer", "message"),
    [
        ("ollama", {}, "needs vLLM, SGLang or FastDeploy"),
        ("sglang", {}, "--disaggregation-mode is decode"),
        ("vllm", {"hots": "a"}, "Unknown --peer key hots"),
        ("fastdeploy", {}, "--peer connector_port=... --peer device_ids=..."),
        ("fastdeploy", FD | {"connector_port": "99999"}, "connector_port"),
        ("fastdeploy", FD | {"transfer_protocol": "rdma"}, "rdma_ports"),
    ],
)
async def test_a_role_that_cannot_work_says_why(server, connect, kind, peer, message):
    server.pages["/server_info"] = document({"disaggregation_mode": "decode"})
    with pytest.raises(InvalidRequest, match=message):
        await (await connect(kind)).pairing("prefill", peer)


async def test_vllms_legs_as_its_own_proxy_sends_them(server, engine):
    body = chat(max_completion_tokens=9, min_tokens=3, min_completion_tokens=3, stream_options={}, zeta=1)
    blocks = {"remote_block_ids": [[1, 2]], "unheard_of": None}
    server.replies.append(document({"choices": [{"finish_reason": "length"}], "kv_transfer_params": blocks}))
    handoff = (await attempt(engine, body, leg=Leg("prefill", "one", {}, {}))).data
    await attempt(engine, body, leg=Leg("decode", "one", {}, {}, handoff), headers={"x-request-id": "theirs"})
    await attempt(engine, body, leg=Leg("decode", "two", {}, {}))

    prefill, decode, without_blocks = server.requests
    remote = dict.fromkeys(f"remote_{name}" for name in ("engine_id", "block_ids", "host", "port"))
    params = {"do_remote_decode": True, "do_remote_prefill": False, **remote}
    assert prefill.json == chat(
        stream=False, max_tokens=1, max_completion_tokens=1, zeta=1, kv_transfer_params=params
    )
    body |= ASKS_USAGE
    assert (decode.json, without_blocks.json) == (body | {"kv_transfer_params": blocks}, body)
    assert (
        prefill.headers["x-request-id"]
        == decode.headers["x-request-id"]
        != without_blocks.headers["x-request-id"]
    )


async def test_sglangs_legs_are_identical_and_each_attempt_has_its_own_room(server, connect):
    engine, peer = await connect("sglang"), {"host": "fd00::1", "bootstrap_port": 8998}
    for role, token in (("prefill", "one"), ("decode", "one"), ("decode", "two")):
        await attempt(engine, leg=Leg(role, token, peer, {}))
    prefill, decode, later = (request.json for request in server.requests)
    assert prefill == decode
    assert prefill.pop("bootstrap_room") != later["bootstrap_room"]
    assert prefill == chat(bootstrap_host="[fd00::1]", bootstrap_port=8998, **ASKS_USAGE)
