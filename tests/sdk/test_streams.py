"""Reading a stream, and leaving one."""

import asyncio
import gc
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import fabric
from fabric.sdk.portal import READ_AHEAD
from fabric.testing import read
from tests.sdk.events import DONE, call, choice, event, say
from tests.support import eventually, until


def text_of(chunks):
    return "".join(chunk.text for chunk in chunks)


def test_chunks_come_while_the_answer_is_written(client, engine):
    engine.inject("hold", after=1)
    with client.stream("hi", model="m", max_tokens=9) as chunks:
        first = next(chunk for chunk in chunks if chunk.text)
        engine.release()
        text = first.text + text_of(chunks)
    result = chunks.result()
    assert read(text).tokens == result.usage.output_tokens == 9
    assert (result.text, result.job_id, result.finish_reason) == (text, chunks.job_id, "length")
    assert first.raw in result.raw
    assert engine.requests()[0].json["stream_options"] == {"include_usage": True}


async def test_an_async_result_includes_the_chunks_that_were_skipped(aclient):
    async with aclient.stream("hi", model="m", max_tokens=9) as chunks:
        await anext(chunks)
        assert read((await chunks.result()).text).tokens == 9


def leave_by_block(stream):
    with stream:
        next(stream)


def leave_by_break(stream):
    for _ in stream:
        break


@pytest.mark.parametrize("leave", [leave_by_block, leave_by_break, fabric.Stream.close])
def test_leaving_early_cancels(client, engine, leave):
    engine.inject("hold", after=2)
    stream = client.stream("hi", model="m")
    until(lambda: engine.stats().held)
    leave(stream)
    until(lambda: engine.stats().aborted)
    with pytest.raises(fabric.JobCancelled):
        stream.result()


def test_dropping_a_stream_cancels(client, engine):
    engine.inject("hold", after=2)
    stream = client.stream("hi", model="m")
    next(stream)
    del stream
    until(lambda: engine.stats().aborted)


def test_another_thread_can_close_a_stream(client, engine):
    engine.inject("hold", after=2)
    stream = client.stream("hi", model="m")
    with ThreadPoolExecutor() as threads:
        reading = threads.submit(list, stream)
        until(lambda: engine.stats().held)
        stream.close()
        reading.result()
    until(lambda: engine.stats().aborted)


@pytest.mark.parametrize("how", ["block", "break", "drop"])
async def test_leaving_an_async_stream_cancels(aclient, engine, how):
    engine.inject("hold", after=2)
    stream = aclient.stream("hi", model="m")
    await anext(stream)
    if how == "block":
        async with stream:
            pass
    elif how == "break":
        async for _ in stream:
            break
    else:
        del stream
        gc.collect()
    await eventually(lambda: engine.stats().aborted)


@pytest.mark.parametrize("streamed", [False, True])
async def test_cancelling_the_task_cancels_the_job_before_its_first_token(aclient, engine, streamed):
    engine.inject("hold")
    asking = aclient.stream("hi", model="m").result() if streamed else aclient.generate("hi", model="m")
    task = asyncio.create_task(asking)
    await eventually(lambda: engine.stats().held)
    task.cancel()
    await eventually(lambda: engine.stats().aborted)


def test_leaving_while_queued_cancels(client, pool):
    with client.stream("hi", model="m", requires=["tpu"]):
        assert sum(model.queued for model in pool.fleet().models) == 1
    until(lambda: not any(model.queued for model in pool.fleet().models))


async def test_giving_up_on_one_read_loses_nothing(aclient, engine):
    engine.inject("hold", after=1)
    async with aclient.stream("hi", model="m") as chunks:
        while not (first := await anext(chunks)).text:
            pass
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(chunks), 0.05)
        engine.release()
        assert read(first.text + text_of([chunk async for chunk in chunks])).tokens == 16


def test_a_stalled_reader_loses_nothing_and_delays_no_other(client, engine):
    with client.stream("slow", model="m", max_tokens=20_000) as slow:
        until(lambda: engine.stats().finished)
        assert read(text_of(client.stream("quick", model="m"))).answers("quick")
        assert read(text_of(slow)).tokens == 20_000


def test_a_blocking_reader_is_only_a_few_items_behind(client):
    made = []

    async def count():
        while True:
            made.append(len(made))
            yield made[-1]

    items = client.portal.iterate(count())
    assert [next(items) for _ in range(100)] == list(range(100))
    client.workers()  # many turns of the loop
    assert len(made) <= 100 + READ_AHEAD


WORDS = ["é漢😀", "a\u2028b\x85", "\n\ndata: [DONE]\n\n", '{"error": {"code": 500}}']
TIDY = b"".join([*map(say, WORDS), say("", "stop"), DONE])


