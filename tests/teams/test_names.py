"""Model names: canaries, fallback and overflow, through the official clients."""

import collections
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

import fabric
from fabric.config import FleetConfig, ModelName
from fabric.testing import read
from tests.gateway.web import Web
from tests.support import until
from tests.teams.users import HELLO, Load, ask_json, chat, client, refusal, run, serve, status_of


def test_a_canary_and_its_roll_back_fail_no_request(rig):
    serve(rig, "old", pace=0), serve(rig, "new", pace=0)
    run(rig, "models", "set", "chat", "--to", "old")
    api = client(rig, rig.gateway())

    def model_of_a_stream():
        [model] = {chunk.model for chunk in chat(api, "chat", stream=True)}
        return model

    with Load(model_of_a_stream) as load:
        assert load.sample(20) == {"old": 20}
        run(rig, "models", "set", "chat", "--to", "old=90", "--to", "new=10")
        until(lambda: "new" in load.results)
        assert 4 <= load.sample(300)["new"] <= 65  # outside that once in 10**9
        run(rig, "models", "set", "chat", "--to", "old")
        until(lambda: load.sample(150) == {"old": 150})
    assert [model.id for model in api.models.list()] == ["chat", "new", "old"]


def test_a_session_stays_on_its_side_and_a_growing_canary_takes_none_back():
    def sides(canary):
        config = FleetConfig(models={"chat": ModelName(to={"old": 100 - canary, "new": canary})})
        return [config.choose("chat", f"user {number}")[0][0] for number in range(2000)]

    small, large = sides(10), sides(50)
    assert small == sides(10) and set(sides(0)) == {"old"}
    assert 160 < small.count("new") < 240 and 930 < large.count("new") < 1070
    assert ("new", "old") not in set(zip(small, large, strict=True))


def test_the_sdk_and_every_api_take_a_name_and_say_whose_answer_it_is(rig):
    engines = {model: serve(rig, model) for model in ("a", "b/é")}
    run(rig, "models", "set", "inner", "--to", "a", "--to", "b/é")
    run(rig, "models", "set", "chat", "--to", "inner")
    gateway, sdk = rig.gateway(), rig.own(fabric.Client(rig.url))
    for session in "1234":
        assert len({sdk.generate("hi", model="chat", session=session).model for _ in range(4)}) == 1
    assert {result.model for result in sdk.map(["hi"] * 40, model="chat")} == {"a", "b/é"}
    once = {sdk.submit("hi", model="chat", idempotency_key="once").id for _ in range(20)}
    assert len(once) == 1

    claude = rig.own(anthropic.Anthropic(base_url=gateway.url, api_key="-"))
    reply = claude.messages.with_raw_response.create(model="chat", messages=HELLO, max_tokens=4)
    assert (reply.parse().model, reply.headers["X-Fabric-Model"]) in [("a", "a"), ("b/é", "b/%C3%A9")]
    api = client(rig, gateway)
    for _ in range(8):  # only the engine that stored a response can go on from it
        first = api.responses.create(model="chat", input="hi", max_output_tokens=4)
        assert (
            api.responses.create(model="chat", input="more", previous_response_id=first.id).model
            == first.model
        )
    assert Web(rig, gateway.port).post({"model": "chat", "prompt": "hi"}, path="/tokenize").status == 200
    assert all(sent.json["model"] == model for model, engine in engines.items() for sent in engine.requests())


def test_jobs_fall_back_when_the_last_worker_dies_but_a_begun_answer_does_not(rig):
    main, _ = serve(rig, "main", "--capacity", 1), serve(rig, "spare", name="s")
    run(rig, "models", "set", "main", "--to", "main", "--fallback", "spare")
    api, sdk = client(rig, rig.gateway()), rig.own(fabric.Client(rig.url))
    main.inject("hold", after=2)
    begun = chat(api, "main", 8, stream=True, temperature=1)
    chunks = [next(begun), next(begun)]
    queued = [sdk.submit("hi", model="main") for _ in range(3)]
    assert {job.status().model for job in queued} == {"main"}

    main.worker.kill()
    assert [job.result().model for job in queued] == ["spare"] * 3
    assert chat(api, "main").model == "spare"
    status = queued[0].status()
    assert (status.name, status.model, status.fell_back) == ("main", "spare", "main had no worker in service")

    rig.worker(main)
    chunks += begun
    reading = read("".join(chunk.choices[0].delta.content or "" for chunk in chunks))
    assert ({chunk.model for chunk in chunks}, reading.tokens, reading.engines) == ({"main"}, 8, ("a",))
    assert chat(api, "main").model == "main"


