"""A stream folded into its API's unary reply."""

import pytest

from fabric.protocol import sse
from fabric.protocol.apis import api_for
from fabric.protocol.json import dumps
from fabric.protocol.routes import CHAT, COMPLETIONS, MESSAGES, RESPONSES, TRANSCRIPTIONS


def fold(route, *events):
    return api_for(route).fold(b"".join(sse.encode(dumps(event)) for event in events) + sse.encode(sse.DONE))


def choice(**fields):
    return {"choices": [fields]}


def calls(*deltas):
    return choice(delta={"tool_calls": list(deltas)})


def test_chat_keeps_each_choices_logprobs_and_refusal():
    first, second = fold(
        CHAT,
        choice(index=1, delta={"refusal": "No"}),
        choice(delta={"content": "a"}, logprobs={"content": [{"token": "a"}], "refusal": None}),
        choice(delta={"content": "b"}, logprobs={"content": [{"token": "b"}]}, finish_reason="stop"),
        choice(index=1, delta={"refusal": "."}),
    )["choices"]
    assert first == {
        "index": 0,
        "message": {"role": "assistant", "content": "ab"},
        "finish_reason": "stop",
        "logprobs": {"content": [{"token": "a"}, {"token": "b"}], "refusal": None},
    }
    assert second["message"]["refusal"] == "No."


def test_completions_keep_their_logprobs():
    chunks = [choice(text=text, logprobs={"tokens": [text], "token_logprobs": [-1]}) for text in "ab"]
    [folded] = fold(COMPLETIONS, *chunks)["choices"]
    assert (folded["text"], folded["logprobs"]) == ("ab", {"tokens": ["a", "b"], "token_logprobs": [-1, -1]})


def test_whole_calls_under_one_index_stay_apart():
    whole = [{"id": id, "function": {"name": "f", "arguments": "{}"}} for id in "ab"]
    folded = fold(CHAT, *(calls(call | {"index": 0}) for call in whole))
    assert folded["choices"][0]["message"]["tool_calls"] == whole


@pytest.mark.parametrize("second", [{"id": "a", "function": {"name": "f"}}, {"id": "b", "function": {}}])
def test_a_repeated_name_or_a_new_id_alone_begins_no_call(second):
    first = {"index": 0, "id": "a", "function": {"name": "f", "arguments": "{"}}
    second = second | {"index": 0, "function": second["function"] | {"arguments": "}"}}
    [call] = fold(CHAT, calls(first), calls(second))["choices"][0]["message"]["tool_calls"]
    assert call["function"] == {"name": "f", "arguments": "{}"}


def test_an_unknown_api_folds_to_its_last_event():
    assert fold(TRANSCRIPTIONS, {"delta": "a"}, {"text": "a"}) == {"text": "a"}


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS, RESPONSES, MESSAGES, TRANSCRIPTIONS])
def test_events_of_another_shape_raise_value_error(route):
    with pytest.raises(ValueError, match="shape"):
        fold(route, [1])
