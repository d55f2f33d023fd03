"""Translates a Responses request into a chat request, in the way that vLLM's own route does."""

from fabric.protocol.json import Json, without_nulls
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

_NEED_STORED_STATE = ("previous_response_id", "conversation", "background", "prompt", "context_management")
_OWN_FIELDS = frozenset(
    [
        "input",
        "instructions",
        "max_output_tokens",
        "text",
        "reasoning",
        "tools",
        "tool_choice",
        "parallel_tool_calls",
        "max_tool_calls",
        "include",
        "top_logprobs",
        "store",
        "metadata",
        "client_metadata",
        "truncation",
        "stream_options",
        "service_tier",
    ]
).union(_NEED_STORED_STATE)


def to_chat(body: Json) -> Json:
    request = RequestObject(body)
    request.refuse(*_NEED_STORED_STATE)
    if "message.output_text.logprobs" in (request.optional("include", list) or ()):
        raise request.invalid("include", "asks for logprobs, which are not translated from Chat Completions")
    translated = {
        "max_tokens": request.get("max_output_tokens"),
        "reasoning_effort": request.child("reasoning").optional("effort", str),
        "response_format": _response_format(request.child("text").child("format")),
    }
    return chat_body(request, _OWN_FIELDS, _conversation(request) | translated | _tools(request))


def qualified_name(namespace: str | None, name: str) -> str:
    """A function's name in chat, which has no namespaces."""
    return f"{namespace}__{name}" if namespace else name


def _conversation(request: RequestObject) -> Json:
    instructions = request.optional("instructions", str)
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    if isinstance(text := request.get("input"), str):
        return {"messages": [*messages, {"role": "user", "content": text}]}
    request.required("input", list)
    items = request.children("input")
    for item in items:
        _add_item(messages, item)
    for message in messages:
        message.setdefault("content", "")
    # An input that ends in an unfinished assistant message asks the model to continue that message.
    unfinished = items and items[-1].get("status") in ("in_progress", "incomplete")
    if unfinished and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
        return {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}
    return {"messages": messages}


def _add_item(messages: list[Json], item: RequestObject) -> None:
    kind = item.one_of("type", ("message", "reasoning", "function_call", "function_call_output"), "message")
    if kind == "reasoning":
        _assistant_turn(messages, without="reasoning").update(reasoning_fields(_reasoning(item)))
    elif kind == "function_call":
        name = qualified_name(item.optional("namespace", str), item.required("name", str))
        call = tool_call(item.required("call_id", str), name, item.required("arguments", str))
        _assistant_turn(messages).setdefault("tool_calls", []).append(call)
    elif kind == "function_call_output":
        call_id = item.required("call_id", str)
        messages.append({"role": "tool", "tool_call_id": call_id, "content": _content(item, "output")})
    elif (role := item.one_of("role", ("user", "assistant", "system", "developer"))) == "assistant":
        text = "".join(_assistant_text(part) for part in item.parts("content", "output_text"))
        _assistant_turn(messages, without="content")["content"] = text
    else:
        messages.append({"role": role, "content": _content(item, "content")})


def _assistant_turn(messages: list[Json], without: str = "") -> Json:
    """The assistant message that an item belongs in: the last one, unless it has that field already.

    A turn's reasoning, text and calls are separate items in Responses, and one message in chat.
    """
    if not messages or messages[-1]["role"] != "assistant" or without in messages[-1]:
        messages.append({"role": "assistant"})
    return messages[-1]


def _assistant_text(part: RequestObject) -> str:
    kind = part.one_of("type", ("output_text", "input_text", "text", "refusal"))
    return part.required("refusal" if kind == "refusal" else "text", str)


def _reasoning(item: RequestObject) -> str:
    parts = item.children("content") or item.children("summary")
    if not parts:
        item.refuse("encrypted_content")
    return "".join(part.required("text", str) for part in parts)


def _content(item: RequestObject, name: str) -> str | list[Json]:
    parts = []
    for part in item.parts(name, "input_text"):
        if part.one_of("type", ("input_text", "output_text", "text", "input_image")) == "input_image":
            part.refuse("file_id")
            parts.append(image_part(part.required("image_url", str), part.optional("detail", str)))
        else:
            parts.append(text_part(part.required("text", str)))
    return chat_content(parts)


def _tools(request: RequestObject) -> Json:
    tools = []
    for tool in request.children("tools"):
        namespace, functions = None, [tool]
        if tool.one_of("type", ("function", "namespace")) == "namespace":
            namespace, functions = tool.required("name", str), tool.children("tools")
        for function in functions:
            function.one_of("type", ("function",))
            name = qualified_name(namespace, function.required("name", str))
            tools.append(function_tool(name, function, "parameters"))
    return tool_fields(request, tools, _tool_choice(request), request.optional("parallel_tool_calls", bool))


def _tool_choice(request: RequestObject) -> str | Json | None:
    if request.get("tool_choice") is None:
        return None
    if isinstance(request.get("tool_choice"), str):
        return request.one_of("tool_choice", ("auto", "none", "required"))
    choice = request.child("tool_choice")
    choice.one_of("type", ("function",))
    name = qualified_name(choice.optional("namespace", str), choice.required("name", str))
    return {"type": "function", "function": {"name": name}}


def _response_format(output: RequestObject) -> Json | None:
    kind = output.one_of("type", ("text", "json_object", "json_schema"), default="text")
    if kind != "json_schema":
        return None if kind == "text" else {"type": kind}
    schema = {
        "name": output.optional("name", str) or "response",
        "description": output.optional("description", str),
        "schema": output.required("schema", dict),
        "strict": output.optional("strict", bool),
    }
    return {"type": kind, "json_schema": without_nulls(schema)}