@pytest.mark.parametrize("status", [500, 401, 429])
def test_a_job_falls_back_when_every_attempt_fails_but_not_for_its_own_mistake(rig, status):
    first, second, third = (serve(rig, model) for model in "abc")
    run(rig, "models", "set", "chat", "--to", "a", "--fallback", "b", "--fallback", "c")
    api = client(rig, rig.gateway())
    first.inject("status", status=400)
    assert status_of(api, "chat") == 400

    for engine in (first, second):
        engine.inject("status", status=status, times=None)
    reply = api.chat.completions.with_raw_response.create(
        model="chat", messages=HELLO, stream=True, extra_headers={"X-Fabric-Max-Attempts": "2"}
    )
    assert {chunk.model for chunk in reply.parse()} == {reply.headers["X-Fabric-Model"]} == {"c"}
    job = ask_json(rig, "jobs", "show", reply.headers["X-Request-Id"])
    tries = 1 if status == 401 else 2
    assert [attempt["model"] for attempt in job["setbacks"]] == ["a"] * tries + ["b"] * tries

    first.clear()
    third.inject("status", status=400, times=None)
    until(lambda: status_of(api, "chat") == 200)  # an ejected model gets its trial job


@pytest.mark.parametrize("stream", [True, False])
def test_a_job_that_an_unresponsive_engine_has_not_begun_falls_back(rig, stream):
    main, _ = serve(rig, "main", "--health-interval", 0.1), serve(rig, "spare")
    run(rig, "models", "set", "chat", "--to", "main", "--fallback", "spare")
    main.inject("hold")
    sdk = rig.own(fabric.Client(rig.url))
    with ThreadPoolExecutor() as thread:
        answer = thread.submit(
            lambda: sdk.submit("hi", model="chat").result() if stream else sdk.generate("hi", model="chat")
        )
        until(lambda: main.stats().held)
        main.configure(healthy=False)
        assert answer.result().model == "spare"


def test_a_job_overflows_to_a_free_slot_after_its_wait(rig):
    main, spare = serve(rig, "main", "--capacity", 1), serve(rig, "spare", "--capacity", 1)
    run(rig, "models", "set", "chat", "--to", "main", "--fallback", "spare", "--overflow-after", 0.3)
    api, sdk = client(rig, rig.gateway()), rig.own(fabric.Client(rig.url))
    main.inject("hold", after=1)
    held = chat(api, "chat", stream=True)
    reply = chat(api, "chat")
    job = ask_json(rig, "jobs", "show", reply._request_id)
    assert (reply.model, job["fell_back"]) == ("spare", "main had no free slot in time")
    assert job["started"] - job["submitted"] >= 0.299

    spare.inject("hold", after=1)
    overflowed = sdk.submit("hi", model="chat")
    until(lambda: spare.stats().held)
    waiting = sdk.submit("hi", model="chat")
    until(lambda: time.time() > waiting.status().submitted + 0.6)
    main.release()  # the second job has not joined the spare's queue, so it takes this slot
    assert (waiting.result().model, {chunk.model for chunk in held}) == ("main", {"main"})
    spare.release()
    assert overflowed.result().model == "spare"


def test_a_fallback_in_another_shard_takes_new_jobs(rig):
    main, _ = serve(rig, "main"), serve(rig, "spare", "--shard", 1)
    run(rig, "models", "set", "chat", "--to", "main", "--fallback", "spare")
    main.worker.terminate()
    until(lambda: len(rig.fleet().workers) == 1)
    assert chat(client(rig, rig.gateway()), "chat").model == "spare"


