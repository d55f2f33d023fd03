"""Responses and Messages requests as chat requests, and chat's errors in their shapes."""

import copy

import pytest

from fabric.protocol.apis import api_for
from fabric.protocol.routes import CHAT, COUNT_TOKENS, MESSAGES, RESPONSES
from fabric.protocol.translation import Untranslatable

SCHEMA = {"type": "object", "properties": {"x": {"type": "integer"}}}
IMAGE = "data:image/png;base64,AAAA"
EXTRAS = {"model": "m", "stream": True, "temperature": 0, "top_k": 5, "chat_template_kwargs": {"a": 1}}

FULL = {
    RESPONSES: EXTRAS
    | {
        "instructions": "Be brief.",
        "input": [
            {
                "role": "user",
                "content": [
                    {"type": "input_text", "text": "See"},
                    {"type": "input_image", "image_url": IMAGE},
                ],
            },
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait"}]},
            {"type": "function_call", "call_id": "a", "name": "f", "arguments": '{"x": 1}'},
            {"type": "function_call", "call_id": "b", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": "1"},
            {"type": "function_call_output", "call_id": "b", "output": [{"type": "input_text", "text": "2"}]},
            {"role": "user", "content": "And?"},
        ],
        "tools": [{"type": "function", "name": "f", "description": "Does f", "parameters": SCHEMA}],
        "tool_choice": {"type": "function", "name": "f"},
        "parallel_tool_calls": False,
        "text": {"format": {"type": "json_schema", "name": "json_schema", "schema": SCHEMA}},
        "reasoning": {"effort": "low", "summary": "auto"},
        "max_output_tokens": 50,
        "stop": ["END"],
        "include": ["reasoning.encrypted_content"],
        "store": False,
        "previous_response_id": None,
    },
    MESSAGES: EXTRAS
    | {
        "system": [
            {"type": "text", "text": "x-anthropic-billing-header: 1"},
            {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}},
        ],
        "messages": [
            {
                "role": "user",
                "content": [
                    {"type": "text", "text": "See"},
                    {
                        "type": "image",
                        "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"},
                    },
                ],
            },
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm", "signature": "s"},
                    {"type": "text", "text": "Wait"},
                    {"type": "tool_use", "id": "a", "name": "f", "input": {"x": 1}},
                    {"type": "tool_use", "id": "b", "name": "f", "input": {}},
                ],
            },
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": "a", "content": "1"},
                    {"type": "tool_result", "tool_use_id": "b", "content": [{"type": "text", "text": "2"}]},
                    {"type": "text", "text": "And?"},
                ],
            },
        ],
        "tools": [{"name": "f", "description": "Does f", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "f", "disable_parallel_tool_use": True},
        "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
        "max_tokens": 50,
        "stop_sequences": ["END"],
        "metadata": {"user_id": "u"},
    },
}
AS_CHAT = EXTRAS | {
    "stream_options": {"include_usage": True},
    "messages": [
        {"role": "system", "content": "Be brief."},
        {
            "role": "user",
            "content": [{"type": "text", "text": "See"}, {"type": "image_url", "image_url": {"url": IMAGE}}],
        },
        {
            "role": "assistant",
            "content": "Wait",
            "reasoning": "Hm",
            "reasoning_content": "Hm",
            "tool_calls": [
                {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}},
                {"id": "b", "type": "function", "function": {"name": "f", "arguments": "{}"}},
            ],
        },
        {"role": "tool", "tool_call_id": "a", "content": "1"},
        {"role": "tool", "tool_call_id": "b", "content": "2"},
        {"role": "user", "content": "And?"},
    ],
    "tools": [{"type": "function", "function": {"name": "f", "description": "Does f", "parameters": SCHEMA}}],
    "tool_choice": {"type": "function", "function": {"name": "f"}},
    "parallel_tool_calls": False,
    "response_format": {"type": "json_schema", "json_schema": {"name": "json_schema", "schema": SCHEMA}},
    "reasoning_effort": "low",
    "max_tokens": 50,
    "stop": ["END"],
}


def to_chat(route, **changes):
    return api_for(route).translation.chat_request(FULL[route] | changes)


def user_block(**block):
    return {"messages": [{"role": "user", "content": [block]}]}


@pytest.mark.parametrize("route", FULL)
def test_a_full_conversation_becomes_the_same_chat_request(route):
    before = copy.deepcopy(FULL[route])
    assert to_chat(route) == AS_CHAT
    assert FULL[route] == before


def test_only_the_generating_typed_apis_have_a_translation():
    assert [api_for(route).translation for route in (CHAT, COUNT_TOKENS, "/other")] == [None] * 3


