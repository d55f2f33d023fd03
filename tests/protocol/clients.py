"""Feeds typed events to the official OpenAI and Anthropic clients, and resumes streams as a worker does."""

import copy
from itertools import groupby
from typing import NamedTuple

import anthropic
import httpx2
import openai
from anthropic.types import RawMessageStreamEvent
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from fabric.protocol import sse
from fabric.protocol.apis import api_for
from fabric.protocol.json import loads
from fabric.protocol.routes import MESSAGES, RESPONSES
from fabric.protocol.translation import encode_event

TYPED = [RESPONSES, MESSAGES]
REQUESTS = {
    RESPONSES: {"model": "m", "input": "Hi"},
    MESSAGES: {"model": "m", "max_tokens": 99, "messages": [{"role": "user", "content": "Hi"}]},
}
USAGE = {
    "prompt_tokens": 40,
    "completion_tokens": 9,
    "prompt_tokens_details": {"cached_tokens": 32},
    "completion_tokens_details": {"reasoning_tokens": 3},
}
_EVENT_MODELS = {RESPONSES: TypeAdapter(ResponseStreamEvent), MESSAGES: TypeAdapter(RawMessageStreamEvent)}


class MockServer(httpx2.BaseTransport):
    reply = None

    def handle_request(self, request):
        return self.reply


server = MockServer()
_options = {"api_key": "none", "base_url": "http://mock.invalid", "max_retries": 0}
openai_client = openai.OpenAI(http_client=httpx2.Client(transport=server), **_options)
anthropic_client = anthropic.Anthropic(http_client=httpx2.Client(transport=server), **_options)


class Final(NamedTuple):
    """A final message, whichever API it came by."""

    output: list
    """("reasoning", text), ("text", text), ("refusal", text) and (id, name, arguments), in order."""
    stop: str
    usage: tuple
    """Input, cached and output tokens."""


def chunk(finish_reason=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


def call(index=0, id=None, **function):
    return chunk(tool_calls=[{"index": index, "id": id, "function": function}])


def ending(finish_reason="stop"):
    return [chunk(finish_reason), {"choices": [], "usage": USAGE}]


def events_in(body):
    return [loads(sse.payload(event)) for _, event in sse.split(body)]


def new_stream(route, **request):
    return api_for(route).translation.stream(REQUESTS[route] | request)


def translate(route, chunks, stream=None):
    """All (event, kind) pairs for these chunks, each checked against the client's own model of it."""
    stream = stream or new_stream(route)
    pairs = [pair for chunk in chunks for pair in copy.deepcopy(stream.translate(chunk))] + stream.finish()
    for event, _ in pairs:
        _EVENT_MODELS[route].validate_python(event)
    return pairs


def translated(route, chunks, stream=None):
    return [event for event, _ in translate(route, chunks, stream)]


def follow(route, events):
    """A new stream that has followed these events as a worker does: each run of deltas merged into one."""
    first, second = new_stream(route), new_stream(route)
    for kind, run in groupby(events, first.follow):
        run = list(run)
        if kind in ("reasoning", "text"):
            run = [first.with_delta_text(run[-1], "".join(map(first.delta_text, run)))]
        for event in run:
            assert second.follow(event) == kind
    return second


def serve(events, tail=b""):
    body = b"".join(map(encode_event, events)) + tail
    server.reply = httpx2.Response(200, headers={"content-type": sse.CONTENT_TYPE}, content=body)


def read(route, events, helper=True):
    """The final message that the official client builds. Without `helper`, by `create(stream=True)`."""
    serve(events)
    if route == MESSAGES:
        with anthropic_client.messages.stream(**REQUESTS[route]) as stream:
            return _final_message(stream.get_final_message())
    responses, request = openai_client.responses, REQUESTS[route]
    with responses.stream(**request) if helper else responses.create(**request, stream=True) as stream:
        seen = list(stream)
    response = seen[-1].response
    assert response.id == seen[0].response.id
    assert response.output_text == "".join(e.delta for e in seen if e.type == "response.output_text.delta")
    return _final_response(response)


def read_unary(route, reply):
    server.reply = httpx2.Response(200, json=reply)
    if route == MESSAGES:
        anthropic.types.Message.model_validate(reply)
        return _final_message(anthropic_client.messages.create(**REQUESTS[route]))
    openai.types.responses.Response.model_validate(reply)
    return _final_response(openai_client.responses.create(**REQUESTS[route]))


def _final_message(message):
    output = []
    for block in message.content:
        if block.type == "tool_use":
            output.append((block.id, block.name, block.input))
        else:
            output.append(("text", block.text) if block.type == "text" else ("reasoning", block.thinking))
    cached = message.usage.cache_read_input_tokens or 0
    usage = message.usage.input_tokens + cached, cached, message.usage.output_tokens
    return Final(output, message.stop_reason, usage)


def _final_response(response):
    output = []
    for item in response.output:
        if item.type == "function_call":
            output.append((item.call_id, item.name, loads(item.arguments.encode())))
        elif item.type == "reasoning":
            output += [("reasoning", part.text) for part in item.content or item.summary]
        else:
            output += [
                ("refusal", p.refusal) if p.type == "refusal" else ("text", p.text) for p in item.content
            ]
    stop = response.incomplete_details.reason if response.incomplete_details else response.status
    usage = response.usage
    return Final(
        output, stop, (usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens)
    )
