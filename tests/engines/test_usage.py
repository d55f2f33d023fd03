"""A worker asks a stream's engine for usage, and the reader sees nothing of that."""

import pytest

from tests.engines.scripted import (
    ASKS_USAGE,
    DONE,
    attempt,
    chat,
    chunk,
    document,
    event,
    payloads,
    reply,
    says,
    usage,
)

ANSWER = says("One", " two").removesuffix(DONE)


def counts(output):
    return output.result.input_tokens, output.result.cached_tokens, output.result.output_tokens


@pytest.mark.parametrize(
    ("own", "kept"),
    [
        (None, {}),
        ({"include_usage": False, "other": 1}, {"other": 1}),
        ({"continuous_usage_stats": True}, {}),
    ],
)
async def test_the_usage_chunk_is_taken_out_unless_the_caller_asked(server, engine, own, kept):
    server.replies += [reply(ANSWER, usage(12, 5), DONE)] * 2
    unasked, asked = (
        await attempt(engine, chat(stream_options=own)),
        await attempt(engine, chat(**ASKS_USAGE)),
    )
    assert server.requests[0].json["stream_options"] == kept | {"include_usage": True}
    assert (unasked.data, asked.data) == (ANSWER + DONE, ANSWER + usage(12, 5) + DONE)
    assert counts(unasked) == counts(asked) == (12, 0, 5)


async def test_ollamas_zeros_are_taken_out_too(server, connect):
    zeros = {"usage": {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}}
    server.replies.append(reply(*(event(each | zeros) for each in payloads(ANSWER)), usage(12, 2), DONE))
    output = await attempt(await connect("ollama"))
    assert (payloads(output.data), counts(output)) == (payloads(ANSWER), (12, 0, 2))


async def test_llama_cpp_is_not_asked_since_its_timings_tell(server, connect):
    last = event(
        payloads(chunk(finish="stop"))[0] | {"timings": {"cache_n": 9, "prompt_n": 3, "predicted_n": 4}}
    )
    server.replies.append(reply(chunk("One"), last, DONE))
    output = await attempt(await connect("llamacpp"))
    assert (server.requests[0].json, output.data, counts(output)) == (
        chat(),
        chunk("One") + last + DONE,
        (12, 9, 4),
    )


async def test_a_server_that_refuses_the_field_is_not_asked_again(server, engine):
    refusal = document({"message": "Extra inputs are not permitted: stream_options"}, 422)
    server.replies += [refusal, refusal, refusal, reply(ANSWER, DONE), reply(ANSWER, DONE)]
    assert [(await attempt(engine)).kind for _ in range(3)] == ["rejected", "done", "done"]
    assert ["stream_options" in request.json for request in server.requests] == [
        True,
        False,
        True,
        False,
        False,
    ]