@pytest.mark.parametrize(
    ("route", "changes", "expected"),
    [
        (RESPONSES, {"stream": False}, {"stream": False, "stream_options": None}),
        (RESPONSES, {"input": "Hi", "instructions": None}, {"messages": [{"role": "user", "content": "Hi"}]}),
        (RESPONSES, {"tools": [], "tool_choice": "auto"}, {"tool_choice": None, "parallel_tool_calls": None}),
        (
            RESPONSES,
            {"text": {"format": {"type": "json_object"}}},
            {"response_format": {"type": "json_object"}},
        ),
        (
            RESPONSES,
            {"input": [{"role": "assistant", "content": "So", "status": "incomplete"}]},
            {"continue_final_message": True, "add_generation_prompt": False},
        ),
        (
            RESPONSES,
            {"tools": [{"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "f"}]}]},
            {"tools": [{"type": "function", "function": {"name": "n__f"}}]},
        ),
        (
            MESSAGES,
            {"tool_choice": {"type": "any"}},
            {"tool_choice": "required", "parallel_tool_calls": None},
        ),
        (MESSAGES, {"thinking": {"type": "disabled"}}, {"reasoning_effort": "none"}),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 9}}, {"thinking_token_budget": 9}),
        (
            MESSAGES,
            {"output_config": None, "output_format": {"type": "json_schema", "schema": SCHEMA}},
            {"response_format": AS_CHAT["response_format"]},
        ),
    ],
)
def test_single_fields(route, changes, expected):
    chat = to_chat(route, **changes)
    assert {name: chat.get(name) for name in expected} == expected


def test_a_tool_results_image_follows_in_a_user_message():
    image = {"type": "image", "source": {"type": "url", "url": IMAGE}}
    chat = to_chat(MESSAGES, system=None, **user_block(type="tool_result", tool_use_id="a", content=[image]))
    assert chat["messages"] == [
        {"role": "tool", "tool_call_id": "a", "content": ""},
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": IMAGE}}]},
    ]


@pytest.mark.parametrize(
    ("route", "changes", "named"),
    [
        (RESPONSES, {"previous_response_id": "SECRET"}, "`previous_response_id`"),
        (RESPONSES, {"conversation": "SECRET"}, "`conversation`"),
        (RESPONSES, {"background": True}, "`background`"),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, "`include`"),
        (RESPONSES, {"tools": [{"type": "web_search_SECRET"}]}, "`tools[0].type` is web_search,"),
        (RESPONSES, {"tools": [], "tool_choice": "required"}, "`tool_choice`"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "SECRET"}]}, "item_reference"),
        (RESPONSES, {"input": [{"type": "reasoning", "encrypted_content": "SECRET"}]}, "encrypted_content"),
        (RESPONSES, {"input": [{"role": "SECRET", "content": ""}]}, "`input[0].role`"),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "SECRET"}]}, "web_search"),
        (MESSAGES, {"mcp_servers": [{"url": "SECRET"}]}, "`mcp_servers`"),
        (MESSAGES, user_block(type="document", title="SECRET"), "`messages[0].content[0].type` is document"),
        (
            MESSAGES,
            user_block(type="text", text=["SECRET"]),
            "`messages[0].content[0].text` must be a string",
        ),
    ],
)
def test_what_chat_cannot_express_is_refused_by_name(route, changes, named):
    with pytest.raises(Untranslatable) as raised:
        to_chat(route, **changes)
    assert named in str(raised.value) and "SECRET" not in str(raised.value)


def corruptions(value):
    """Copies of a JSON value, each with one node replaced by something of another shape."""
    yield from (None, True, 7, "SECRET", ["SECRET"], [{}], {"type": ["SECRET"]}, {})
    if isinstance(value, dict):
        for name, child in value.items():
            yield from (value | {name: other} for other in corruptions(child))
    elif isinstance(value, list):
        for i, child in enumerate(value):
            yield from ([*value[:i], other, *value[i + 1 :]] for other in corruptions(child))


@pytest.mark.parametrize("route", FULL)
def test_a_malformed_request_raises_only_untranslatable(route):
    translation, refusals = api_for(route).translation, []
    for request in corruptions(FULL[route]):
        try:
            translation.chat_request(request)
        except Untranslatable as error:
            refusals.append(str(error))
        else:
            assert translation.reply(request, {})["id"]
    assert len(refusals) > 200 and not any("SECRET" in refusal for refusal in refusals)


@pytest.mark.parametrize(
    "body",
    [
        b'{"error":{"message":"Too long","code":400,"type":"BadRequestError"}}',
        b'{"object":"error","message":"Too long"}',
        b'{"error":"Too long"}',
        b'data: {"error":{"message":"Too long"}}\n\n',
        b"Too long\n",
    ],
)
def test_a_chat_error_takes_the_apis_shape(body):
    error = {"message": "Too long", "type": "invalid_request_error", "param": None, "code": None}
    assert api_for(RESPONSES).translation.error(400, body) == {"error": error}
    assert api_for(MESSAGES).translation.error(400, body) == {"type": "error", "error": error}
