"""Whether an engine continues: by the setting, or by asking it to finish half a word."""

import asyncio

import pytest

from fabric.protocol import routes
from tests import captures
from tests.engines.scripted import CLOSE, answer_in, attempt, document, reply, says

PREFIX = "The quick brown fox jumps over the hippopot"
HALF = says("One", " two", finish=None)
CONTINUES = reply(says("am", "us"))


@pytest.fixture(autouse=True)
def _scripted_probes(server):
    server.answers_probes = False


def known(engine):
    return tuple(engine.continuation("m")[route] for route in (routes.CHAT, routes.COMPLETIONS))


@pytest.mark.parametrize(
    ("kind", "mode", "chat_and_completions"),
    [
        ("vllm", "auto", ("unknown", "yes")),
        ("sglang", "auto", ("unknown", "yes")),
        ("llamacpp", "auto", ("unknown", "yes")),
        ("fastdeploy", "auto", ("unknown", "yes")),
        ("ollama", "auto", ("unknown", "no")),
        ("someone", "auto", ("unknown", "unknown")),
        ("someone", "on", ("yes", "yes")),
        ("vllm", "off", ("no", "no")),
    ],
)
async def test_only_what_kind_and_setting_leave_open_is_probed(
    server, connect, kind, mode, chat_and_completions
):
    engine = await connect(kind, continuation=mode)
    assert known(engine) == chat_and_completions
    server.replies += [CONTINUES] * 10
    await engine.probe("m")
    probed = [
        route in {request.route for request in server.requests} for route in (routes.CHAT, routes.COMPLETIONS)
    ]
    assert probed == [found == "unknown" for found in chat_and_completions]
    assert "unknown" not in (*known(engine), *engine.resumes("m").values())


@pytest.mark.parametrize(
    "replies",
    [
        [reply(says("The", " quick", " brown"))],
        [reply(says())],
        [reply(captures.load("ollama/continue_flags_stream").body)],
        [document({}, 400)] * 2,
    ],
    ids=["starts again", "says nothing", "as recorded", "refuses"],
)
async def test_a_model_that_fails_the_probe_is_never_asked_to_continue(server, connect, replies):
    engine = await connect("ollama")
    server.replies += replies
    output = await attempt(engine, delivered=HALF)
    assert (output.kind, output.data, known(engine)[0]) == ("interrupted", b"", "no")
    assert {request.json["messages"][-1]["content"] for request in server.requests} == {PREFIX}


async def test_flags_that_are_refused_are_left_out(server, connect):
    server.replies += [document({}, 422), CONTINUES, reply(says(" three"))]
    output = await attempt(await connect("someone"), delivered=HALF)
    assert answer_in(output.data).text == " three"
    assert ["continue_final_message" in request.json for request in server.requests] == [True, False, False]


@pytest.mark.parametrize(
    ("echo", "kind", "rest"), [("One two", "done", " three"), ("Uno", "interrupted", "")]
)
async def test_an_echo_is_checked_and_taken_out(server, connect, echo, kind, rest):
    server.replies += [reply(says(PREFIX + "am", "us")), reply(says(echo + " th", "ree")), reply(says("The"))]
    output = await attempt(await connect("llamacpp"), delivered=HALF)
    assert (output.kind, answer_in(output.data).text) == (kind, rest)


async def test_jobs_that_need_the_same_probe_share_it(server, connect):
    engine = await connect("ollama")
    server.replies += [CONTINUES, *[reply(says(" three"))] * 5]
    outputs = await asyncio.gather(*(attempt(engine, delivered=HALF) for _ in range(5)))
    assert ([output.kind for output in outputs], len(server.requests)) == (["done"] * 5, 6)


async def test_an_old_yes_is_checked_again_as_the_model_may_be_another(server, connect, monkeypatch):
    monkeypatch.setattr("fabric.worker.resume.probe._FRESH_FOR", 0)
    engine = await connect("ollama")
    server.replies += [CONTINUES, reply(says(" three")), *[reply(says("The"))] * 2]
    assert (await attempt(engine, delivered=HALF)).kind == "done"
    assert known(engine)[0] == "yes"
    assert (await attempt(engine, delivered=HALF)).kind == "interrupted"


@pytest.mark.parametrize(("fault", "kind"), [(document({}, 503), "failed"), (reply(CLOSE), "crashed")])
async def test_an_engine_that_fails_during_a_probe_fails_the_attempt_and_settles_nothing(
    server, connect, fault, kind
):
    engine = await connect("ollama")
    server.replies.append(fault)
    output = await attempt(engine, delivered=HALF)
    assert (output.kind, output.result.upstream_error, known(engine)[0]) == (kind, None, "unknown")


async def test_a_model_that_cannot_answer_is_not_pestered_unless_an_answer_depends_on_it(server, connect):
    engine = await connect("llamacpp")
    server.replies += [document({}, 500), CONTINUES, reply(says(" three"))]
    for _ in range(3):
        await engine.probe("m")
    assert len(server.requests) == 1
    assert (await attempt(engine, delivered=HALF)).kind == "done"
