"""What the translations of Responses and Messages requests into chat requests share."""

import re
from collections.abc import Collection
from typing import Any, TypeVar

from fabric.protocol.json import Json, as_string, without_nulls
from fabric.protocol.translation import Untranslatable

T = TypeVar("T")

_JSON_TYPES = {str: "a string", dict: "an object", list: "an array", bool: "a boolean"}
# An error may name a `type` only by one of these words, so that it never repeats the client's own text.
_KNOWN_TYPES = re.compile(
    "web_search|web_fetch|file_search|tool_search|code_interpreter|code_execution|image_generation|computer"
    "|mcp|local_shell|shell|bash|text_editor|apply_patch|memory|custom|allowed_tools|server_tool_use"
    "|document|search_result|input_file|input_audio|file|item_reference|compaction"
)


class RequestObject:
    """An object in a client's request. A field of the wrong type raises Untranslatable with its path."""

    def __init__(self, value: object, path: str = "") -> None:
        if not isinstance(value, dict):
            raise Untranslatable(f"`{path or 'request'}` must be an object")
        self.json: Json = value
        self._prefix = f"{path}." if path else ""

    def get(self, name: str) -> Any:
        return self.json.get(name)

    def optional(self, name: str, expected: type[T]) -> T | None:
        return None if self.get(name) is None else self.required(name, expected)

    def required(self, name: str, expected: type[T]) -> T:
        if not isinstance(value := self.get(name), expected):
            raise self.invalid(name, f"must be {_JSON_TYPES[expected]}")
        return value

    def child(self, name: str) -> "RequestObject":
        """The object in a field. It is empty if the field is missing."""
        return RequestObject(self.optional(name, dict) or {}, self._prefix + name)

    def children(self, name: str) -> "list[RequestObject]":
        """The objects in an array. There are none if the field is missing."""
        values = self.optional(name, list) or []
        return [RequestObject(value, f"{self._prefix}{name}[{i}]") for i, value in enumerate(values)]

    def parts(self, name: str, text_type: str) -> "list[RequestObject]":
        """The parts of a content field, where a string is short for one part of type `text_type`."""
        if isinstance(text := self.get(name), str):
            return [RequestObject({"type": text_type, "text": text}, self._prefix + name)]
        return self.children(name)

    def one_of(self, name: str, allowed: Collection[str], default: str | None = None) -> str:
        value = as_string(self.get(name) or default)
        if value in allowed:
            return value
        if known := _KNOWN_TYPES.match(value):
            raise self.invalid(name, f"is {known[0]}, which has no equivalent in Chat Completions")
        raise self.invalid(name, f"must be one of: {', '.join(allowed)}")

    def refuse(self, *names: str) -> None:
        """Raises if any of these fields is in use."""
        for name in names:
            if self.get(name):
                raise self.invalid(name, "has no equivalent in Chat Completions")

    def invalid(self, name: str, problem: str) -> Untranslatable:
        return Untranslatable(f"`{self._prefix}{name}` {problem}")


def chat_body(request: RequestObject, own_fields: Collection[str], translated: Json) -> Json:
    """The translated fields, plus all others that are not the API's own: sampling and engines' extensions."""
    # Both APIs have one choice, so an `n` would only waste tokens.
    body = {name: value for name, value in request.json.items() if name not in own_fields and name != "n"}
    if request.optional("stream", bool):
        body["stream_options"] = {"include_usage": True}
    return without_nulls(body) | without_nulls(translated)


def chat_content(parts: list[Json]) -> str | list[Json]:
    """A message's content. Text alone becomes a string, which every engine accepts."""
    if len(parts) == 1 and parts[0]["type"] == "text":
        return as_string(parts[0]["text"])
    return parts or ""


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str, detail: str | None = None) -> Json:
    return {"type": "image_url", "image_url": without_nulls({"url": url, "detail": detail})}


def reasoning_fields(reasoning: str) -> Json:
    """Reasoning in an assistant message. vLLM and Ollama read one name, SGLang and llama.cpp the other."""
    return {"reasoning": reasoning, "reasoning_content": reasoning}


def tool_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def function_tool(name: str, tool: RequestObject, schema_field: str) -> Json:
    function = {
        "name": name,
        "description": tool.optional("description", str),
        "parameters": tool.optional(schema_field, dict),
        "strict": tool.optional("strict", bool),
        "defer_loading": tool.optional("defer_loading", bool),
    }
    return {"type": "function", "function": without_nulls(function)}


def tool_fields(
    request: RequestObject, tools: list[Json], choice: str | Json | None, parallel: bool | None
) -> Json:
    """Engines reject `tool_choice` in a chat request that has no tools, so it is then left out."""
    if tools:
        return {"tools": tools, "tool_choice": choice, "parallel_tool_calls": parallel}
    if choice not in (None, "auto", "none"):
        raise request.invalid("tool_choice", "requires `tools`")
    return {}
