"""The chat template: ChatML with think and tool-call tags, as Qwen3 has it."""

from typing import Any

import msgspec

from fabric.testing._types import ErrorStatus, Settings

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
_REASONING_FIELDS = ("reasoning", "reasoning_content")
_USER, _ASSISTANT, _END = "<|im_start|>user\n", "<|im_start|>assistant\n", "<|im_end|>\n"


def render(engine: Settings, body: dict[str, Any]) -> str:
    """The prompt for a chat request. It ends inside the assistant's turn."""
    messages = body["messages"]
    if continues(engine, body):
        messages, turn = messages[:-1], _open_turn(engine, body, messages[-1])
    else:
        turn = "" if thinking_allowed(body) else _thought("")
    tools = [_tool(tool["function"]) for tool in body.get("tools") or ()]
    system = f"<|im_start|>system\n<tools>\n{_json(tools)}\n</tools>{_END}" if tools else ""
    return "".join([system, *map(_closed_turn, messages), _ASSISTANT, turn])


def split(prompt: str) -> tuple[str, str]:
    """The conversation before the assistant's last turn, and that turn so far."""
    history, found, turn = prompt.rpartition(_ASSISTANT)
    return (history, turn) if found else (prompt, "")


def question_in(history: str) -> str:
    """The last user message."""
    _, found, rest = history.rpartition(_USER)
    return rest.partition(_END)[0] if found else ""


def continues(engine: Settings, body: dict[str, Any]) -> bool:
    """Whether the request ends in an assistant message that this engine leaves open."""
    flag = body.get("continue_final_message")
    if engine.kind in ("vllm", "sglang"):
        if isinstance(flag, str):
            raise ErrorStatus("continue_final_message must be a boolean")
        if engine.kind == "vllm" and flag and body.get("add_generation_prompt", True):
            raise ErrorStatus("continue_final_message and add_generation_prompt cannot both be true")
    else:
        flag = engine.kind != "fastdeploy"
    return bool(body["messages"][-1]["role"] == "assistant" and flag and engine.continues)


def thinking_allowed(body: dict[str, Any]) -> bool:
    default = body.get("reasoning_effort") != "none"
    return bool((body.get("chat_template_kwargs") or {}).get("enable_thinking", default))


def text_of(content: Any) -> str:
    if isinstance(content, list):
        return "".join(part.get("text", "") for part in content)
    return "" if content is None else str(content)


def reasoning_of(engine: Settings, message: dict[str, Any]) -> str:
    """The reasoning of a final assistant message, in the fields that this engine renders."""
    names = {"sglang": (), "llama.cpp": ("reasoning_content",)}.get(engine.kind, _REASONING_FIELDS)
    return next((str(message[name]) for name in names if message.get(name)), "")


def has_media(body: dict[str, Any]) -> bool:
    contents = [
        message["content"] for message in body["messages"] if isinstance(message.get("content"), list)
    ]
    return any(part.get("type") != "text" for content in contents for part in content)


def _open_turn(engine: Settings, body: dict[str, Any], message: dict[str, Any]) -> str:
    """A final assistant message, left open. Every engine drops its `tool_calls`."""
    content = text_of(message.get("content"))
    if engine.kind == "sglang":
        return ("" if thinking_allowed(body) else _thought("")) + content
    reasoning = reasoning_of(engine, message)
    if engine.kind == "llama.cpp":
        field = body.get("continue_final_message")
        if field == "reasoning_content" or (field != "content" and reasoning and not content):
            return f"{THINK}\n{reasoning}"
    if END_THINK in content and not reasoning:
        reasoning, _, content = content.removeprefix(THINK).partition(END_THINK)
    return _thought(reasoning) + content.lstrip("\n")


def _thought(reasoning: str) -> str:
    return "\n".join([THINK, reasoning.strip("\n"), END_THINK, "\n"])


def _closed_turn(message: dict[str, Any]) -> str:
    """An earlier message. Its reasoning is left out, as real templates leave it out."""
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    calls = "".join(f"{CALL}\n{_call(function)}\n{END_CALL}" for function in functions)
    return f"<|im_start|>{message['role']}\n{text_of(message.get('content'))}{calls}{_END}"


def _call(function: dict[str, Any]) -> str:
    arguments = function.get("arguments") or "{}"
    parsed = msgspec.json.decode(arguments) if isinstance(arguments, str) else arguments
    return _json({"name": function["name"], "arguments": parsed})


def _tool(function: dict[str, Any]) -> dict[str, Any]:
    return {key: function[key] for key in ("name", "description", "parameters") if function.get(key)}


def _json(value: object) -> str:
    return msgspec.json.encode(value, order="sorted").decode()