def test_a_key_needs_a_right_only_to_the_name(rig):
    serve(rig, "secret")
    run(rig, "models", "set", "chat", "--to", "secret")
    api = client(rig, rig.gateway(), run(rig, "keys", "create", "ann", "--model", "chat"))
    until(lambda: status_of(api, "secret") == 403)
    assert (chat(api, "chat").model, [model.id for model in api.models.list()]) == ("secret", ["chat"])


def test_a_hosted_api_is_a_fallback_that_a_key_can_be_kept_off(rig):
    own = serve(rig, "own", "--capability", "on-premises")
    hosted = rig.engine(kind="openai", models=["gpt"], api_key="sk-hosted")
    for path, status in (("/health", 403), ("/health", 404)):
        hosted.reply("no", status=status, route=path, times=1 if status == 403 else None)
    rig.worker(f"{hosted.url}/v1", "--header", "Authorization: Bearer sk-hosted", "--capacity", 4)
    run(rig, "models", "set", "chat", "--to", "own", "--fallback", "gpt")
    keys = (
        run(rig, "keys", "create", "open"),
        run(rig, "keys", "create", "legal", "--requires", "on-premises"),
    )
    gateway = rig.gateway()
    anyone, legal = (client(rig, gateway, key) for key in keys)
    assert chat(legal, "chat").model == "own"

    own.worker.kill()
    hosted.inject("status", status=429, retry_after=1)
    assert chat(anyone, "chat").model == "gpt"
    hosted.inject("status", status=429, times=3)
    with pytest.raises(openai.RateLimitError):
        chat(anyone, "chat")

    sent = len(hosted.requests())
    for model in ("chat", "gpt"):
        headers = {"X-Fabric-Queue-Timeout": "0.6", "X-Fabric-Requires": ""}
        assert status_of(legal, model, extra_headers=headers) == 504
    assert len(hosted.requests()) == sent
    assert {request.headers["authorization"] for request in hosted.requests()} == {"Bearer sk-hosted"}


def test_a_bad_name_gets_one_line_and_changes_nothing(rig):
    engine = serve(rig, "m")
    run(rig, "models", "set", "a", "--to", "m")
    run(rig, "models", "set", "b", "--to", "a")
    before = run(rig, "export"), run(rig, "audit")
    for arguments, cause in {
        "set a --to nothing": "no worker has served",
        "set a --to m --fallback nothing": "no worker has served",
        "set a --to a": "no worker has served",
        "set a --to b": "circle",
        "set a --to m --fallback b": "circle",
        "set a --to m=0": "weight above 0",
        "set a --to m=-1": ">= 0",
        "set a --to m=nan": "Bad setting",
        "set a --to m=many": "MODEL=WEIGHT",
        "set a --to m --to m": "twice",
        "set a --to m --overflow-after 1": "no fallback",
        "set \x1b[2J --to m": "printable",
        "remove a": "'b' points at 'a'",
        "remove m": "serves 'm'",
        "remove nothing": "no model name",
        "price m --input -1": ">= 0",
        "price m": "either",
    }.items():
        assert cause in refusal(rig, "models", *arguments.split()), arguments
    assert (run(rig, "export"), run(rig, "audit")) == before

    engine.worker.terminate()
    until(lambda: not rig.fleet().workers)
    assert "'a' points at 'm'" in refusal(rig, "models", "remove", "m")
    for name in "bam":
        run(rig, "models", "remove", name)
    assert ask_json(rig, "models", "list") == []


def test_weights_split_jobs_with_no_session():
    config = FleetConfig(models={"chat": ModelName(to={"a": 3, "b": 1, "off": 0}, fallback=("b", "c"))})
    assert config.behind("chat") == ["a", "b", "c"]
    orders = collections.Counter(tuple(config.choose("chat", None)[0]) for _ in range(4000))
    assert orders.keys() == {("a", "b", "c"), ("b", "c")} and 800 < orders["b", "c"] < 1200
