"""Requests on each of the three APIs, and the final message that its official client builds from a stream."""

import json
from typing import NamedTuple

from fabric.protocol import routes
from fabric.testing import read

ROUTES = {"chat": routes.CHAT, "responses": routes.RESPONSES, "messages": routes.MESSAGES}
SCHEMA = {
    "type": "object",
    "properties": {"text": {"type": "string"}},
    "required": ["text"],
    "additionalProperties": False,
}


class Final(NamedTuple):
    reasoning: str
    text: str
    calls: list
    """The name and the arguments of each."""
    finish: str


def request_for(api, kind="text", prompt="hi", *, model="m", limit=2000, **fields):
    """`kind` is text, tools or json."""
    messages, named = [{"role": "user", "content": prompt}], {"name": "note", "schema": SCHEMA}
    body = {
        "chat": {"messages": messages, "max_tokens": limit, "stream_options": {"include_usage": True}},
        "responses": {"input": prompt, "max_output_tokens": limit},
        "messages": {"messages": messages, "max_tokens": limit},
    }[api]
    more = {
        ("chat", "tools"): {
            "tools": [{"type": "function", "function": {"name": "note", "parameters": SCHEMA}}]
        },
        ("responses", "tools"): {"tools": [{"type": "function", "name": "note", "parameters": SCHEMA}]},
        ("messages", "tools"): {"tools": [{"name": "note", "input_schema": SCHEMA}]},
        ("chat", "json"): {"response_format": {"type": "json_schema", "json_schema": named}},
        ("responses", "json"): {"text": {"format": {"type": "json_schema", **named}}},
        ("messages", "json"): {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
    }.get((api, kind), {})
    return {"model": model, "stream": True, **body, **more, **fields}


def final_message(api, stream):
    """Replays the stream to the official client's helper. Whitespace around a think block is dropped."""
    reasoning, text, calls, finish = {"chat": _chat, "responses": _responses, "messages": _messages}[api](
        stream
    )
    return Final(reasoning.strip(), text.strip(), calls, finish)


def words_of(final, kind):
    """The simulated engine's words in a final message. Raises if one is missing, repeated or spliced in."""
    text = json.loads(final.text)["text"] if kind == "json" else final.text
    said = text + "".join(arguments["text"] for _, arguments in final.calls)
    return read(f" {said.lstrip()}", reasoning=f" {final.reasoning}" if final.reasoning else "")


def _client(kind, stream):
    import httpx2

    reply = httpx2.Response(200, content=stream, headers={"content-type": "text/event-stream"})
    return kind(api_key="none", http_client=httpx2.Client(transport=httpx2.MockTransport(lambda _: reply)))


def _chat(stream):
    import openai

    chunks = list(_client(openai.OpenAI, stream).chat.completions.create(model="m", messages=[], stream=True))
    state, choices = (
        openai.lib.streaming.chat.ChatCompletionStreamState(),
        [c for k in chunks for c in k.choices],
    )
    for chunk in chunks:
        state.handle_chunk(chunk)
    assert len({chunk.id for chunk in chunks}) == sum(bool(choice.finish_reason) for choice in choices) == 1
    assert stream.endswith(b"data: [DONE]\n\n")
    assert not any(getattr(choice, "token_ids", None) for choice in choices)
    [choice] = state.current_completion_snapshot.choices
    thoughts = [
        text for name in ("reasoning", "reasoning_content") if (text := getattr(choice.message, name, None))
    ]
    assert len(set(thoughts)) <= 1
    calls = [
        (call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()
    ]
    return "".join(thoughts[:1]), choice.message.content or "", calls, choice.finish_reason


def _responses(stream):
    import openai

    with _client(openai.OpenAI, stream).responses.stream(model="m", input="") as helper:
        events = list(helper)
    numbers, final = [event.sequence_number for event in events], events[-1].response
    assert numbers == sorted(set(numbers))
    assert final.id == events[0].response.id
    reasoning = "".join(
        part.text for item in final.output if item.type == "reasoning" for part in item.content
    )
    for kind, whole in (("reasoning_text", reasoning), ("output_text", final.output_text)):
        assert "".join(e.delta for e in events if e.type == f"response.{kind}.delta").strip() == whole.strip()
    calls = [(item.name, json.loads(item.arguments)) for item in final.output if item.type == "function_call"]
    return reasoning, final.output_text, calls, final.status


def _messages(stream):
    import anthropic

    with _client(anthropic.Anthropic, stream).messages.stream(model="m", messages=[], max_tokens=1) as helper:
        final = helper.get_final_message()
    assert stream.count(b"event: message_start") == stream.count(b"event: message_stop") == 1
    blocks = {
        kind: [block for block in final.content if block.type == kind]
        for kind in ("thinking", "text", "tool_use")
    }
    reasoning, text = "".join(b.thinking for b in blocks["thinking"]), "".join(b.text for b in blocks["text"])
    return reasoning, text, [(block.name, block.input) for block in blocks["tool_use"]], final.stop_reason
