"""Translates a Messages request into a chat request, in the way that vLLM's own route does."""

import json

from fabric.protocol.json import Json
from fabric.protocol.request import (
    RequestObject,
    chat_body,
    chat_content,
    function_tool,
    image_part,
    reasoning_fields,
    text_part,
    tool_call,
    tool_fields,
)

_OWN_FIELDS = frozenset(
    [
        "messages",
        "system",
        "stop_sequences",
        "tools",
        "tool_choice",
        "thinking",
        "output_config",
        "output_format",
        "metadata",
        "service_tier",
        "inference_geo",
        "speed",
        "cache_control",
        "context_management",
        "container",
        "mcp_servers",
    ]
)
# Claude Code starts its system prompt with a block that differs in every request and defeats prefix caching.
_BILLING_HEADER = "x-anthropic-billing-header"


def to_chat(body: Json) -> Json:
    request = RequestObject(body)
    request.refuse("container", "mcp_servers")
    request.required("messages", list)
    messages = _system(request, "system")
    for message in request.children("messages"):
        role = message.one_of("role", ("user", "assistant", "system"))
        if role == "system":
            messages += _system(message, "content")
        else:
            messages += _user(message) if role == "user" else [_assistant(message)]
    translated = {
        "messages": messages,
        "stop": request.optional("stop_sequences", list) or None,
        "response_format": _response_format(request),
    }
    return chat_body(request, _OWN_FIELDS, translated | _tools(request) | _thinking(request))


def _system(parent: RequestObject, name: str) -> list[Json]:
    texts = [block.required("text", str) for block in parent.parts(name, "text")]
    text = "".join(text for text in texts if not text.startswith(_BILLING_HEADER))
    return [{"role": "system", "content": text}] if text else []


def _user(message: RequestObject) -> list[Json]:
    """Tool results become messages of their own, which chat wants directly after the calls."""
    results: list[Json] = []
    result_images: list[Json] = []
    parts: list[Json] = []
    for block in message.parts("content", "text"):
        kind = block.one_of("type", ("text", "image", "tool_result"))
        if kind == "tool_result":
            result, images = _tool_result(block)
            results.append(result)
            result_images += images
        elif kind == "image":
            parts.append(_image(block))
        elif text := block.required("text", str):
            parts.append(text_part(text))
    contents = [content for content in (result_images, parts) if content] if results else [parts]
    return results + [{"role": "user", "content": chat_content(content)} for content in contents]


def _tool_result(block: RequestObject) -> tuple[Json, list[Json]]:
    """The tool message, and the result's images, which chat allows only in a user message."""
    texts, images = [], []
    for part in block.parts("content", "text"):
        if part.one_of("type", ("text", "image")) == "text":
            texts.append(part.required("text", str))
        else:
            images.append(_image(part))
    call_id = block.required("tool_use_id", str)
    return {"role": "tool", "tool_call_id": call_id, "content": "\n".join(texts)}, images


def _image(block: RequestObject) -> Json:
    source = block.child("source")
    if source.one_of("type", ("base64", "url")) == "url":
        return image_part(source.required("url", str))
    return image_part(f"data:{source.required('media_type', str)};base64,{source.required('data', str)}")


def _assistant(message: RequestObject) -> Json:
    """Redacted thinking is left out: only Anthropic can read it."""
    parts, thinking, calls = [], [], []
    for block in message.parts("content", "text"):
        kind = block.one_of("type", ("text", "thinking", "redacted_thinking", "tool_use"))
        if kind == "text" and (text := block.required("text", str)):
            parts.append(text_part(text))
        elif kind == "thinking":
            thinking.append(block.required("thinking", str))
        elif kind == "tool_use":
            arguments = json.dumps(block.child("input").json, ensure_ascii=False)
            calls.append(tool_call(block.required("id", str), block.required("name", str), arguments))
    translated: Json = {"role": "assistant", "content": chat_content(parts)}
    if thinking:
        translated |= reasoning_fields("".join(thinking))
    return translated | ({"tool_calls": calls} if calls else {})


def _tools(request: RequestObject) -> Json:
    tools = []
    for tool in request.children("tools"):
        tool.one_of("type", ("custom",), default="custom")
        tools.append(function_tool(tool.required("name", str), tool, "input_schema"))
    choice = request.child("tool_choice")
    if not choice.json:
        return tool_fields(request, tools, None, None)
    kind = choice.one_of("type", ("auto", "any", "none", "tool"))
    chosen: str | Json = "required" if kind == "any" else kind
    if kind == "tool":
        chosen = {"type": "function", "function": {"name": choice.required("name", str)}}
    return tool_fields(request, tools, chosen, False if choice.get("disable_parallel_tool_use") else None)


def _response_format(request: RequestObject) -> Json | None:
    """`output_format` is the beta's name for `output_config.format`."""
    output = request.child("output_config").child("format")
    output = output if output.json else request.child("output_format")
    if not output.json:
        return None
    kind = output.one_of("type", ("json_schema",), default="json_schema")
    return {"type": kind, "json_schema": {"name": kind, "schema": output.required("schema", dict)}}


def _thinking(request: RequestObject) -> Json:
    thinking = request.child("thinking")
    if thinking.get("type") in ("disabled", "between_tools"):
        return {"reasoning_effort": "none"}
    return {
        "reasoning_effort": request.child("output_config").optional("effort", str),
        "thinking_token_budget": thinking.get("budget_tokens"),
    }