@pytest.mark.parametrize(
    "pieces",
    [
        pytest.param([TIDY], id="one read"),
        pytest.param([TIDY[at : at + 7] for at in range(0, len(TIDY), 7)], id="split anywhere"),
        pytest.param([TIDY.replace(b"\n", b"\r\n")], id="CRLF"),
        pytest.param([TIDY.replace(b"\n\n", b"\n\n: ping\n\nevent: message\n")], id="comments and names"),
        pytest.param([TIDY.replace(b"data: {", b"data:{")], id="no space"),
        pytest.param([TIDY.replace(b'"choices"', b'\ndata: "choices"')], id="several data lines"),
    ],
)
def test_any_spelling_of_a_stream_gives_the_same_chunks(client, engine, pieces):
    engine.reply(*pieces)
    with client.stream("hi", model="m") as chunks:
        assert [chunk.text for chunk in chunks] == [*WORDS, ""]
        assert (chunks.result().finish_reason, chunks.result().attempts) == ("stop", 1)


def test_an_event_of_megabytes(client, engine):
    engine.reply(say("a"), say("é" * 1_500_000), say("z", "stop"), DONE)
    assert text_of(client.stream("hi", model="m")) == "a" + "é" * 1_500_000 + "z"


def test_interleaved_tool_calls(client, engine):
    opening = call(0, '{"a"', id="x", type="function", name="f"), call(1, "{", id="y", name="g")
    engine.reply(*opening, call(0, ":1}"), call(1, "}"), event(choice("tool_calls")), DONE)
    with client.stream("hi", model="m") as chunks:
        assert [piece["index"] for chunk in chunks for piece in chunk.tool_calls] == [0, 1, 0, 1]
    assert chunks.result().tool_calls == [
        {"id": "x", "type": "function", "function": {"name": "f", "arguments": '{"a":1}'}},
        {"id": "y", "function": {"name": "g", "arguments": "{}"}},
    ]


def test_other_choices_are_kept_apart(client, engine):
    engine.reply(say("a"), event(choice("stop", 1, content="B")), say("b", "length"), DONE)
    result = client.stream("hi", model="m", n=2).result()
    assert (result.text, result.finish_reason) == ("ab", "length")
    assert result.raw[1]["choices"] == [choice("stop", 1, content="B")]


USAGE = {"prompt_tokens": 7, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 5}}


@pytest.mark.parametrize("end", [say("b", "stop") + event(usage=USAGE), say("b", "stop", usage=USAGE)])
def test_usage_arrives_alone_or_beside_text(client, engine, end):
    engine.reply(say("a"), end, DONE)
    result = client.stream("hi", model="m").result()
    assert (result.text, result.usage) == ("ab", fabric.Usage(7, 3, 5))


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
def test_reasoning_and_unheard_of_fields_pass(client, engine, name):
    thought = event(choice(**{name: "hm"}) | {"logprobs": {"content": []}}, novel={"x": [1]})
    engine.reply(thought, say("a", "eos_token"), DONE)
    with client.stream("hi", model="m") as chunks:
        first, _ = chunks
    assert (first.reasoning, first.text, first.raw) == ("hm", "", json.loads(thought[6:]))
    assert (chunks.result().reasoning, chunks.result().finish_reason) == ("hm", "eos_token")


@pytest.mark.parametrize("reply", [[b""], [DONE], [b'data: {"error": {"code": 500}}\n\n', DONE]])
def test_a_200_with_no_answer_is_a_failed_attempt(client, engine, reply):
    engine.reply(*reply, content_type="text/event-stream")
    result = client.stream("hi", model="m").result()
    assert (read(result.text).tokens, result.attempts) == (16, 2)


def test_an_error_event_of_the_callers_making_is_raised(client, engine):
    engine.inject("error", after=2, status=400)
    with pytest.raises(fabric.EngineError) as caught:
        list(client.stream("hi", model="m"))
    assert (caught.value.status, engine.stats().requests) == (400, 1)


@pytest.mark.parametrize("fault", ["cut", "end", "error"])
def test_a_broken_stream_goes_on(client, engine, fault):
    engine.inject(fault, after=5)
    with client.stream("hi", model="m") as chunks:
        assert read(text_of(chunks)).tokens == 16
    assert (chunks.result().attempts, chunks.result().usage.output_tokens) == (2, 16)


def test_an_answer_that_cannot_go_on_raises_with_its_text(client, engine):
    half_a_call = {"index": 0, "id": "c", "type": "function", "function": {"name": "f", "arguments": "{"}}
    engine.reply(say("half an "), say("ans"), event(choice(tool_calls=[half_a_call])))
    seen = []
    with client.stream("hi", model="m", hold=False) as chunks:
        with pytest.raises(fabric.StreamInterrupted) as caught:
            seen.extend(chunks)
        assert caught.value.text == text_of(seen) == "half an ans"
        with pytest.raises(fabric.StreamInterrupted):
            chunks.result()
